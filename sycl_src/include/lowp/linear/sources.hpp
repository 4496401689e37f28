// A GPU's sources (see gpu.hpp) for arrays of floats, and for the scaled, MX and nvfp4 formats.
#pragma once

#include <lowp/linear/packed.hpp>
#include <lowp/linear/scaled_weights.hpp>

namespace lowp::linear {

/// Slow, but right for any reader.
template <class Reader> struct ReaderSource {
  static constexpr u32 kSpan = 4;
  Reader reader;
  u32 row = 0;
  u32 column = 0;
  u32 stride = 0;

  LOWP_INLINE ReaderSource on(u32 r, u32 c, u32 by) const { return {reader, r, c, by}; }
  LOWP_INLINE void advance() { column += stride; }
  LOWP_INLINE auto plain() const {
    return reader.read(Span<kSpan, Access::checked>{row, column, kSpan});
  }
  LOWP_INLINE float one(u32 r, u32 c) const {
    return reader.read(Span<kSpan, Access::checked>{r, c, 1})[0];
  }
};

/// `Count` codes of `Width` bits, as one stream of bits in words.
template <u32 Count, u32 Width> struct Codes {
  static constexpr u32 kWords = Count * Width / 32;
  u32 words[kWords];

  LOWP_INLINE static Codes at(auto words, const u8* p) {
    constexpr u32 N = kWords % 4 == 0 ? 4 : 2;
    Codes codes;
    unrolled<kWords / N>([&](u32 part) LOWP_LAMBDA {
      const auto some = words.template at<N>(p + 4 * N * part);
      unrolled<N>([&](u32 k) LOWP_LAMBDA { codes.words[N * part + k] = some[k]; });
    });
    return codes;
  }

  /// The k-th code in the top bits of a word. The bits below it hold no particular value.
  LOWP_INLINE u32 at_top(u32 k) const {
    const u32 word = (k * Width + Width - 1) / 32;
    const u32 end = (k * Width + Width - 1) % 32 + 1;
    return end >= Width ? words[word] << (32 - end)
                        : words[word] << (32 - end) | words[word - 1] >> end;
  }

  LOWP_INLINE u32 operator[](u32 k) const { return at_top(k) >> (32 - Width); }
};

/// Widens the codes of a float format of 8 bits or fewer in few instructions, for a quick way.
class QuickFloats : public SubnormalWidener {
public:
  LOWP_INLINE explicit QuickFloats(Format f)
      : SubnormalWidener(f), spare_bits_(8 - f.width()),
        flip_(f.kind == Kind::fnuz ? 0x7F * kEachByte : 0),
        carry_((f.kind == Kind::fnuz ? 1
                : f.has_nan()        ? 0x7F - f.max_code()
                                     : 0) *
               kEachByte) {}

  /// `small` of the k-th code.
  template <u32 Count, u32 Width>
  LOWP_INLINE float small_at(const Codes<Count, Width>& codes, u32 k) const {
    return small(Width == 8 ? codes.words[k / 4] << spare_bits_ << (24 - k % 4 * 8)
                            : codes.at_top(k));
  }

  /// Whether any code is NaN or infinity. Only formats of 8 bits have those.
  template <u32 Count, u32 Width>
  LOWP_INLINE bool has_special(const Codes<Count, Width>& codes) const {
    u32 found = 0;
    unrolled<Width == 8 ? Count / 4 : 0>([&](u32 k) LOWP_LAMBDA {
      // A magnitude past the largest carries into its byte's top bit. So does fnuz's flipped zero,
      // which is NaN if it has a sign.
      const u32 word = codes.words[k];
      found |= (((word ^ flip_) & 0x7F * kEachByte) + carry_) & (word | ~flip_ << 1);
    });
    return (found & 0x80 * kEachByte) != 0;
  }

private:
  u32 spare_bits_;
  u32 flip_;
  u32 carry_;
};

/// The base of a source whose `quick()` gives a QuickSpan.
struct QuickFloatSource {
  static constexpr float kNoiseFactor = 1;

  template <u32 Count, u32 Width, u32 StepSize> struct QuickSpan {
    QuickFloats floats;
    Codes<Count, Width> codes;
    /// One that has overflowed makes the sum fail.
    float factors[Count / StepSize];

    LOWP_INLINE float operator[](u32 k) const {
      return floats.small_at(codes, k) * factors[k / StepSize];
    }
  };

  template <u32 B, class Source>
  LOWP_INLINE static void add(const Source (&rows)[kTeamRows], u32 column, const RowsOfX& x,
                              Total (&totals)[B][kTeamRows]) {
    const decltype(rows[0].quick()) spans[] = {rows[0].quick(), rows[1].quick()};
    add_floats<Source::kSpan>(spans, column, x, totals);
    unrolled<kTeamRows>([&](u32 r) LOWP_LAMBDA {
      const bool is_wrong = spans[r].floats.has_special(spans[r].codes);
      unrolled<B>([&](u32 b)
                      LOWP_LAMBDA { totals[b][r].sum = is_wrong ? kQuietNan : totals[b][r].sum; });
    });
  }
};

/// For an array of floats.
template <class Element> struct FloatSource {
  using Bits = typename Element::Bits;
  /// Sixteen bytes.
  static constexpr u32 kSpan = 16 / sizeof(Bits);
  using SpanCodes = Codes<kSpan, 8 * sizeof(Bits)>;
  FloatReader<Element> reader;
  const Bits* row = nullptr;
  u32 column = 0;
  u32 stride = 0;

  struct Fetched {
    Element element;
    SpanCodes codes;
    LOWP_INLINE float operator[](u32 k) const {
      if constexpr (std::is_same_v<Element, Half>) {
        return Half::decode_words(codes.words[k / 2])[k % 2];
      }
      return element.decode(codes[k]);
    }
  };

  LOWP_INLINE FloatSource on(u32 r, u32 c, u32 by) const {
    return {reader, reader.rows.row(r), c, by};
  }
  LOWP_INLINE void advance() { column += stride; }
  LOWP_INLINE Fetched plain() const {
    const auto* const p = reinterpret_cast<const u8*>(row + column);
    return {reader.element, sizeof(Bits) == 4 || is_aligned(p, 4)
                                ? SpanCodes::at(AlignedWords(), p)
                                : SpanCodes::at(ShiftedWords(p), p)};
  }
  LOWP_INLINE float one(u32 r, u32 c) const { return reader.read(element(r, c)); }
};

/// The same with a quick way, for formats of a byte.
struct ByteSource : FloatSource<Byte>, QuickFloatSource {
  QuickFloats floats{reader.element.format()};

  LOWP_INLINE ByteSource on(u32 r, u32 c, u32 by) const {
    return {FloatSource::on(r, c, by), {}, floats};
  }
  LOWP_INLINE bool is_quick() const {
    return is_aligned(reader.rows.data, 4) && reader.rows.stride % 4 == 0;
  }
  LOWP_INLINE QuickSpan<kSpan, 8, kSpan> quick() const {
    return {floats, SpanCodes::at(AlignedWords(), row + column), {floats.rebias}};
  }
};

/// For codes of `Width` bits whose scales go by runs, which are multiples of `StepSize`. Rows are
/// whole pieces, and start on a word.
template <class Codec, u32 Width, u32 StepSize> class RunSource {
public:
  static constexpr u32 kSpan = kPiece, kSubs = kPiece / StepSize;

  struct Fetched {
    quant::Scheme<Codec> scheme;
    Codes<kPiece, Width> codes;
    quant::Decoding<float> by[kSubs];
    LOWP_INLINE float operator[](u32 k) const { return scheme.decode(codes[k], by[k / StepSize]); }
  };

  LOWP_INLINE RunSource(quant::Tile tile, const u8* data, const quant::Scheme<Codec>& scheme)
      : tile_(tile), data_(data), scheme_(scheme) {}

  LOWP_INLINE RunSource on(u32 row, u32 column, u32 stride) const {
    RunSource moved = *this;
    moved.data_ += u64{row} * tile_.columns / 8 * Width;
    moved.bytes_before_ = column / 8 * Width;
    moved.scale_ = tile_.first_scale(row) + column / tile_.block;
    moved.into_run_ = column % tile_.block;
    moved.stride_ = stride;
    return moved;
  }

  /// The divisions here are the same in every turn, so the compiler makes them only once.
  LOWP_INLINE void advance() {
    bytes_before_ += stride_ / 8 * Width;
    const u32 into_next = into_run_ + (stride_ % tile_.block - tile_.block);
    const u32 stays = tile_.block == StepSize ? ~0U : as<u32>(as<i32>(into_next) >> 31);
    scale_ += stride_ / tile_.block + 1 + stays;
    into_run_ = into_next + (stays & tile_.block);
  }

  LOWP_INLINE Fetched plain() const {
    return fetch([&](u32 index)
                     LOWP_LAMBDA { return scheme_.decoding(scheme_.load(one_at(index))); });
  }

protected:
  /// The same for a quick way, where an infinite scale becomes NaN.
  LOWP_INLINE Fetched stored() const {
    return fetch([&](u32 index) LOWP_LAMBDA { return scheme_.quick_decoding(index); });
  }

private:
  template <class Scale> LOWP_INLINE Fetched fetch(Scale scale) const {
    Fetched piece{scheme_, Codes<kPiece, Width>::at(AlignedWords(), data_ + bytes_before_), {}};
    unrolled<kSubs>([&](u32 sub) LOWP_LAMBDA {
      const bool is_next = sub > 0 && into_run_ + StepSize >= tile_.block;
      piece.by[sub] = scale(scale_ + (is_next ? 1 : 0));
    });
    return piece;
  }

  quant::Tile tile_;
  const u8* data_;
  quant::Scheme<Codec> scheme_;
  u32 bytes_before_ = 0; ///< in the row, before the piece
  u32 scale_ = 0;        ///< the index of the scale of the piece's first weight
  u32 into_run_ = 0;     ///< that weight's place in its run
  u32 stride_ = 0;
};

/// The same with a quick way, for float codes of 6 or 8 bits.
template <u32 Width, u32 StepSize>
struct FloatRunSource : RunSource<quant::FloatCodec, Width, StepSize>, QuickFloatSource {
  using Base = RunSource<quant::FloatCodec, Width, StepSize>;
  QuickFloats floats;

  LOWP_INLINE FloatRunSource on(u32 row, u32 column, u32 stride) const {
    return {Base::on(row, column, stride), {}, floats};
  }
  LOWP_INLINE static bool is_quick() { return true; }

  LOWP_INLINE auto quick() const {
    const auto piece = Base::stored();
    QuickSpan<kPiece, Width, StepSize> span{floats, piece.codes, {}};
    unrolled<Base::kSubs>([&](u32 sub) LOWP_LAMBDA {
      span.factors[sub] = floats.rebias * piece.by[sub].exact * piece.by[sub].scale;
    });
    return span;
  }
};

/// The same with packed products, for integer codes of 4 or 8 bits, and for float4_e2m1fn.
/// Digits must have the order evens_first for integers of 4 bits, and pairs_1 for floats.
template <class Codec, u32 Width, u32 StepSize>
class PackedRunSource : public RunSource<Codec, Width, StepSize>,
                        public PackedSource<ScaledForm<Codec, Width, StepSize>> {
  using Base = RunSource<Codec, Width, StepSize>;
  using Form = ScaledForm<Codec, Width, StepSize>;

public:
  static constexpr u32 kSpan = kPiece;

  LOWP_INLINE PackedRunSource(Base runs, Format f, PackedSource<Form> packed)
      : Base(runs), PackedSource<Form>(packed), flip_(flipped_bit<Form>(f)) {}

  LOWP_INLINE PackedRunSource on(u32 row, u32 column, u32 stride) const {
    PackedRunSource moved = *this;
    static_cast<Base&>(moved) = Base::on(row, column, stride);
    return moved;
  }
  LOWP_INLINE bool is_quick() const { return this->has_digits; }

  LOWP_INLINE IntegerPiece<Form> quick() const {
    const auto stored = Base::stored();
    const u32* const words = stored.codes.words;
    IntegerPiece<Form> piece;
    if constexpr (HasLevels<Form>) {
      piece.integers = this->levels.of({words[0], words[1], words[2], words[3]});
    } else {
      piece.integers = generate<PieceWords>([&](u32 k) LOWP_LAMBDA {
        return Width == 8 ? words[k] ^ flip_ * kEachByte
                          : (words[k / 4 * 2 + k % 2] ^ flip_ * 0x11111111U) >> k / 2 % 2 * 4 &
                                15 * kEachByte;
      });
    }
    unrolled<Base::kSubs>([&](u32 sub) LOWP_LAMBDA {
      piece.affine[sub] = scaled_affine<Form>(stored.by[sub], flip_);
    });
    return piece;
  }

private:
  u32 flip_;
};

} // namespace lowp::linear
