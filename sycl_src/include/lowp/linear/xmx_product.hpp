// A product on the matrix units.
//
// A work-group multiplies Width rows of weights with kXmxRows rows of terms (xmx_activations.hpp).
// Each lane owns a row of weights, so what its source decodes is a column of B as it is
// (xmx_weights.hpp). The sums of each sub-block start from zero, and are added up in ordinary
// float32 under their scales. The group's kXmxSplits sub-groups take the columns of a row in turn
// (split-K), and add their sums up in local memory.
//
// An offset cancels a part of the sums, which magnifies their rounding errors where an outlier
// meets small weights. So the results of each row of x are judged, and those that fail are made
// again in plain float32, as are any that are not finite.
#pragma once

#include <lowp/linear/xmx_weights.hpp>

namespace lowp::linear {

/// The inner loop takes `Turn` columns at once, which lie in one block.
template <u32 Width, u32 Turn, class Source> class XmxProduct {
  static constexpr u32 kTiles = kXmxRows / xmx::kRows;
  /// At the end, each item takes this many neighbouring results of one row of x.
  static constexpr u32 kOwn = kXmxRows / kXmxSplits, kItemsInRow = Width / kOwn;
  using Own = Lanes<float, kOwn>;
  using Piece = decltype(operands_of(std::declval<Source>().quick(), 0));
  /// Results are sound if their estimated NMSE is at most this.
  static constexpr float kMaxNmse = 0x1p-28F;

  /// Of some pieces of a row of weights.
  struct Sizes {
    float reach = 0;
    /// The largest square of an offset, and the sum of their fourth powers.
    float square = 0;
    float fourths = 0;
  };

  struct alignas(16) Local {
    typename TableOf<Source>::Table table;
    alignas(16) float sums[kXmxSplits][kXmxRows][Width];
    float reaches[kXmxSplits][Width];
    float squares[kXmxSplits][Width];
    float fourths[kXmxSplits][Width];
    /// A row's results are sound if these add up to zero or more.
    float margins[kXmxRows][kItemsInRow];
    /// 1 for each row of x that is to be made again.
    u8 verdicts[kXmxRows];
  };

public:
  LOWP_INLINE XmxProduct(const Product& product, const Task& task, Terms terms,
                         const Source& source)
      : product_(product), task_(task), terms_(terms), source_(source),
        local_(*local_memory<Local>()),
        row_(task.first_row + lowp::min(xmx::lane_id(), task.rows - 1)),
        own_row_(local_id() / kItemsInRow), own_column_(local_id() % kItemsInRow * kOwn) {
    if constexpr (requires { source_.fill(local_.table); }) {
      source_.fill(local_.table);
    }
  }

  LOWP_INLINE void run() const {
    multiply();
    barrier();
    const bool has_results = own_row_ < task_.x_rows;
    Own results(0);
    float margin = 0;
    if (has_results) {
      const RowFacts facts = terms_.facts[task_.first_x_row + own_row_];
#pragma nounroll
      for (u32 term = terms_.count; term-- > 0;) {
        results = lowp::fma(results, kNextTerm, over_splits(own_row_ * terms_.count + term));
      }
      margin = margin_of(results, facts);
      results *= facts.factor;
    }
    local_.margins[own_row_][own_column_ / kOwn] = margin;
    barrier();
    const bool is_sound = fold(load<kItemsInRow>(local_.margins[own_row_]), Plus()) >= 0.0F;
    if (own_column_ == 0) {
      local_.verdicts[own_row_] = is_sound ? 0 : 1;
    }
    barrier();
    if (any(load<kXmxRows / 4>(reinterpret_cast<const u32*>(local_.verdicts)))) [[unlikely]] {
      multiply_plainly();
      barrier();
      results = is_sound ? results : over_splits(own_row_);
    }
    if (has_results && own_column_ < task_.rows) {
      const Span<kOwn, Access::checked> span{
          terms_.order.of_out(task_.first_x_row + own_row_), task_.first_row + own_column_,
          static_cast<int>(lowp::min(task_.rows - own_column_, kOwn))};
      product_.finish(task_, span, results);
    }
  }

private:
  /// Calls f(source, column) for each of this sub-group's turns, with the source standing there.
  template <class F> LOWP_INLINE void in_turns(F f) const {
    u32 first = xmx::sub_group_id() * Turn;
    Source source = source_.on(row_, first, kXmxSplits * Turn);
#pragma nounroll
    for (; first < product_.weights.columns; first += kXmxSplits * Turn) {
      f(source, first);
      source.advance();
    }
  }

  LOWP_INLINE static Source at(const Source& source, u32 into_turn) {
    if constexpr (Turn > kPiece) {
      return source.at(into_turn);
    } else {
      return source;
    }
  }

  /// Leaves this sub-group's sums, and the sizes of its weights, in local memory.
  LOWP_INLINE void multiply() const {
    const u32 split = xmx::sub_group_id();
    xmx::Sums sums[kTiles];
    unrolled<kTiles>([&](u32 tile) LOWP_LAMBDA { sums[tile] = 0; });
    Sizes sizes;
    Panel panel(terms_, split * Turn, task_.first_x_row * terms_.count);
    in_turns([&](const Source& source, u32 /*first*/) LOWP_LAMBDA {
      const auto add_each = [&](const auto&... pieces) LOWP_LAMBDA {
        u32 column = split * Turn;
        ((add(operands_of(pieces, column), panel, sums, sizes), column += kPiece), ...);
      };
      // All are fetched first, since the compiler would load a block's scales again after each
      // DPAS.
      [&]<u32... J>(std::integer_sequence<u32, J...>) LOWP_LAMBDA {
        add_each(at(source, J * kPiece).quick()...);
      }(std::make_integer_sequence<u32, Turn / kPiece>());
      panel.advance((kXmxSplits - 1) * Turn);
    });
    unrolled<kXmxRows>([&](u32 r) LOWP_LAMBDA {
      local_.sums[split][r][xmx::lane_id()] = sums[r / xmx::kRows][r % xmx::kRows];
    });
    local_.reaches[split][xmx::lane_id()] = sizes.reach * Piece::kReachUnit;
    local_.squares[split][xmx::lane_id()] = sizes.square;
    local_.fourths[split][xmx::lane_id()] = sizes.fourths;
  }

  /// The rows of terms after the task's own are multiplied too, and their sums are never read.
  LOWP_INLINE void add(const Piece& piece, Panel& panel, xmx::Sums (&sums)[kTiles],
                       Sizes& sizes) const {
    constexpr u32 kHalves = 2 / Piece::kSubs;
    unrolled<Piece::kSubs>([&](u32 sub) LOWP_LAMBDA {
      const float* const of_rows = panel.sums<kPiece / Piece::kSubs>();
      // Each DPAS takes long to finish, so those that follow each other have different sums.
      xmx::Sums products[kTiles];
      unrolled<kHalves>([&](u32 half) LOWP_LAMBDA {
        unrolled<kTiles>([&](u32 tile) LOWP_LAMBDA {
          products[tile] = xmx::multiply_add<typename Piece::Element>(
              xmx::load_matrix<Width>(panel.words(), tile), piece.columns[sub + half],
              half == 0 ? xmx::Sums(0) : products[tile]);
        });
        panel.advance(xmx::kDepth);
      });
      unrolled<kTiles>([&](u32 tile) LOWP_LAMBDA {
        sums[tile] = lowp::fma(products[tile], piece.steps[sub], sums[tile]);
      });
      if constexpr (Piece::kHasOffsets) {
        unrolled<kTiles / 2>([&](u32 pair) LOWP_LAMBDA {
          const auto of_terms = load<16>(of_rows + 16 * pair);
          sums[2 * pair] = lowp::fma(xmx::Sums(of_terms.lo), piece.offsets[sub], sums[2 * pair]);
          sums[2 * pair + 1] =
              lowp::fma(xmx::Sums(of_terms.hi), piece.offsets[sub], sums[2 * pair + 1]);
        });
        const float square = piece.offsets[sub] * piece.offsets[sub];
        sizes.square = lowp::fmax(sizes.square, square);
        sizes.fourths = lowp::fma(square, square, sizes.fourths);
      }
    });
    sizes.reach = lowp::fmax(sizes.reach, piece.reach);
  }

  template <class Combine>
  LOWP_INLINE Own over_splits(const float* first, u32 apart, Combine combine) const {
    Own total = load<kOwn>(first + own_column_);
    unrolled<kXmxSplits - 1>([&](u32 k) LOWP_LAMBDA {
      total = combine(total, load<kOwn>(first + (k + 1) * apart + own_column_));
    });
    return total;
  }
  LOWP_INLINE Own over_splits(u32 row) const {
    return over_splits(local_.sums[0][row], kXmxRows * Width, Plus());
  }

  /// The squares of this item's results, less their squared errors divided by kMaxNmse. It is NaN
  /// if a result is not finite.
  LOWP_INLINE float margin_of(Own results, RowFacts facts) const {
    const auto larger = [](Own a, Own b) LOWP_LAMBDA {
      return generate<Own>([&](int k) LOWP_LAMBDA { return lowp::fmax(a[k], b[k]); });
    };
    const Own reaches = over_splits(local_.reaches[0], Width, larger);
    const Own squares = over_splits(local_.squares[0], Width, larger);
    const Own fourths = over_splits(local_.fourths[0], Width, Plus());
    float margin = 0;
    unrolled<kOwn>([&](u32 k) LOWP_LAMBDA {
      const float reach = reaches[k] * facts.lost;
      float noise = 2 * (reach * reach + squares[k] * facts.lost * facts.lost);
      if constexpr (Piece::kHasOffsets) {
        // The sum over all pieces of (offset * error)^2 has these two bounds, of which the second
        // is Cauchy and Schwarz's. The addend makes up for fourth powers that have underflowed.
        noise += lowp::fmin(squares[k] * facts.squares,
                            lowp::sqrt(fourths[k] + 0x1p-110F) * facts.fourths);
      }
      // This keeps a result whose square has underflowed from passing as sound. It also covers
      // weights that were flushed.
      noise += reaches[k] + squares[k] != 0 && facts.squares + facts.lost != 0 ? 0x1p-126F : 0.0F;
      const float square = results[k] * results[k];
      margin += own_column_ + k < task_.rows ? square - noise / kMaxNmse + (square - square) : 0.0F;
    });
    return margin;
  }

  /// Leaves this sub-group's sums for each row of x that has failed in local memory.
  LOWP_INLINE void multiply_plainly() const {
#pragma nounroll
    for (u32 b = 0; b < task_.x_rows; ++b) {
      if (local_.verdicts[b] == 0) {
        continue;
      }
      const u32 x_row = terms_.order.of_x(task_.first_x_row + b);
      float sum = 0;
      in_turns([&](const Source& source, u32 first) LOWP_LAMBDA {
        in_steps_of<Turn / kPiece, 1>([&](u32 j) LOWP_LAMBDA {
          const auto weights = at(source, j * kPiece).plain();
          float part = 0;
          for_each_in_piece(product_.x, x_row, first + j * kPiece, product_.weights.columns,
                            [&](u32 k, float x)
                                LOWP_LAMBDA { part = lowp::fma(weights[k], x, part); });
          sum += part;
        });
      });
      local_.sums[xmx::sub_group_id()][b][xmx::lane_id()] = sum;
    }
  }

  const Product& product_;
  Task task_;
  Terms terms_;
  Source source_;
  Local& local_;
  /// The lane's row of weights. One past the last repeats that.
  u32 row_;
  /// Where this item's results lie in the task.
  u32 own_row_;
  u32 own_column_;
};

/// `source_for(task)` gives the source of the task's matrix.
template <u32 Width, u32 Turn = kPiece, class SourceFor>
LOWP_INLINE void multiply_on_xmx(const Product& product, Terms terms, SourceFor source_for) {
  if (const Task task = product.own_task(kXmxRows / terms.count); task.rows != 0) {
    XmxProduct<Width, Turn, decltype(source_for(task))>(product, task, terms, source_for(task))
        .run();
  }
}

} // namespace lowp::linear
