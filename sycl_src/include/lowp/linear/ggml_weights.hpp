// ggml's formats, as the product of each launch shape wants them.
#pragma once

#include <lowp/ggml/reader.hpp>
#include <lowp/linear/integer_dot.hpp>
#include <lowp/linear/packed.hpp>

#define LOWP_GGML_ARGUMENTS LOWP_IN(data), lowp::u64 row_bytes, LOWP_IN(grid)
/// The fields of a ggml::Reader.
#define LOWP_GGML_WEIGHTS LOWP_AT(lowp::u8, data), row_bytes, LOWP_AT(lowp::u8, grid)

namespace lowp::linear {

/// A CPU's IntegerWeights.
template <class Codec> struct GgmlIntegers {
  using Form = Codec;
  static constexpr bool kWholeStretches = Codec::kSize == kStretch;
  static constexpr u32 kStretchBytes = kStretch / Codec::kSize * Codec::kBytes;
  ggml::Reader<Codec, 1> reader;

  LOWP_INLINE const u8* address(u32 row, u32 column) const { return reader.block_at(row, column); }

  LOWP_INLINE PieceWords integers(const u8* stretch, u32 piece) const {
    const u32 i = piece * kPiece;
    return reader.template integers<8>(stretch + i / Codec::kSize * Codec::kBytes,
                                       i % Codec::kSize);
  }

  /// For the codecs whose codes lie in planes.
  LOWP_INLINE Pairs runs(const u8* stretch, u32 column) const
    requires requires { Codec::set_code; }
  {
    using Runs = ggml::FourRuns<Codec, kSubsApart<Codec> * Codec::kStepSize>;
    return reader.template integers<16, Runs>(stretch, column);
  }

  LOWP_INLINE void fill(u32 row, u32 first, u32 end, float* steps, float* mins) const {
    reader.fill(row, first, end, steps, mins);
  }
};

/// A GPU's source (see gpu.hpp).
template <class Codec> class GgmlSource : public PackedSource<Codec> {
  /// Such blocks all start on a word if the first one does.
  static constexpr bool kWholeWords = Codec::kBytes % 4 == 0;

  struct Fetched : IntegerPiece<Codec> {
    LOWP_INLINE float operator[](u32 k) const {
      return ggml::Reader<Codec>::weight(this->integers, k, this->affine[k / Codec::kStepSize]);
    }
  };

public:
  LOWP_INLINE GgmlSource(PackedSource<Codec> packed, ggml::Reader<Codec> reader)
      : PackedSource<Codec>(packed), reader_(reader) {}

  /// A stride is whole blocks, so an item stays at one place in the block.
  LOWP_INLINE GgmlSource on(u32 row, u32 column, u32 stride) const {
    GgmlSource moved = *this;
    moved.first_block_ = reader_.block_at(row, column);
    moved.place_ = column % Codec::kSize / kPiece * kPiece;
    moved.stride_bytes_ = stride / Codec::kSize * Codec::kBytes;
    return moved;
  }
  /// A copy that stands so many columns later in the same block.
  LOWP_INLINE GgmlSource at(u32 columns) const {
    GgmlSource moved = *this;
    moved.place_ += columns;
    return moved;
  }
  LOWP_INLINE void advance() { moved_bytes_ += stride_bytes_; }

  LOWP_INLINE bool is_quick() const {
    return this->has_digits && (!kWholeWords || is_aligned(reader_.data, 4));
  }
  LOWP_INLINE IntegerPiece<Codec> quick() const {
    IntegerPiece<Codec> piece = kWholeWords ? fetch(AlignedWords()) : plain();
    if constexpr (HasLevels<Codec>) {
      // The two codes of a byte lie half a sub-block apart. They are put together again here, and
      // so the compiler never takes them apart.
      constexpr u32 kApart = Codec::kStepSize / 8;
      piece.integers = this->levels.of(generate<Lanes<u32, 4>>([&](u32 k) LOWP_LAMBDA {
        const u32 low = k / kApart * 2 * kApart + k % kApart;
        return piece.integers[low] | piece.integers[low + kApart] << 4;
      }));
    }
    return piece;
  }
  LOWP_INLINE Fetched plain() const {
    return fetch(ShiftedWords(first_block_).moved(moved_bytes_));
  }

private:
  /// Its `integers` are still the codes.
  LOWP_INLINE Fetched fetch(auto words) const {
    const u8* const block = first_block_ + moved_bytes_;
    Fetched piece;
    piece.integers = Codec::template codes<8>(words, block, place_, reader_.grid);
    unrolled<Fetched::kSubs>([&](u32 sub) LOWP_LAMBDA {
      piece.affine[sub] = reader_.affine(words, block, place_ + sub * Codec::kStepSize);
    });
    return piece;
  }

  ggml::Reader<Codec> reader_;
  const u8* first_block_ = nullptr;
  /// A multiple of 4. A pointer that moved would cost Arc 64-bit addresses.
  u32 moved_bytes_ = 0;
  u32 place_ = 0;
  u32 stride_bytes_ = 0;
};

} // namespace lowp::linear
