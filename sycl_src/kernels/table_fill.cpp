// Fills an op's table: for each code of a narrow format, the code of its correctly rounded result.
#include <lowp/convert.hpp>
#include <lowp/estimate.hpp>
#include <lowp/kernel.hpp>
#include <lowp/ops.hpp>

using namespace lowp;

namespace {

template <class Op> LOWP_INLINE void fill_entry(char* table, Format f) {
  const auto code = item_id();
  const bool is_byte = f.width() <= 8;
  if (code >= (is_byte ? 1U << 8 : 1U << 16)) {
    return;
  }
  const float x = widen(code, f);
  const float rough = Op{}(x);
  const bool is_ordinary = x != 0.0F && lowp::abs(x) < kInfinity && rough == rough;
  const Estimate estimate(rough, [&](float v) LOWP_LAMBDA { return narrow_number(v, f); });
  const bool is_open = is_ordinary && !estimate.is_settled;
  const u64 result = is_open ? pack<u64>(Op::exact(unpack(u64{code}, f)), f) : narrow(rough, f);
  if (is_byte) {
    pointer_to<u8>(table)[code] = static_cast<u8>(result);
  } else {
    pointer_to<u16>(table)[code] = static_cast<u16>(result);
  }
}

} // namespace

#define FILL(name, shape)                                                                          \
  LOWP_KERNEL_##shape(table_##name)(LOWP_OUT(table), u32 word) {                                   \
    fill_entry<op::name>(LOWP_AT(char, table), Format::unpack(word));                              \
  }

#define LOWP_TABLED(name) LOWP_FOR_SHAPES(FILL, name)
#include <lowp/ops.def>
