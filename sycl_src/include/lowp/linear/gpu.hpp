// A product in the GPU shape, for weights that lie row by row.
//
// A work-group copies a window of x into local memory as float32, once for all its teams. A team
// works on kTeamRows rows of weights, so each activation that an item reads is used that often.
// Neighbouring items take neighbouring spans of a row. An item's columns and the order of all sums
// are the same whatever the window and the work-group are, so a result's bits do not depend on
// the other rows of x.
//
// A source gives the weights of a row. It has
//
//   kSpan                   the columns that an item takes at once
//   kRagged                 whether a row may end inside a span
//   on_row(row)             a copy for that row, with what is the same along it worked out
//   fetch(column, count)    the weights, as something with `[]`; those past `count` are 0
#pragma once

#include <lowp/linear/product.hpp>
#include <lowp/team.hpp>

namespace lowp::linear {

/// The source for any reader.
template <class Reader> struct ReaderSource {
  static constexpr u32 kSpan = kGpuLanes;
  static constexpr bool kRagged = true;
  Reader reader;
  u32 row = 0;

  LOWP_INLINE ReaderSource on_row(u32 other) const { return {reader, other}; }

  LOWP_INLINE auto fetch(u32 column, u32 count) const {
    const auto weights =
        reader.read(Span<kSpan, Access::checked>{row, column, static_cast<int>(count)});
    return generate<Lanes<float, kSpan>>([&](u32 k) { return k < count ? weights[k] : 0.0F; });
  }
};

LOWP_INLINE u32 byte_of(u32 word, int k) { return (word >> 8 * k) & 255U; }

/// The float32 values in local memory: 16 KiB.
inline constexpr u32 kWindowValues = 4096;
static_assert(kWindowValues >= kMaxTeamGroup * kTeamRows * kRowsOfX,
              "it holds the items' sums too");

/// Where a window has its column `c`. The items of a team read four values at a time, and these lie
/// side by side, so that no two items wait for one bank of local memory.
template <u32 SpanSize> LOWP_INLINE u32 window_place(u32 c) {
  constexpr u32 kTurn = SpanSize * kProductTeam;
  return c / kTurn * kTurn + c % SpanSize / 4 * (4 * kProductTeam) + c % kTurn / SpanSize * 4 +
         c % 4;
}

template <u32 B, class Source>
LOWP_INLINE void multiply_in_teams(const Product& product, Task task, const Source& source,
                                   float* local) {
  constexpr u32 kSpan = Source::kSpan;
  constexpr u32 kColumns = kWindowValues / B;
  const u32 k = product.weights.columns;
  const auto group_size = static_cast<u32>(this_item().get_local_range(0));
  const u32 member = local_id() % kProductTeam;
  const u32 team_row = local_id() / kProductTeam * kTeamRows;
  // A team past the last row repeats it, since it must still meet every barrier.
  const auto on_row = [&](u32 r) LOWP_LAMBDA {
    return source.on_row(task.first_row + lowp::min(team_row + r, task.rows - 1));
  };
  static_assert(kTeamRows == 2);
  const Source rows[] = {on_row(0), on_row(1)};
  float sums[kTeamRows][B] = {};

#pragma nounroll
  for (u32 start = 0; start < k; start += kColumns) {
    const u32 length = lowp::min(k - start, kColumns);
#pragma nounroll
    for (u32 b = 0; b < B; ++b) {
#pragma nounroll
      for (u32 c = 4 * local_id(); c < ceil_div(length, kSpan) * kSpan; c += 4 * group_size) {
        const int count = lowp::min(static_cast<int>(length - c), 4);
        store(local + b * kColumns + window_place<kSpan>(c),
              product.x.load(Span<4, Access::checked>{task.x_row(b), start + c, count}));
      }
    }
    barrier();
    const auto add_span = [&](u32 c, u32 count) LOWP_LAMBDA {
      using Fetched = decltype(source.fetch(0, 0));
      const Fetched weights[] = {rows[0].fetch(start + c, count), rows[1].fetch(start + c, count)};
      const float* const window = local + window_place<kSpan>(c);
      unrolled<kSpan / 4>([&](u32 quad) LOWP_LAMBDA {
        // The branch also keeps the compiler from loading all of x first, which would spill.
        if (B == 1 || c + 4 * quad < length) {
          unrolled<B>([&](u32 b) LOWP_LAMBDA {
            const auto x = load<4>(window + b * kColumns + window_place<kSpan>(4 * quad));
            unrolled<4 * kTeamRows>([&](int j) LOWP_LAMBDA {
              float& sum = sums[j / 4][b];
              sum = lowp::fma(weights[j / 4][4 * quad + j % 4], x[j % 4], sum);
            });
          });
        }
      });
    };
    u32 c = member * kSpan;
#pragma nounroll
    for (; c + kSpan <= length; c += kSpan * kProductTeam) {
      add_span(c, kSpan);
    }
    if (Source::kRagged && c < length) {
      add_span(c, length - c);
    }
    barrier();
  }

  // Each of a team's first members adds up one result from all members' sums.
  unrolled<kTeamRows * B>(
      [&](u32 j) LOWP_LAMBDA { local[j * kMaxTeamGroup + local_id()] = sums[j / B][j % B]; });
  barrier();
  const u32 row = team_row + member / B;
  if (member < kTeamRows * B && row < task.rows && member % B < task.x_rows) {
    const float* const parts = local + member * kMaxTeamGroup + (local_id() - member);
    Lanes<float, 4> total(0);
    unrolled<kProductTeam / 4>([&](int j) LOWP_LAMBDA { total += load<4>(parts + 4 * j); });
    product.finish(element(task.first_x_row + member % B, task.first_row + row),
                   (total[0] + total[1]) + (total[2] + total[3]));
  }
}

template <class Source>
LOWP_INLINE void multiply(gpu /*shape*/, const Product& product, Task task, const Source& source) {
  float* const local = *local_memory<float[kWindowValues]>();
  if (task.x_rows == 1) {
    multiply_in_teams<1>(product, task, source, local);
  } else {
    multiply_in_teams<kRowsOfX>(product, task, source, local);
  }
}

} // namespace lowp::linear
