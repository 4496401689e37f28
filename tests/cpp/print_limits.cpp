// Prints, as JSON, std::numeric_limits of every type and the value of each of its codes.
#include "type_rules.hpp"

#include <cstdio>

namespace {

template <class T> void print(const char* name) {
  using L = std::numeric_limits<T>;
  std::printf(R"({"dtype": "%s")", name);
#define NUMBER(member) std::printf(", \"" #member "\": %d", static_cast<int>(L::member));
#define VALUE(member)                                                                              \
  {                                                                                                \
    constexpr T value = L::member();                                                               \
    std::printf(", \"" #member "\": %d", value.bits());                                            \
  }
  // clang-format off
  VALUE(max) VALUE(lowest) VALUE(min) VALUE(epsilon) VALUE(round_error) VALUE(denorm_min)
  VALUE(infinity) VALUE(quiet_NaN) VALUE(signaling_NaN)
  NUMBER(digits) NUMBER(digits10) NUMBER(max_digits10) NUMBER(radix) NUMBER(min_exponent)
  NUMBER(max_exponent) NUMBER(min_exponent10) NUMBER(max_exponent10) NUMBER(is_specialized)
  NUMBER(is_signed) NUMBER(is_integer) NUMBER(is_exact) NUMBER(is_iec559) NUMBER(is_bounded)
  NUMBER(is_modulo) NUMBER(has_infinity) NUMBER(has_quiet_NaN) NUMBER(has_signaling_NaN)
  NUMBER(has_denorm) NUMBER(has_denorm_loss) NUMBER(round_style) NUMBER(traps)
  NUMBER(tinyness_before)
      // clang-format on
      std::printf(R"(, "float32_bits": [)");
  for (unsigned code = 0; code < 1U << T::format.width(); ++code) {
    const float value = T::from_bits(code);
    std::printf("%s%u", code == 0 ? "" : ",", lowp::as<lowp::u32>(value));
  }
  std::printf("]}\n");
}

} // namespace

int main() {
#define LOWP_FORMAT(name, ...) print<lowp::name>(#name);
#include <lowp/formats.def>
}
