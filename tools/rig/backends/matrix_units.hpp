// The matrix units that the environment asks of the emulated or the idle GPU.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <optional>
#include <string_view>

namespace rig {

struct MatrixUnits {
  /// Faults of the hardware or its driver, for a self-check to find.
  enum class Fault { none, flush, late, build };

  /// 8, 16, or 0 for a device without them.
  std::uint32_t width;
  bool is_truncating;
  Fault fault;
};

/// Which of `values` the variable has, from 1 up, or 0 if it is unset or empty.
inline std::optional<std::uint32_t> choice_of(const char* variable,
                                              std::initializer_list<std::string_view> values) {
  const char* const set = std::getenv(variable);
  if (!set || !*set) {
    return 0;
  }
  for (std::uint32_t k = 0; k < values.size(); ++k) {
    if (values.begin()[k] == set) {
      return k + 1;
    }
  }
  std::fprintf(stderr, "rig: %s cannot be %s; see tools/README.md\n", variable, set);
  return std::nullopt;
}

/// Nothing, if a variable has an unknown value.
inline std::optional<MatrixUnits> requested_matrix_units() {
  const auto eights = choice_of("LOWP_RIG_MATRIX_UNITS", {"8", "16"});
  const auto fault = choice_of("LOWP_RIG_MATRIX_FAULT", {"flush", "late", "build"});
  if (!eights || !fault) {
    return std::nullopt;
  }
  return MatrixUnits{8 * *eights, std::getenv("LOWP_RIG_TRUNCATING") != nullptr,
                     static_cast<MatrixUnits::Fault>(*fault)};
}

} // namespace rig
