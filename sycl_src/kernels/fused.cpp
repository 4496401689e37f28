// The interpreter behind lp.fuse. It runs a program on one strip of a row at a time, so that an
// instruction is dispatched once for the strip. lowp_sycl/ops/program.py writes the programs.
#include <lowp/any_element.hpp>
#include <lowp/cast.hpp>
#include <lowp/elementwise.hpp>

using namespace lowp;

namespace {

/// An Opcode as a program has it. Smaller numbers are rows of ops.def.
constexpr u32 number(Opcode opcode) { return kFirstOpcode + static_cast<u32>(opcode); }

/// Writes the register `target`, which then holds codes or float32 bits. `a` and `b` are the
/// registers that are read, and `p` has an op's parameters, except as follows.
///
///   load       input `a`, whose elements have `b` bytes
///   constant   p[0]
///   decode     codes of the format p[0] to float32
///   encode     float32 to codes of the format p[0]
///   convert    a Cast from p[0] to p[1] with the options `b` and the seed p[2], p[3]
///   classify   op::classify from p
///   store      to the output, whose elements have `b` bytes; the program ends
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
  Rows<const char> inputs[kFusedInputs];
  u32 splats;
  u64 first_index;
  const Instruction* program;
};

/// Up to kElements adjacent elements of a row, and the program's run on them. `Float16` is Half or
/// SoftHalf.
template <class Shape, class Float16> class Strip {
public:
  static constexpr int kLanes = is_cpu<Shape> ? kCpuLanes : 1;
  static constexpr int kVectors = is_cpu<Shape> ? 32 : kGpuWideLanes;
  static constexpr u32 kElements = kLanes * kVectors;

  using U = Lanes<u32, kLanes>;
  using Register = U[kVectors];

  LOWP_INLINE Strip(Register* registers, u32 row, u32 column, u32 count)
      : registers_(registers), row_(row), column_(column), count_(static_cast<int>(count)) {}

  LOWP_INLINE void run(const Launch& launch) {
    for (const Instruction* next = launch.program;; ++next) {
      const Instruction step = *next;
      if (step.opcode == number(Opcode::store)) {
        with_bits(step.b, [&](auto type) LOWP_LAMBDA { store<decltype(type)>(step, launch); });
        return;
      }
      execute(step, launch);
    }
  }

private:
  /// Sets each vector of the target register to f(vector's number).
  template <class F> LOWP_INLINE void assign(const Instruction& step, F f) {
    U* const target = registers_[step.target];
    const int vectors = (count_ + kLanes - 1) / kLanes;
#pragma nounroll
    for (int v = 0; v < vectors; ++v) {
      target[v] = f(v);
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
    // Chosen by selects: indexing the array would move all of `launch` from registers to memory.
    const auto pick = [&](auto a, auto b, auto c, auto d) LOWP_LAMBDA {
      return step.a == 0 ? a : step.a == 1 ? b : step.a == 2 ? c : d;
    };
    const auto& [a, b, c, d] = launch.inputs;
    const Rows<const T> x{pointer_to<T>(pick(a.data, b.data, c.data, d.data)),
                          pick(a.stride, b.stride, c.stride, d.stride)};
    const bool is_splat = ((launch.splats >> step.a) & 1U) != 0;
    if (is_cpu<Shape> && !is_splat) {
      prefetch(x.row(row_) + column_, 2 * kElements * sizeof(T), kElements * sizeof(T));
    }
    assign(step, [&](int v) LOWP_LAMBDA {
      return is_splat ? U(*x.row(row_)) : at_span(v, [&](auto s) LOWP_LAMBDA { return x.load(s); });
    });
  }

  template <class T> LOWP_INLINE void store(const Instruction& step, const Launch& launch) const {
    const Rows<T> out{pointer_to<T>(launch.out.data), launch.out.stride};
    if (is_cpu<Shape> && count_ == kElements && is_streamed(launch.extent, sizeof(T)) &&
        is_aligned(out.row(row_) + column_, kLanes * sizeof(T))) {
      for (u32 v = 0; v < kVectors; ++v) {
        const Span<kLanes, Access::streamed> span{row_, column_ + v * kLanes, kLanes};
        out.store(span, registers_[step.a][v]);
      }
      return;
    }
#pragma nounroll
    for (int v = 0; v < kVectors && v * kLanes < count_; ++v) {
      at_span(v, [&](auto span) LOWP_LAMBDA { out.store(span, registers_[step.a][v]); });
    }
  }

  LOWP_INLINE void execute(const Instruction& step, const Launch& launch) {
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
    case number(Opcode::load):
      return with_bits(step.b, [&](auto type) LOWP_LAMBDA { load<decltype(type)>(step, launch); });
    case number(Opcode::constant):
      return assign(step, [&](int) LOWP_LAMBDA { return U(step.p[0]); });
    case number(Opcode::decode):
      return with_element(OneOf<Byte, BFloat16, Float16>(step.p[0]), [&](auto element) LOWP_LAMBDA {
        on_codes(step, [&](U a) LOWP_LAMBDA { return as<u32>(element.decode(a)); });
      });
    case number(Opcode::encode):
      return with_element(
          OneOf<Float32, Byte, BFloat16, Float16>(step.p[0]), [&](auto element) LOWP_LAMBDA {
            on_codes(step, [&](U a) LOWP_LAMBDA { return encode(element, as<float>(a)); });
          });
    case number(Opcode::convert): {
      const Cast cast(step.p[0], step.p[1], step.b, u64{step.p[3]} << 32 | step.p[2]);
      return assign(step, [&](int v) LOWP_LAMBDA {
        const Span<kLanes, Access::whole> span{row_, column_ + v * kLanes, kLanes};
        return cast(registers_[step.a][v], launch.first_index, Places{launch.extent}.load(span));
      });
    }
    case number(Opcode::classify):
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

template <class Shape, class Float16> LOWP_INLINE void interpret(const Launch& launch) {
  using Part = Strip<Shape, Float16>;
  typename Part::Register registers[kRegisters];
  if constexpr (is_cpu<Shape>) {
    for_each_segment(launch.extent, [&](u32 row, u32 column, u32 end) LOWP_LAMBDA {
      for (; column < end; column += Part::kElements) {
        Part(registers, row, column, lowp::min(end - column, Part::kElements)).run(launch);
      }
    });
  } else {
    with_gpu_span<u32>(launch.extent, [&](auto span) LOWP_LAMBDA {
      Part(registers, span.row, span.column, span.count).run(launch);
    });
  }
}

} // namespace

#define FUSED(tag, Float16, shape)                                                                 \
  LOWP_KERNEL_##shape(fused_##tag)(u64 extent, LOWP_ROWS_OUT(out), LOWP_ROWS_IN(a),                \
                                   LOWP_ROWS_IN(b), LOWP_ROWS_IN(c), LOWP_ROWS_IN(d), u32 splats,  \
                                   u64 first_index, LOWP_IN(program)) {                            \
    interpret<shape, Float16>(                                                                     \
        {Extent(extent),                                                                           \
         LOWP_ROWS(char, out),                                                                     \
         {LOWP_ROWS(char, a), LOWP_ROWS(char, b), LOWP_ROWS(char, c), LOWP_ROWS(char, d)},         \
         splats,                                                                                   \
         first_index,                                                                              \
         LOWP_AT(Instruction, program)});                                                          \
  }

LOWP_FOR_SHAPES(FUSED, f16, Half)
LOWP_FOR_SHAPES(FUSED, soft16, SoftHalf)
