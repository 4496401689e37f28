// What the kernel files of products and row look-ups share.
#pragma once

#include <lowp/linear/cpu.hpp>
#include <lowp/linear/get_rows.hpp>
#include <lowp/linear/gpu.hpp>

namespace lowp::linear {

/// On a CPU a work-group is one item.
LOWP_INLINE Task own_task(const Product& product) {
  return product.task(static_cast<u32>(this_item().get_group(0)));
}

/// The product with the weights of any reader.
template <class Shape, class Reader>
LOWP_INLINE void multiply_read(const Product& product, Task task, const Reader& reader) {
  if constexpr (is_cpu<Shape>) {
    multiply(cpu(), product, task, FloatDot<Reader>{reader});
  } else {
    multiply(gpu(), product, task, ReaderSource<Reader>{reader});
  }
}

} // namespace lowp::linear
