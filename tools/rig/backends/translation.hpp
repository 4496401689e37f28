// Finding what translate.py has made of a module.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace rig {

/// zlib's CRC-32.
inline std::uint32_t crc32(const std::string& bytes) {
  std::uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) {
      crc = crc >> 1 ^ (crc & 1) * 0xedb88320;
    }
  }
  return ~crc;
}

/// The module's file in the folder LOWP_RIG_MODULES. If it is not there yet and LOWP_RIG_TRANSLATE
/// is set, that command is run first. The file may still be absent.
inline std::string translation_of(const std::string& entry, const std::string& spirv) {
  const char* const folder = std::getenv("LOWP_RIG_MODULES");
  const char* const command = std::getenv("LOWP_RIG_TRANSLATE");
  const std::string name = entry + "." + std::to_string(crc32(spirv));
  const std::string path = std::string(folder ? folder : ".") + "/" + name;
  if (command && access(path.c_str(), R_OK) != 0) {
    if (std::FILE* const input = popen(command, "we")) {
      std::fwrite(spirv.data(), 1, spirv.size(), input);
      pclose(input);
    }
  }
  return path;
}

} // namespace rig
