// constants.def as C++: the numbers and enumerations that the kernels share with Python.
#pragma once

#include <lowp/lanes.hpp>

namespace lowp {

#define LOWP_CONSTANT(name, value) inline constexpr int k##name = value;
#define LOWP_ENUM(name, ...) enum class name : u8 { __VA_ARGS__ };
#include <lowp/constants.def>
#undef LOWP_CONSTANT
#undef LOWP_ENUM

} // namespace lowp
