// rms_norm, layer_norm and softmax. `number` is eps or scale. A `word` describes a type, and is 0
// for a weight, bias or mask that is absent.
#include <lowp/row_ops/cpu.hpp>
#include <lowp/row_ops/formulas.hpp>
#include <lowp/row_ops/gpu.hpp>
#include <lowp/row_ops/split_softmax.hpp>

using namespace lowp;
using namespace lowp::row_ops;

#define ROWS_ARGUMENTS u64 extent, u64 sizes, LOWP_GRID_OUT(out), LOWP_GRID_IN(x), float number
#define GRID Grid(extent, sizes)
#define OUT(E, word)                                                                               \
  Target<E> { LOWP_AT(char, out), LOWP_STRIDES(out), E(word) }
#define X(E, word)                                                                                 \
  Source<E> { LOWP_AT(char, x), LOWP_STRIDES(x), E(word) }
#define OPTIONAL(name, Choice, strides, neutral)                                                   \
  Optional<Choice> { {LOWP_AT(char, name), strides, Choice(name##_word)}, neutral }

// For each op: its functor, its further arguments, and its further inputs. Adding -0 changes no
// number, whereas adding 0 would change -0.
#define rms_norm_OP Norm<false>
#define rms_norm_ARGUMENTS LOWP_IN(weight), u32 weight_word
#define rms_norm_INPUTS(Choice) OPTIONAL(weight, Choice, Strides{}, 1.0F)
#define layer_norm_OP Norm<true>
#define layer_norm_ARGUMENTS rms_norm_ARGUMENTS, LOWP_IN(bias), u32 bias_word
#define layer_norm_INPUTS(Choice) rms_norm_INPUTS(Choice), OPTIONAL(bias, Choice, Strides{}, -0.0F)
#define softmax_OP Softmax
#define softmax_ARGUMENTS LOWP_GRID_IN(mask), u32 mask_word
#define softmax_INPUTS(Choice) OPTIONAL(mask, Choice, LOWP_STRIDES(mask), -0.0F)

#define KERNELS(op, tag, E)                                                                        \
  LOWP_KERNEL_cpu(op##_##tag)(ROWS_ARGUMENTS, op##_ARGUMENTS) {                                    \
    for_long_rows(GRID, op##_OP{number}, OUT(E, 0), X(E, 0), op##_INPUTS(Beside<E>));              \
  }                                                                                                \
  LOWP_KERNEL_gpu(op##_##tag)(ROWS_ARGUMENTS, op##_ARGUMENTS, u32 team_bits) {                     \
    for_team_row(GRID, team_bits, op##_OP{number}, OUT(E, 0), X(E, 0), op##_INPUTS(Beside<E>));    \
  }

#define ROW_OP(op)                                                                                 \
  LOWP_FOR_VALUES(KERNELS, op)                                                                     \
  LOWP_KERNEL_cpu(op##_short)(ROWS_ARGUMENTS, op##_ARGUMENTS, u32 word) {                          \
    const Optional<AnyValue> inputs[] = {{X(AnyValue, word), 0.0F}, op##_INPUTS(AnyValue)};        \
    for_short_rows(GRID, op##_OP{number}, OUT(AnyValue, word), inputs);                            \
  }

ROW_OP(rms_norm)
ROW_OP(layer_norm)
ROW_OP(softmax)

#define SPLIT(step, tag, E)                                                                        \
  LOWP_KERNEL_gpu(softmax_##step##_##tag)(ROWS_ARGUMENTS, softmax_ARGUMENTS, LOWP_OUT(sums),       \
                                          u32 parts, u32 part_columns) {                           \
    SoftmaxPart(GRID, parts, part_columns, Softmax{number}, OUT(E, 0), X(E, 0),                    \
                softmax_INPUTS(Beside<E>))                                                         \
        .step(LOWP_AT(PartSum, sums));                                                             \
  }

LOWP_FOR_VALUES(SPLIT, sum)
LOWP_FOR_VALUES(SPLIT, write)
