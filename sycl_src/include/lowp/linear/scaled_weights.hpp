// The scaled, MX and nvfp4 formats, as a CPU's product wants them, where their scales go by runs.
#pragma once

#include <lowp/linear/integer_dot.hpp>
#include <lowp/quant/reader.hpp>

#define LOWP_SCALED_ARGUMENTS LOWP_TILE_ARGUMENTS, LOWP_OUT(data), LOWP_SCHEME_ARGUMENTS
/// The tile, the codes and the scheme of a matrix whose scales go by runs.
#define LOWP_RUNS(Codec, scaling)                                                                  \
  lowp::linear::tile_of<lowp::Scaling::scaling>(LOWP_TILE), LOWP_AT(lowp::u8, data),               \
      LOWP_FIXED_SCHEME(scaling, Codec)

/// Calls M(tag, Codec, bits of a code, what the length of a run divides by, Scaling) for the
/// layouts whose weights are small integers times a scale.
#define LOWP_FOR_SMALL_INTEGERS(M)                                                                 \
  M(integer, IntegerCodec, 8, 32, scaled)                                                          \
  M(integer, IntegerCodec, 8, 16, scaled)                                                          \
  M(integer, IntegerCodec, 8, 32, mx)                                                              \
  M(integer, IntegerCodec, 4, 32, scaled)                                                          \
  M(integer, IntegerCodec, 4, 16, scaled)                                                          \
  M(float, FloatCodec, 4, 32, scaled)                                                              \
  M(float, FloatCodec, 4, 16, scaled)                                                              \
  M(float, FloatCodec, 4, 32, mx)                                                                  \
  M(float, FloatCodec, 4, 16, nvfp4)

namespace lowp::linear {

/// The tile, with constants for what is the same in every format of this Scaling.
template <Scaling Fixed> LOWP_INLINE quant::Tile tile_of(quant::Tile tile) {
  tile.by_column = false;
  if constexpr (Fixed != Scaling::scaled) {
    tile.block = Fixed == Scaling::mx ? 32 : 16;
    tile.height = 1;
  }
  return tile;
}

/// The Integers of codes of `Width` bits. Bytes are signed, and nibbles are quicker to take
/// unsigned. A stored code of the other sort gets its top bit flipped, and the minimum makes up for
/// that, and for a zero point.
template <class Codec, u32 Width, u32 StepSize>
struct ScaledForm : std::conditional_t<Width == 4, IntegersAndMins<0, 15, StepSize>,
                                       IntegersAndMins<-128, 127, StepSize>> {};

template <u32 StepSize>
struct ScaledForm<quant::FloatCodec, 4, StepSize> : DoubledE2m1<StepSize> {};

/// The bit to flip in each stored code of the format `f`, or 0.
template <class Form> LOWP_INLINE u32 flipped_bit(Format f) {
  const bool is_signed = f.kind == Kind::signed_int;
  return !Form::kHasMins || is_signed == (Form::kLowest < 0)
             ? 0
             : (Form::kHighest - Form::kLowest + 1) / 2;
}

/// `flip` is the bit that was flipped in each code, or 0.
template <class Form, class F>
LOWP_INLINE Affine<F> scaled_affine(quant::Decoding<F> by, u32 flip) {
  const F step = by.exact * by.scale;
  if constexpr (Form::kHasMins) {
    return {step, step * ((Form::kLowest < 0 ? 1.0F : -1.0F) * to<float>(flip) - by.zero_point)};
  } else {
    return {step * 0.5F};
  }
}

/// A CPU's IntegerWeights, for integer codes of `Width` bits, or for float4_e2m1fn. Rows
/// are whole pieces, and runs are whole sub-blocks.
template <class Codec, u32 Width, u32 SubSize> struct ScaledIntegers {
  using Form = ScaledForm<Codec, Width, SubSize>;
  static constexpr u32 kStretchBytes = kStretch * Width / 8;
  static constexpr bool kWholeStretches = false;
  quant::Tile tile;
  const u8* data;
  quant::Scheme<Codec> scheme;
  u32 flip;
  quant::Reader<Codec> reader;
  /// There are at least so many scales.
  u32 scales;

  LOWP_INLINE ScaledIntegers(quant::Tile tile, u8* data, const quant::Scheme<Codec>& scheme,
                             Format f)
      : tile(tile), data(data), scheme(scheme), flip(flipped_bit<Form>(f)),
        reader(tile, data, scheme), scales(tile.first_scale(tile.rows - 1) + tile.runs_in_row()) {}

  LOWP_INLINE const u8* address(u32 row, u32 column) const {
    return data + (u64{row} * tile.columns + column) * Width / 8;
  }

  LOWP_INLINE PieceWords integers(const u8* stretch, u32 piece) const {
    const u8* const p = stretch + piece * (kPiece * Width / 8);
    if constexpr (Width == 8) {
      return read<PieceWords>(p) ^ (flip * kEachByte);
    } else {
      const auto joined = [](auto even, auto odd) LOWP_LAMBDA {
        return __builtin_bit_cast(PieceWords, Lanes<u16, 16>(even | odd << 8));
      };
      const auto pairs = read<Lanes<u8, 16>>(p);
      if constexpr (HasLevels<Form>) {
        return joined(to<u16>(as<u8>(levels_of(Form::kLevels, pairs & 15))),
                      to<u16>(as<u8>(levels_of(Form::kLevels, pairs >> 4))));
      } else {
        const auto both = to<u16>(pairs ^ static_cast<u8>(flip * 0x11U));
        return joined(both & 15, both >> 4);
      }
    }
  }

  /// Nibbles come as they lie: the even columns of four pieces, and then their odd ones.
  static constexpr bool kEvensFirst = Width == 4 && SubSize == kPiece;
  LOWP_INLINE Pairs runs(const u8* stretch, u32 column) const
    requires kEvensFirst
  {
    const Pairs both = read<Pairs>(stretch + column / kPiece * 16) ^ flip * 0x11111111U;
    const Pairs codes = both >> column % kPiece / 4 & 15 * kEachByte;
    if constexpr (HasLevels<Form>) {
      return levels_of_words(Form::kLevels, codes);
    }
    return codes;
  }

  /// `first` is a multiple of 16 sub-blocks.
  LOWP_INLINE void fill(u32 row, u32 first, u32 end, float* steps, float* mins) const {
    using U = Lanes<u32, kCpuLanes>;
    using F = Lanes<float, kCpuLanes>;
    const u32 subs = (end - first) / SubSize;
    const u32 subs_in_run = tile.block / SubSize;
    const u32 row_start = tile.first_scale(row);
    const u32 readable = lowp::max(scales, row_start + tile.runs_in_row());
#pragma nounroll
    for (u32 sub = 0; sub < subs; sub += kCpuLanes) {
      const u32 position = first / SubSize + sub;
      const u32 run = row_start + position / subs_in_run;
      const u32 left_in_run = lowp::min(subs_in_run - position % subs_in_run, kCpuLanes);
      const auto decoded = [&](auto span) LOWP_LAMBDA {
        return scaled_affine<Form>(scheme.decoding(scheme.load(span)), flip);
      };
      const auto keep = [&](F step, F min) LOWP_LAMBDA {
        store(steps + sub, step);
        if constexpr (Form::kHasMins) {
          store(mins + sub, min);
        }
      };
      if (left_in_run >= lowp::min(subs - sub, kCpuLanes)) {
        const auto one = decoded(one_at(run));
        keep(F(one.step), F(one.min));
        continue;
      }
      // A partial span is slow, so this reads on into the next rows' scales where it can.
      with_span<cpu>(run, lowp::min(readable - run, kCpuLanes), [&](auto span) LOWP_LAMBDA {
        const auto runs = decoded(span);
        const auto doubled = [](F v) LOWP_LAMBDA {
          return __builtin_shufflevector(v, v, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7);
        };
        // The usual lengths take one instruction, and the driver's general shuffle takes 20.
        if (subs_in_run == 1) {
          keep(runs.step, runs.min);
        } else if (subs_in_run == 2) {
          keep(doubled(runs.step), doubled(runs.min));
        } else if (subs_in_run == 4) {
          keep(doubled(doubled(runs.step)), doubled(doubled(runs.min)));
        } else {
          // The product and the shift divide numbers below 32 exactly.
          const u32 period = lowp::min(subs_in_run, kCpuLanes);
          const U own =
              (lane_numbers<U>() + (period - left_in_run)) * ceil_div(1024U, period) >> 10;
          keep(__spirv_ocl_shuffle(runs.step, own), __spirv_ocl_shuffle(runs.min, own));
        }
      });
    }
  }
};

/// float8_e5m2 or a float8 with four exponent bits and no infinity, widened as if it were a
/// float16, which takes a third of the instructions. It is an element type, and a codec that only
/// decodes.
class ByteByHalf {
public:
  using Bits = u8;
  LOWP_INLINE explicit ByteByHalf(Format f)
      : shift_(10 - f.mantissa_bits), kept_(0x8000 | 0x7F << shift_), rebias_(pow2(15 - f.bias)),
        nan_mask_(f.kind == Kind::fn ? 0x7F : 0xFF), nan_(f.kind == Kind::fn     ? 0x7F
                                                          : f.kind == Kind::fnuz ? 0x80
                                                                                 : 0x100),
        carry_(f.kind == Kind::fn ? 0x80 : 0) {}
  LOWP_INLINE explicit ByteByHalf(u32 word) : ByteByHalf(Format::unpack(word)) {}

  template <class U> LOWP_INLINE Like<float, U> decode(U codes) const {
    return as_half(codes) * rebias_;
  }

  LOWP_INLINE bool is_fnuz() const { return nan_ == 0x80; }
  LOWP_INLINE float rebias() const { return rebias_; }

  /// The values, divided by `rebias()`. It is quicker for a format that is known not to be fnuz.
  template <bool MayBeFnuz = true, class U> LOWP_INLINE Like<float, U> as_half(U codes) const {
    using H = Like<u16, U>;
    const H extended = as<u16>(to<i16>(as<i8>(to<u8>(codes))));
    const H bits = H(extended << H(shift_)) & H(kept_);
    if constexpr (!MayBeFnuz) {
      // Only from e4m3fn's NaN does the carry reach the top bit of the exponent.
      return to<float>(as<_Float16>(H(bits | (H(bits + H(carry_)) & H(0x4000)))));
    }
    const H nan = H(extended & H(nan_mask_)) == H(nan_) ? H(kept_ | 0x7E00) : H(0);
    return to<float>(as<_Float16>(H(bits | nan)));
  }

private:
  u16 shift_;
  u16 kept_;
  float rebias_;
  u16 nan_mask_;
  u16 nan_;
  u16 carry_;
};

/// A CPU's reader of such codes, in runs that are a multiple of 16.
struct ByteRuns {
  quant::Tile tile;
  const u8* data;
  quant::Scheme<ByteByHalf> scheme;
  ByteByHalf element;

  LOWP_INLINE void look_ahead(u32 row, Share columns) const {
    prefetch(data + u64{row} * tile.columns + columns.first, 0, columns.end - columns.first);
  }

  template <class F> LOWP_INLINE void for_each(u32 row, u32 first, u32 end, F f) const {
    for_each_of<1>({row, 0, row}, first, end,
                   [&](int /*r*/, auto span, auto weights) LOWP_LAMBDA { f(span, weights); });
  }

  static constexpr u32 kSums = 4;
  template <u32 R, class F>
  LOWP_INLINE void for_each_of(Streams rows, u32 first, u32 end, F f) const {
    u32 first_scales[R];
    unrolled<R>([&](int r) LOWP_LAMBDA { first_scales[r] = tile.first_scale(rows[r]); });
#pragma nounroll
    for (u32 run = first / tile.block; first < end; ++run) {
      const u32 stop = lowp::min((run + 1) * tile.block, end);
      quant::Decoding<float> by[R];
      float factors[R];
      bool are_exact = true;
      unrolled<R>([&](int r) LOWP_LAMBDA {
        by[r] = scheme.decoding(scheme.load(one_at(first_scales[r] + run)));
        // Two of these are powers of two, so a product in the normal range is exact.
        factors[r] = element.rebias() * by[r].exact * by[r].scale;
        are_exact &= lowp::abs(factors[r]) > 0x1p-126F && lowp::abs(factors[r]) < kInfinity;
      });
      const auto each_span = [&](auto decode) LOWP_LAMBDA {
#pragma nounroll
        for (u32 c = first; c < stop; c += 16) {
          unrolled<R>([&](int r) LOWP_LAMBDA {
            const u8* const codes = data + u64{rows[r]} * tile.columns + c;
            prefetch(codes, 1024, 1);
            f(r, Span<16, Access::whole>{rows[r], c, 16}, decode(r, to<u32>(load<16>(codes))));
          });
        }
      };
      if (are_exact && !element.is_fnuz()) [[likely]] {
        each_span([&](int r, auto some)
                      LOWP_LAMBDA { return element.as_half<false>(some) * factors[r]; });
      } else {
        each_span([&](int r, auto some) LOWP_LAMBDA { return scheme.decode(some, by[r]); });
      }
      first = stop;
    }
  }
};

} // namespace lowp::linear
