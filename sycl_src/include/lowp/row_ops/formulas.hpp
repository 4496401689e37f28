// rms_norm, layer_norm and softmax, each written once as a few passes over a Row.
//
// A Row is a LongRow or ShortRows (cpu.hpp), or a TeamRow (gpu.hpp). It calls a function `f`, which
// is generic over lanes, with the values of `inputs` at each column:
//
//   Shape                          its launch shape
//   kCoarse                        whether 18 bits are enough for a term, and worth the saving
//   Stat                           a number for each row: float, or lanes where a lane is a row
//   length()                       the number of columns, as a float
//   largest(f, inputs...)          the largest f(values...) that is not NaN, or -infinity
//   sums<K>(f, inputs...)          K sums, to which f(sums, values...) adds its terms
//   write(f, inputs...)            out = f(values...)
//   sum_and_write(f, g, inputs...) out = f(values...) * g(the sum of all f(values...)), for Powers
//   any(condition)                 whether it holds for any row that runs in step with this one
//
// Rows that run in step repeat a pass if one of them needs it. The others then get the same numbers
// as before. The order of a sum follows from the length alone. So no row affects another's bits.
#pragma once

#include <lowp/math.hpp>
#include <lowp/row_ops/grid.hpp>

namespace lowp::row_ops {

/// The n of 2^n <= |x| < 2^(n + 1). It is -127 for zero and subnormals, and 128 for infinity.
template <class F> LOWP_INLINE Like<i32, F> exponent_of(F x) {
  return (as<i32>(lowp::abs(x)) >> 23) - 127;
}

/// -x, for a number that is kept from one pass to the next. Intel's CPU driver takes a true
/// negation to be the same in all items, and after a barrier gives them all the last item's.
template <class F> LOWP_INLINE F minus(F x) { return 0.0F - x; }

/// n / d, for d in [1, 2^120]. A GPU gives NaN for an infinite n.
template <class Row, class F> LOWP_INLINE F divided(F n, std::type_identity_t<F> d) {
  return is_cpu<typename Row::Shape> ? n / d : math::quotient(n, d);
}

/// 1 / sqrt(x) within 2 ulp, for a normal x or NaN.
template <class Row, class F> LOWP_INLINE F inverse_root(F x) {
  if constexpr (is_cpu<typename Row::Shape>) {
    return 1.0F / lowp::sqrt(x);
  } else {
    return math::near_inverse_root(x);
  }
}

/// layer_norm if `Centred`, and else rms_norm.
///
/// One pass sums c and c^2, for c = x * zoom - pivot, and a second writes. Most rows need no more,
/// with a zoom of 1 and a pivot of 0. The first pass is repeated with a power of two as the zoom if
/// the squares left float32's range, and with the mean as the pivot if the variance would cancel.
template <bool Centred> struct Norm {
  float eps;

  /// One try to zoom, and up to three until the pivot is the float nearest to the mean. No element
  /// is nearer to the mean than that one, so mean^2 <= variance there, and at most a bit cancels.
  static constexpr int kRetries = 5;

  template <class Row, class X, class W, class... B>
  LOWP_INLINE void operator()(Row& row, X x, W weight, B... bias) const {
    using Stat = typename Row::Stat;
    Stat zoom = 1.0F;
    // The part of the zoom that eps could not follow is undone on the weight.
    Stat unzoom = 1.0F;
    Stat pivot = 0.0F;
    Like<i32, Stat> zooms = 0;
    Stat mean = 0.0F;
    Stat square;
    const auto moved = [&](auto value) LOWP_LAMBDA {
      return Centred ? lowp::fma(value, zoom, minus(pivot)) : value * zoom;
    };
    const auto add_terms = [&](auto& sums, auto value) LOWP_LAMBDA {
      const auto c = moved(value);
      sums.of[0] = lowp::fma(c, c, sums.of[0]);
      if constexpr (Centred) {
        sums.of[1] += c;
      }
    };
#pragma nounroll
    for (int retries = 0;; ++retries) {
      const auto sums = row.template sums<Centred ? 2 : 1>(add_terms, x);
      square = divided<Row>(sums.of[0], row.length());
      if constexpr (Centred) {
        mean = divided<Row>(sums.of[1], row.length());
      }
      const auto needs_zoom = zooms == 0 && !(square >= 0x1p-80F && square <= 0x1p90F);
      const auto needs_pivot = !needs_zoom && mean * mean > 0.6F * square;
      if (retries == kRetries || !row.any(needs_zoom || needs_pivot)) [[likely]] {
        break;
      }
      pivot = needs_pivot ? pivot + mean : pivot;
      if (row.any(needs_zoom)) {
        const Stat largest = row.largest([](auto v) LOWP_LAMBDA { return lowp::abs(v); }, x);
        // Up to 2^most, eps * zoom^2 stays finite. If the row needs more, eps drowns its variance,
        // and the normalized values could underflow before a large weight brings them back. Under
        // a tiny eps they cannot.
        const int most = 60 - exponent_of(eps) / 2;
        const int limit = most > 100 ? most : lowp::min(most + 126, 126);
        const auto bits = lowp::clamp(-exponent_of(largest), -126, limit);
        zoom = needs_zoom ? pow2(bits) : zoom;
        unzoom = needs_zoom ? pow2(lowp::min(most - bits, 0)) : unzoom;
        pivot = needs_zoom ? pivot * zoom : pivot;
        zooms = needs_zoom ? zooms + 1 : zooms;
      }
    }
    // The floor makes zeros of a constant row if eps is 0 or was zoomed away. square - square is
    // NaN for a row that holds an infinity, and else 0.
    const Stat variance = lowp::fma(minus(mean), mean, square) + (square - square);
    const Stat eps_zoom = zoom * unzoom;
    const Stat factor =
        inverse_root<Row>(lowp::max(variance + eps * eps_zoom * eps_zoom, 0x1p-126F));
    const Stat offset = minus(mean) * factor;
    const auto result = [&](auto value, auto w, [[maybe_unused]] auto... b) LOWP_LAMBDA {
      if constexpr (Centred) {
        return lowp::fma(lowp::fma(moved(value), factor, offset), w * unzoom, b...);
      } else {
        return moved(value) * factor * (w * unzoom);
      }
    };
    row.write(result, x, weight, bias...);
  }
};

/// e^d * 2^32, for d = exponent(values...) below 1. The factor keeps every term that matters clear
/// of underflow, and the result is exactly 0 from kLowest down. That saves math::exp's last steps.
template <bool Coarse, class Exponent> struct Powers {
  static constexpr float kLowest = -110.2F;
  Exponent exponent;

  LOWP_INLINE auto operator()(auto... values) const {
    return math::short_exp<32, Coarse>(lowp::max(exponent(values...), kLowest));
  }

  // For a GPU, each an instruction shorter: the sum with a power, and a power that is not NaN.
  LOWP_INLINE float added_to(float sum, auto... values) const {
    return math::short_exp<32, Coarse>(lowp::max(exponent(values...), kLowest), sum);
  }
  LOWP_INLINE float number(auto... values) const {
    return math::short_exp<32, Coarse>(lowp::fmax(exponent(values...), kLowest));
  }
};

template <bool Coarse, class Exponent>
LOWP_INLINE Powers<Coarse, Exponent> powers(Exponent exponent) {
  return {exponent};
}

/// One pass finds `top`, the largest logit x * scale + mask. The next takes e^(logit - top).
/// The logit itself is never rounded there: at 100, that would cost the result 6 bits.
struct Softmax {
  float scale;

  /// Up to here, `top` is within 1/16 of the exact logit that it was rounded from.
  static constexpr float kLargestNear = 0x1p20F;
  template <class Stat> LOWP_INLINE static auto is_near(Stat top) {
    return lowp::abs(top) <= kLargestNear;
  }

  /// A fully masked row has a sum of 0, and gives zeros.
  template <class Row, class Stat> LOWP_INLINE static Stat factor_for(Stat sum) {
    return sum > 0.0F ? divided<Row>(Stat(1.0F), sum) : sum;
  }

  /// value * scale + m - top, for a top that is near.
  template <class F, class Stat> LOWP_INLINE F past(F value, F m, Stat top) const {
    const auto [high, low] = math::exact_sum(m, F(minus(top)));
    return lowp::fma(value, scale, high) + lowp::max(F(-0x1p127F), low);
  }

  template <class Row, class X, class M> LOWP_INLINE void operator()(Row& row, X x, M mask) const {
    using Stat = typename Row::Stat;
    const auto reciprocal = [](Stat sum) LOWP_LAMBDA { return factor_for<Row>(sum); };
    Stat top;
    if (!mask.is_given() && scale > 0.0F) {
      top = row.largest([](auto value) LOWP_LAMBDA { return value; }, x) * scale;
      if (!row.any(!is_near(top))) [[likely]] {
        const auto past_top = [&](auto value)
                                  LOWP_LAMBDA { return lowp::fma(value, scale, minus(top)); };
        row.sum_and_write(powers<Row::kCoarse>(past_top), reciprocal, x);
        return;
      }
    } else {
      const auto logit = [&](auto value, auto m) LOWP_LAMBDA { return lowp::fma(value, scale, m); };
      top = row.largest(logit, x, mask);
    }

    if (row.any(!is_near(top))) [[unlikely]] {
      far_from_zero(row, top, x, mask);
      return;
    }
    const auto past_top = [&](auto value, auto m) LOWP_LAMBDA { return past(value, m, top); };
    row.sum_and_write(powers<Row::kCoarse>(past_top), reciprocal, x, mask);
  }

private:
  /// A logit is the exact sum of three floats, which may be of very different sizes. So the largest
  /// is found in three passes, each of which gives what the ones before it rounded away. The logits
  /// are shrunk by a power of two, so that they cannot overflow.
  template <class Row, class X, class M>
  LOWP_INLINE void far_from_zero(Row& row, typename Row::Stat rough_top, X x, M mask) const {
    using Stat = typename Row::Stat;
    const int bits = lowp::clamp(exponent_of(scale) + 3, 3, 126);
    const float shrink = pow2(-bits);
    Stat first = 0.0F;
    Stat second = 0.0F;
    Stat third = 0.0F;
    const auto past_top = [&]<class F>(F value, F m) LOWP_LAMBDA {
      const F product = lowp::fma(value, scale * shrink, 0.0F);
      const auto logit = math::exact_sum(product, m * shrink);
      const auto a = math::exact_sum(logit.high - first, F(minus(second)));
      const auto b = math::exact_sum(a.high, lowp::fma(value, scale * shrink, minus(product)));
      const auto c = math::exact_sum(b.high, logit.low);
      const F left = (c.high - third) + (a.low + b.low + c.low);
      return lowp::abs(logit.high) < kInfinity ? left : logit.high;
    };
#pragma nounroll
    for (int pass = 0; pass < 3; ++pass) {
      const Stat largest = row.largest(past_top, x, mask);
      const Stat found = largest > -kInfinity ? largest : Stat(0.0F);
      first = pass == 0 ? found : first;
      second = pass == 1 ? found : second;
      third = pass == 2 ? found : third;
    }
    // The rows that only run in step with a far one keep their bits.
    const auto exponent = [&]<class F>(F value, F m) LOWP_LAMBDA {
      return is_near(rough_top) ? past(value, m, rough_top) : past_top(value, m) * pow2(bits);
    };
    const auto reciprocal = [](Stat sum) LOWP_LAMBDA { return factor_for<Row>(sum); };
    row.sum_and_write(powers<Row::kCoarse>(exponent), reciprocal, x, mask);
  }
};

} // namespace lowp::row_ops
