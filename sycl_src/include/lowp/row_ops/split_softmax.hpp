// GPU: the softmax of a long row, which is cut into parts, each with a work-group of its own.
//
// One launch finds each part's largest logit and its sum of powers. In a second, every group
// combines those of its row, and writes its part. The cuts follow from the row's length alone.
#pragma once

#include <lowp/row_ops/formulas.hpp>
#include <lowp/row_ops/gpu.hpp>

namespace lowp::row_ops {

/// What the first launch leaves for a part. `sum` is of the Powers of logit - origin().
struct PartSum {
  float top;
  float sum;

  /// If the row's top is near, this is too, and is no larger.
  LOWP_INLINE float origin() const { return lowp::max(top, -Softmax::kLargestNear); }
};

/// This work-group's part. A row has `parts` of `part_columns`, at most as many as a group has
/// items, and the last may be short.
template <class Element, class Mask> class SoftmaxPart {
  using Row = TeamRow<Element>;

public:
  LOWP_INLINE SoftmaxPart(Grid grid, u32 parts, u32 part_columns, Softmax op, Target<Element> out,
                          Source<Element> x, Mask mask)
      : op_(op), row_columns_(grid.columns), parts_(parts), part_(group() % parts),
        at_(grid.index(group() / parts)), out_(out.from(at_).after(part_ * part_columns)),
        x_(x.from(at_).after(part_ * part_columns)),
        mask_(mask.from(at_).after(part_ * part_columns)),
        shared_(local_memory<typename Row::Shared>()),
        row_(row_of(lowp::min(grid.columns - part_ * part_columns, part_columns))) {}

  LOWP_INLINE void sum(PartSum* sums) const {
    const auto logit = [&](float value, auto... m) LOWP_LAMBDA {
      if constexpr (sizeof...(m) == 0) {
        return value * op_.scale;
      } else {
        return lowp::fma(value, op_.scale, m...);
      }
    };
    PartSum found{};
    with_inputs([&](auto... inputs) LOWP_LAMBDA {
      found.top = row_.largest(logit, inputs...);
      found.sum = row_.sum(power_past(found.origin()), inputs...);
    });
    if (local_id() == 0) {
      sums[group()] = found;
    }
  }

  LOWP_INLINE void write(const PartSum* sums) const {
    const PartSum* of_row = sums + (group() - part_);
    const PartSum one = local_id() < parts_ ? of_row[local_id()] : PartSum{-kInfinity, 0.0F};
    const float top = row_.fold(one.top, Max());
    const float weight =
        powers<false>([&]() LOWP_LAMBDA { return one.origin() - top; })() * 0x1p-32F;
    const float sum = row_.fold(one.sum * weight, Plus());
    if (Softmax::is_near(top)) {
      with_inputs([&](auto... inputs) LOWP_LAMBDA {
        row_.write_times(power_past(top), Softmax::factor_for<Row>(sum), inputs...);
      });
    } else if (part_ == 0) {
      // Huge logits, or none, take further passes over the whole row, which is left to one group.
      Row whole = row_of(row_columns_);
      op_(whole, x_, mask_);
    }
  }

private:
  LOWP_INLINE static u32 group() { return static_cast<u32>(this_item().get_group(0)); }

  LOWP_INLINE Row row_of(u32 columns) const {
    return {out_, columns, group_items(), true, shared_};
  }

  /// Calls f(x, mask), or f(x) if there is no mask.
  template <class F> LOWP_INLINE void with_inputs(F f) const {
    if (mask_.is_given()) {
      f(x_, mask_);
    } else {
      f(x_);
    }
  }

  LOWP_INLINE auto power_past(float top) const {
    return powers<Row::kCoarse>([this, top](float value, auto... m) LOWP_LAMBDA {
      if constexpr (sizeof...(m) == 0) {
        return lowp::fma(value, op_.scale, minus(top));
      } else {
        return op_.past(value, m..., top);
      }
    });
  }

  Softmax op_;
  u32 row_columns_;
  u32 parts_;
  u32 part_;
  RowIndex at_;
  Target<Element> out_;
  Source<Element> x_;
  Mask mask_;
  typename Row::Shared* shared_;
  Row row_;
};

} // namespace lowp::row_ops
