// The fast ways to read the scaled, MX and nvfp4 formats.
#pragma once

#include <lowp/linear/ggml_pieces.hpp>
#include <lowp/linear/integer_dot.hpp>
#include <lowp/quant/reader.hpp>

namespace lowp::linear {

/// The `Weights` of an IntegerDot, for integer codes of `Width` bits, or for float4_e2m1fn. Rows
/// are whole pieces. Scales go by runs, which are whole sub-blocks.
template <class Codec, u32 Width, u32 SubSize> struct PackedIntegers {
  static constexpr bool kInteger = std::is_same_v<Codec, quant::IntegerCodec>;
  static constexpr u32 kSubSize = SubSize, kStretchBytes = kStretch * Width / 8;
  static constexpr u32 kStreams = Width == 8 ? 4 : 1;
  static constexpr bool kHasOffsets = kInteger, kWholeStretches = false;
  quant::Tile tile;
  const u8* data;
  quant::Scheme<Codec> scheme;
  /// For an unsigned format, its middle code. Flipping that bit makes a code signed, and zero then
  /// has no offset to cancel.
  u32 middle;
  quant::Reader<Codec> reader;

  LOWP_INLINE PackedIntegers(quant::Tile tile, u8* data, const quant::Scheme<Codec>& scheme,
                             Format f)
      : tile(tile), data(data), scheme(scheme),
        middle(f.kind == Kind::unsigned_int ? 1U << (Width - 1) : 0), reader(tile, data, scheme) {}

  LOWP_INLINE const u8* address(u32 row, u32 column) const {
    return data + (u64{row} * tile.columns + column) * Width / 8;
  }

  LOWP_INLINE Piece codes(const u8* stretch, u32 piece) const {
    const u8* const p = stretch + piece * (kPiece * Width / 8);
    if constexpr (Width == 8) {
      return piece_of<true>(read<Lanes<u32, 8>>(p) ^ (middle * ggml::kEachByte));
    } else if constexpr (kInteger) {
      const auto pairs = to<i16>(read<Lanes<i8, 16>>(p) ^ static_cast<i8>(middle * 0x11U));
      return {as<i16>(as<u16>(pairs) << 12) >> 12, pairs >> 4};
    } else {
      const auto pairs = read<Lanes<u8, 16>>(p);
      return {to<i16>(translated(ggml::kDoubledE2m1, pairs & 15)),
              to<i16>(translated(ggml::kDoubledE2m1, pairs >> 4))};
    }
  }

  LOWP_INLINE void fill(u32 row, u32 first, u32 end, float* steps, float* offsets) const {
    const auto keep = [&](u32 sub, auto scales) LOWP_LAMBDA {
      const auto by = scheme.decoding(scheme.load(scales));
      const Eight step = by.exact * by.scale * (kInteger ? 1.0F : 0.5F);
      store(steps + sub, step);
      if constexpr (kHasOffsets) {
        store(offsets + sub, step * (to<float>(middle) - by.zero_point));
      }
    };
    const u32 first_scale = tile.first_scale(row);
    const u32 subs = (end - first) / SubSize;
    if (tile.block == SubSize) {
#pragma nounroll
      for (u32 sub = 0; sub < subs; sub += 8) {
        with_span<cpu, 8>(first_scale + first / SubSize + sub, lowp::min(subs - sub, 8U),
                          [&](auto span) LOWP_LAMBDA { keep(sub, span); });
      }
      return;
    }
    // Each store fills eight sub-blocks, and the next run's first store corrects any overshoot.
    u32 run = first / tile.block;
#pragma nounroll
    for (u32 sub = 0; sub < subs;) {
      keep(sub, one_at(first_scale + run));
      const u32 run_end = ((run + 1) * tile.block - first) / SubSize;
      run += sub + 8 >= run_end ? 1 : 0;
      sub = lowp::min(sub + 8, run_end);
    }
    if constexpr (kHasOffsets) {
      store(offsets + subs, Eight(0));
    }
  }
};

/// A GPU's source (see gpu.hpp) for the same layouts, and for ByteByHalf. An item takes 16 weights.
template <class Codec, u32 Width> struct PackedSource {
  static constexpr bool kInteger = std::is_same_v<Codec, quant::IntegerCodec>;
  static constexpr u32 kSpan = 16;
  static constexpr bool kRagged = false;
  quant::Tile tile;
  const u8* data;
  quant::Scheme<Codec> scheme;
  Format format;
  u32 first_scale = 0;

  LOWP_INLINE PackedSource on_row(u32 row) const {
    return {tile, data + u64{row} * tile.columns * Width / 8, scheme, format,
            tile.first_scale(row)};
  }

  struct Fetched {
    Format format;
    /// A code in each byte. Codes of 4 bits alternate between two words.
    Lanes<u32, 4> bytes;
    quant::Decoding<float> by;

    LOWP_INLINE float operator[](int k) const {
      const u32 code =
          Width == 8 ? byte_of(bytes[k / 4], k % 4) : byte_of(bytes[k / 8 * 2 + k % 2], k % 8 / 2);
      if constexpr (kInteger) {
        return (to<float>(code) - by.zero_point) * (by.exact * by.scale);
      } else if constexpr (Width == 4) {
        // Moved to a float32's lowest exponents, the code is 2^-126 of its value.
        const float small = as<float>((code & 7U) << 22 | code >> 3 << 31);
        return small * 0x1p126F * (by.exact * by.scale);
      } else {
        return Codec(format).decode(code) * (by.exact * by.scale);
      }
    }
  };

  LOWP_INLINE Fetched fetch(u32 column, u32 /*count*/) const {
    // With its top bit flipped, a signed code is unsigned, and half the range too large.
    const u32 top_bit = format.kind == Kind::signed_int ? 1U << (Width - 1) : 0;
    const auto words = words_at<gpu, kSpan * Width / 32>(data + column / 8 * Width);
    const auto bytes = generate<Lanes<u32, 4>>([&](int k) LOWP_LAMBDA {
      const u32 word = Width == 8 ? words[k] : (words[k / 2] >> k % 2 * 4) & 15 * kEachByte;
      return word ^ top_bit * kEachByte;
    });
    auto by = scheme.decoding(scheme.load(one_at(first_scale + column / tile.block)));
    by.zero_point += to<float>(top_bit);
    return {format, bytes, by};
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

  static constexpr bool kReadsStreams = true;
  template <u32 R, class F> LOWP_INLINE void for_each_of(u32 row, u32 first, u32 end, F f) const {
    if constexpr (R == 1) {
      prefetch(data + u64{row + 2} * tile.columns + first, 0, end - first);
    }
    u32 first_scales[R];
    unrolled<R>([&](int r) LOWP_LAMBDA { first_scales[r] = tile.first_scale(row + r); });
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
            const u8* const codes = data + u64{row + r} * tile.columns + c;
            f(r, Span<16, Access::whole>{row + r, c, 16}, decode(r, to<u32>(load<16>(codes))));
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
