// The keys or the values of attention. Their format is an argument, since each may have another.
#pragma once

#include <lowp/attention/problem.hpp>
#include <lowp/ggml/codecs.hpp>
#include <lowp/ggml/reader.hpp>
#include <lowp/quant/reader.hpp>

/// For an array of floats, the steps and the stride count elements. For a quantized one the steps
/// count rows, from the `first` on, and the stride is the bytes of a row of ggml's. `kind` is a
/// CacheKind, plus ggml's number for one of its formats. The rest are as for a quant::Reader, but
/// that `element` also describes an array of floats.
#define LOWP_CACHE_ARGUMENTS(name)                                                                 \
  lowp::u32 name##_kind, lowp::u32 name##_first, lowp::i64 name##_batch, lowp::i64 name##_head,    \
      lowp::i64 name##_stride, lowp::u64 name##_extent, lowp::u64 name##_grouping,                 \
      lowp::u32 name##_height, LOWP_OUT(name), LOWP_OUT(name##_scales), LOWP_OUT(name##_extra),    \
      lowp::u32 name##_element, lowp::u32 name##_options
#define LOWP_CACHE(name)                                                                           \
  {name##_kind,                                                                                    \
   name##_first,                                                                                   \
   name##_batch,                                                                                   \
   name##_head,                                                                                    \
   name##_stride,                                                                                  \
   lowp::quant::Tile(name##_extent, name##_grouping, name##_height),                               \
   LOWP_AT(char, name),                                                                            \
   LOWP_AT(char, name##_scales),                                                                   \
   LOWP_AT(char, name##_extra),                                                                    \
   name##_element,                                                                                 \
   name##_options}

namespace lowp::attention {

/// It reads arrays of the types in `Floats`, a OneOf, and the quantized formats of the kind `Also`.
/// Those of ggml's are the ones with blocks of 32.
template <class Floats, CacheKind Also = CacheKind::floats> struct Cache {
  u32 kind;
  u32 first_row;
  i64 batch_step;
  i64 head_step;
  i64 stride;
  quant::Tile tile;
  char* data;
  char* scales;
  char* extra;
  u32 element;
  u32 options;

  /// Where the task's head starts, in the units of the steps.
  LOWP_INLINE i64 head_of(const Task& task) const {
    return first_row + task.batch * batch_step + task.kv_head * head_step;
  }

  /// CPU: prefetches a key of `size` elements, of the head that starts at `first`.
  LOWP_INLINE void look_ahead(i64 first, u32 key, u32 size) const {
    if (Also == CacheKind::floats || kind == static_cast<u32>(CacheKind::floats)) {
      const u32 bytes = element_bytes(Floats(element));
      prefetch(data + (first + key * stride) * bytes, 0, size * bytes);
    } else if constexpr (Also == CacheKind::ggml) {
      prefetch(data + (first + key) * stride, 0, stride);
    }
  }

  /// Calls f(read), where read(span) gives a span of a key of the head that starts at `first`, as
  /// a reader does.
  template <class F> LOWP_INLINE void with_reader(i64 first, F f) const {
    [[maybe_unused]] const auto from_first_row = [&](const auto& reader) LOWP_LAMBDA {
      f([&](auto span) LOWP_LAMBDA {
        span.row += static_cast<u32>(first);
        return reader.read(span);
      });
    };
    if (Also == CacheKind::floats || kind == static_cast<u32>(CacheKind::floats)) {
      with_element(Floats(element), [&]<class E>(E e) LOWP_LAMBDA {
        const auto rows = rows_of(pointer_to<const typename E::Bits>(data) + first, stride);
        f([&](auto span) LOWP_LAMBDA { return rows.values(e, span); });
      });
    } else if constexpr (Also == CacheKind::scaled) {
      if (const Kind of_codes = Format::unpack(element).kind;
          of_codes == Kind::signed_int || of_codes == Kind::unsigned_int) {
        from_first_row(scaled<quant::IntegerCodec>());
      } else {
        from_first_row(scaled<quant::FloatCodec>());
      }
    } else if constexpr (Also == CacheKind::ggml) {
      [[maybe_unused]] const auto if_it_is = [&]<class Codec>(u32 number) LOWP_LAMBDA {
        if constexpr (Codec::kSize == kPiece) {
          if (kind == static_cast<u32>(CacheKind::ggml) + number) {
            from_first_row(
                ggml::Reader<Codec>{pointer_to<u8>(data), static_cast<u64>(stride), nullptr});
          }
        }
      };
#undef LOWP_GGML
#define LOWP_GGML(name, number, ...) if_it_is.template operator()<ggml::name>(number);
#include <lowp/ggml/formats.def>
#undef LOWP_GGML
    }
  }

private:
  template <class Codec> LOWP_INLINE quant::Reader<Codec> scaled() const {
    return {tile, pointer_to<u8>(data),
            quant::Scheme<Codec>(scales, extra, Format::unpack(element), quant::Options(options))};
  }
};

using WithHalf = Cache<OneOf<Half, BFloat16, Float32>>;
using WithoutHalf = Cache<AnyValue>;
using WithGgml = Cache<AnyValue, CacheKind::ggml>;
using WithBytes = Cache<OneOf<Byte, Float32, SoftHalf, BFloat16>>;
using WithScaled = Cache<AnyValue, CacheKind::scaled>;

} // namespace lowp::attention
