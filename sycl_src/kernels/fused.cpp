// The interpreter behind lp.fuse. It runs a program on one tile of elements at a time, so that an
// instruction is dispatched once for the tile. lowp_sycl/ops/program.py writes the programs.
#include <lowp/cast.hpp>
#include <lowp/elementwise.hpp>

using namespace lowp;

namespace {

constexpr int kRegisters = 48;
constexpr int kInputs = 4;

/// Opcodes below these are rows of ops.def. A register holds codes or float32 bits.
enum Opcode : u8 {
  kLoad = 128, ///< input `a`, whose elements have `b` bytes
  kConstant,   ///< p[0]
  kDecode,     ///< codes of the format p[0] to float32
  kEncode,     ///< float32 to codes of the format p[0]
  kConvert,    ///< a Cast from p[0] to p[1] with the options `b` and the seed p[2], p[3]
  kClassify,   ///< op::classify from p
  kStore,      ///< to the output, whose elements have `b` bytes; the program ends
};

struct Instruction {
  u32 opcode;
  u32 target;
  u32 a;
  u32 b;
  u32 p[4];
};

/// Where the operands are. Strides are in elements, whose size the instruction knows.
struct Launch {
  Extent extent;
  Rows<char> out;
  Rows<const char> inputs[kInputs];
  u32 splats;
  u64 first_index;
  const Instruction* program;
};

template <class Shape> class Tile {
public:
  static constexpr int kLanes = is_cpu<Shape> ? 16 : 1;
  static constexpr int kVectors = is_cpu<Shape> ? 16 : 4;
  static constexpr u32 kElements = kLanes * kVectors;

  using U = Lanes<u32, kLanes>;
  using Register = U[kVectors];

  LOWP_INLINE Tile(Register* registers, u32 row, u32 column, u32 count)
      : registers_(registers), row_(row), column_(column), count_(static_cast<int>(count)) {}

  LOWP_INLINE void run(const Launch& launch) {
    for (const Instruction* next = launch.program;; ++next) {
      const Instruction step = *next;
      if (step.opcode == kStore) {
        for_size(step.b, [&](auto type) LOWP_LAMBDA { store<decltype(type)>(step, launch.out); });
        return;
      }
      execute(step, launch);
    }
  }

private:
  /// Sets each vector of the target register to f(vector's number).
  template <class F> LOWP_INLINE void assign(const Instruction& step, F f) {
#pragma nounroll
    for (int v = 0; v < kVectors && v * kLanes < count_; ++v) {
      registers_[step.target][v] = f(v);
    }
  }
  template <class F> LOWP_INLINE void on_codes(const Instruction& step, F f) {
    assign(step, [&](int v) LOWP_LAMBDA { return f(registers_[step.a][v]); });
  }
  template <class Op> LOWP_INLINE void on_value(const Instruction& step, Op op) {
    on_codes(step, [&](U a) LOWP_LAMBDA { return as<u32>(op(as<float>(a))); });
  }
  template <class Op> LOWP_INLINE void on_values(const Instruction& step, Op op) {
    assign(step, [&](int v) LOWP_LAMBDA {
      return as<u32>(op(as<float>(registers_[step.a][v]), as<float>(registers_[step.b][v])));
    });
  }

  template <class Op, int Count> LOWP_INLINE static Op make(const Instruction& step) {
    const auto p = [&](int k) { return as<float>(step.p[k]); };
    return op::make<Op, Count>(p(0), p(1), p(2), p(3));
  }

  template <class F> LOWP_INLINE static void for_size(u32 bytes, F f) {
    if (bytes == 1) {
      f(u8{});
    } else if (bytes == 2) {
      f(u16{});
    } else {
      f(u32{});
    }
  }

  template <class F> LOWP_INLINE auto at_span(int v, F f) const {
    const u32 column = column_ + v * kLanes;
    const int count = lowp::min(count_ - v * kLanes, kLanes);
    if constexpr (is_cpu<Shape>) {
      return count == kLanes ? f(Span<kLanes, Access::whole>{row_, column, count})
                             : f(Span<kLanes, Access::partial>{row_, column, count});
    } else {
      return f(Span<kLanes, Access::single>{row_, column, count});
    }
  }

  template <class T> LOWP_INLINE void load(const Instruction& step, const Launch& launch) {
    // Selected field by field: an index would force all of `launch` into memory.
    const auto pick = [&](auto a, auto b, auto c, auto d) LOWP_LAMBDA {
      return step.a == 0 ? a : step.a == 1 ? b : step.a == 2 ? c : d;
    };
    const auto& [a, b, c, d] = launch.inputs;
    const Rows<const T> x{pointer_to<T>(pick(a.data, b.data, c.data, d.data)),
                          pick(a.stride, b.stride, c.stride, d.stride)};
    const bool is_splat = ((launch.splats >> step.a) & 1U) != 0;
    assign(step, [&](int v) LOWP_LAMBDA {
      return is_splat ? U(*x.row(row_)) : at_span(v, [&](auto s) LOWP_LAMBDA { return x.load(s); });
    });
  }

  template <class T> LOWP_INLINE void store(const Instruction& step, Rows<char> output) const {
    const Rows<T> out{pointer_to<T>(output.data), output.stride};
#pragma nounroll
    for (int v = 0; v < kVectors && v * kLanes < count_; ++v) {
      at_span(v, [&](auto span) LOWP_LAMBDA { out.store(span, registers_[step.a][v]); });
    }
  }

  LOWP_INLINE void execute(const Instruction& step, const Launch& launch) {
    const Format format = Format::unpack(step.p[0]);
    switch (step.opcode) {
#define CASE(name, method, count)                                                                  \
  case static_cast<u32>(op::Code::name):                                                           \
    return method(step, make<op::name, count>(step));
#define LOWP_DIRECT(name) CASE(name, on_value, 0)
#define LOWP_TABLED(name) CASE(name, on_value, 0)
#define LOWP_PARAMETRIC(name, count) CASE(name, on_value, count)
#define LOWP_ARITHMETIC(name) CASE(name, on_values, 0)
#define LOWP_GATED(name, count) CASE(name, on_values, count)
#include <lowp/ops.def>
    case kLoad:
      return for_size(step.b, [&](auto type) LOWP_LAMBDA { load<decltype(type)>(step, launch); });
    case kConstant:
      return assign(step, [&](int) LOWP_LAMBDA { return U(step.p[0]); });
    case kDecode:
      return on_codes(step, [&](U a) LOWP_LAMBDA { return as<u32>(widen(a, format)); });
    case kEncode:
      if (format.width() == 32) {
        return on_codes(step, [&](U a) LOWP_LAMBDA { return encode(Float32(), as<float>(a)); });
      }
      return on_codes(step, [&](U a) LOWP_LAMBDA { return narrow(as<float>(a), format); });
    case kConvert: {
      const Cast cast(step.p[0], step.p[1], step.b, u64{step.p[3]} << 32 | step.p[2]);
      return assign(step, [&](int v) LOWP_LAMBDA {
        const Span<kLanes, Access::whole> span{row_, column_ + v * kLanes, kLanes};
        return cast(registers_[step.a][v], launch.first_index, Places{launch.extent}.load(span));
      });
    }
    case kClassify:
      return on_codes(step, op::classify{step.p[0], step.p[1], step.p[2], step.p[3]});
    default:
      return;
    }
  }

  Register* registers_;
  u32 row_;
  u32 column_;
  int count_;
};

template <class Shape> LOWP_INLINE void interpret(const Launch& launch) {
  typename Tile<Shape>::Register registers[kRegisters];
  if constexpr (is_cpu<Shape>) {
    for_each_segment(launch.extent, [&](u32 row, u32 column, u32 end) LOWP_LAMBDA {
      for (; column < end; column += Tile<Shape>::kElements) {
        Tile<Shape>(registers, row, column, lowp::min(end - column, Tile<Shape>::kElements))
            .run(launch);
      }
    });
  } else {
    for_each_span<Shape, u32>(launch.extent, launch.out, [&](auto span) LOWP_LAMBDA {
      Tile<Shape>(registers, span.row, span.column, span.count).run(launch);
    });
  }
}

} // namespace

#define FUSED(name, shape)                                                                         \
  LOWP_KERNEL_##shape(name)(u64 extent, LOWP_ROWS_OUT(out), LOWP_ROWS_IN(a), LOWP_ROWS_IN(b),      \
                            LOWP_ROWS_IN(c), LOWP_ROWS_IN(d), u32 splats, u64 first_index,         \
                            LOWP_IN(program)) {                                                    \
    interpret<shape>(                                                                              \
        {Extent(extent),                                                                           \
         LOWP_ROWS(char, out),                                                                     \
         {LOWP_ROWS(char, a), LOWP_ROWS(char, b), LOWP_ROWS(char, c), LOWP_ROWS(char, d)},         \
         splats,                                                                                   \
         first_index,                                                                              \
         LOWP_AT(Instruction, program)});                                                          \
  }

LOWP_FOR_SHAPES(FUSED, fused)
