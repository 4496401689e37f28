// Rounding a float32 result to a narrow format, where its error cannot change the outcome.
#pragma once

#include <lowp/lane_math.hpp>

namespace lowp {

/// The code of a value that is known to within 4 ulp of float32, if that is enough to tell.
struct Estimate {
  u32 code;
  bool is_settled;

  /// The code is settled if the points 8 to 16 ulp either side of `y` round alike. For float16 they
  /// do for all but about one value in 400.
  template <class Encode> LOWP_INLINE Estimate(float y, Encode encode_number) {
    const float margin = lowp::fma(lowp::abs(y), 0x1p-20F, 0x1p-145F);
    code = encode_number(y - margin);
    is_settled = code == encode_number(y + margin) && margin < kInfinity;
  }
};

} // namespace lowp
