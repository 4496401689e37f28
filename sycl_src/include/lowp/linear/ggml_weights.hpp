// The Pieces of a ggml format, as each launch shape wants them.
#pragma once

#include <lowp/ggml/reader.hpp>
#include <lowp/linear/gpu.hpp>
#include <lowp/linear/grid_pieces.hpp>
#include <lowp/linear/integer_dot.hpp>

namespace lowp::linear {

/// The `Weights` of an IntegerDot.
template <class Codec> struct GgmlIntegers {
  using P = Pieces<Codec>;
  static constexpr u32 kSubSize = P::kStepSize;
  static constexpr u32 kSubsInBlock = Codec::kSize / kSubSize;
  static constexpr bool kHasOffsets = P::kHasOffsets;
  static constexpr bool kWholeStretches = Codec::kSize == kStretch;
  static constexpr u32 kStretchBytes = kStretch / Codec::kSize * Codec::kBytes, kStreams = 1;
  ggml::Reader<Codec> reader;

  LOWP_INLINE const u8* address(u32 row, u32 column) const {
    return reader.block_at(row, column / Codec::kSize);
  }

  LOWP_INLINE Piece codes(const u8* stretch, u32 piece) const {
    const u32 i = piece * kPiece;
    const Words bytes = P::template bytes<cpu>(stretch + i / Codec::kSize * Codec::kBytes,
                                               i % Codec::kSize, reader.grid);
    if constexpr (HasLevels<P>) {
      const auto levels = [](Lanes<u32, 4> half) LOWP_LAMBDA {
        const auto indices = __builtin_bit_cast(Lanes<u8, 16>, half);
        return __builtin_bit_cast(Lanes<u32, 4>, translated(P::kLevels, indices));
      };
      return piece_of<true>(concatenate(levels(bytes.lo), levels(bytes.hi)));
    } else {
      return piece_of<P::kSigned>(bytes);
    }
  }

  LOWP_INLINE void fill(u32 row, u32 first, u32 end, float* steps, float* offsets) const {
    const u8* const blocks = address(row, first);
    const u32 subs = (end - first) / kSubSize;
    const auto keep = [&](u32 sub, Affine<Eight> affine) LOWP_LAMBDA {
      store(steps + sub, affine.step);
      if constexpr (kHasOffsets) {
        store(offsets + sub, affine.offset);
      }
    };
    if constexpr (kWholeStretches) {
      const auto scales = Codec::scales(generate_first<Words>(
          subs / kSubsInBlock, [&](u32 b) { return Codec::header(blocks + b * Codec::kBytes); }));
      float d[8];
      float m[8];
      store(d, scales.d);
      store(m, scales.m);
#pragma nounroll
      for (u32 b = 0; b < subs / kSubsInBlock; ++b) {
        unrolled<kSubsInBlock / 8>([&](u32 k) LOWP_LAMBDA {
          keep(b * kSubsInBlock + 8 * k,
               P::affine(blocks + b * Codec::kBytes, ggml::Scales{d[b], m[b]},
                         lane_numbers<Words>() + 8 * k));
        });
      }
    } else {
#pragma nounroll
      for (u32 sub = 0; sub < subs; sub += 8) {
        const u8* const block = blocks + sub / kSubsInBlock * Codec::kBytes;
        const Words headers = generate_first<Words>(subs - sub, [&](u32 k) LOWP_LAMBDA {
          return P::header(block + k / kSubsInBlock * Codec::kBytes, k % kSubsInBlock);
        });
        keep(sub, P::affine(block, P::scales(headers), Words(0)));
      }
    }
  }
};

/// A GPU's source (see gpu.hpp). An item takes a whole piece, for which it decodes the scales once.
template <class Codec> struct GgmlSource {
  using P = Pieces<Codec>;
  static constexpr u32 kSpan = kPiece;
  static constexpr u32 kSubs = kPiece / P::kStepSize;
  static constexpr bool kRagged = false;
  ggml::Reader<Codec> reader;

  LOWP_INLINE GgmlSource on_row(u32 row) const {
    return {{reader.block_at(row, 0), reader.row_bytes, reader.grid}};
  }

  struct Fetched {
    Words bytes;
    Affine<float> affine[kSubs];

    LOWP_INLINE float operator[](int k) const {
      const u32 byte = byte_of(bytes[k / 4], k % 4);
      const Affine<float> by = affine[k / P::kStepSize];
      float integer = P::kSigned ? to<float>(static_cast<i8>(byte)) : to<float>(byte);
      if constexpr (HasLevels<P>) {
        integer = ggml::look_up(P::kLevels, byte);
      }
      return P::kHasOffsets ? lowp::fma(integer, by.step, by.offset) : integer * by.step;
    }
  };

  LOWP_INLINE Fetched fetch(u32 column, u32 /*count*/) const {
    const u8* const block = reader.block_at(0, column / Codec::kSize);
    const u32 i = column % Codec::kSize;
    Fetched fetched{P::template bytes<gpu>(block, i, reader.grid), {}};
    unrolled<kSubs>([&](u32 k) LOWP_LAMBDA {
      const u32 sub = i / P::kStepSize + k;
      fetched.affine[k] = P::affine(block, P::scales(P::header(block, sub)), sub);
    });
    return fetched;
  }
};

} // namespace lowp::linear
