// Kernels that place rows by an array of indices: set_rows, and the routing to experts.
#include <lowp/linear/get_rows.hpp>
#include <lowp/team.hpp>

using namespace lowp;
using namespace lowp::linear;

namespace {

/// Whether an earlier kernel has lowered one of these report words, which start as all ones.
LOWP_INLINE bool has_fault(const u32* checks, u32 count) {
  u32 all = ~0U;
#pragma nounroll
  for (u32 k = 0; k < count; ++k) {
    all &= checks[k];
  }
  return all != ~0U;
}

/// For a stack of matrices that each get `count` rows, by the same indices.
struct Destinations {
  Indices indices;
  u32 count;
  u32 limit;
  /// If there are several indices: for each row, one more than the last place that names it.
  const u32* owners;
  u32* first_bad;

  /// Calls f(matrix, row there), unless the index is out of range or comes again later.
  template <class F> LOWP_INLINE void with(u32 source_row, F f) const {
    const u32 place = source_row % count;
    const u64 index = indices[place];
    if (index >= limit) [[unlikely]] {
      atomic_lower(*first_bad, place);
    } else if (count == 1 || owners[index] == place + 1) {
      f(source_row / count, static_cast<u32>(index));
    }
  }
};

/// Sorts the pairs of a token and an expert by their expert, and cuts them into Groups. A
/// work-group takes one expert, and one more takes the pairs whose expert is out of range.
struct Routes {
  const u32* experts;
  u32 pairs;
  u32 expert_count;
  u32 group_rows;   ///< the most in a Group
  u32 pairs_in_row; ///< those that share a row of x
  Group* groups;
  /// The pair at each place of the sorted order, its row of x, and the place of each pair.
  u32* sorted_pairs;
  u32* sorted_rows;
  u32* places;

  struct Counts {
    u32 of_earlier_experts;
    u32 own;
  };

  template <class Shape> LOWP_INLINE void route() const {
    const auto expert = static_cast<u32>(this_item().get_group(0));
    const u32 size = ceil_div(pairs, group_items());
    const Share share{local_id() * size, lowp::min((local_id() + 1) * size, pairs)};
    Counts counts{0, 0};
#pragma nounroll
    for (u32 pair = share.first; pair < share.end; ++pair) {
      counts.of_earlier_experts += experts[pair] < expert ? 1 : 0;
      counts.own += lowp::min(experts[pair], expert_count) == expert ? 1 : 0;
    }
    u32 of_earlier_items = 0;
    if constexpr (!is_cpu<Shape>) {
      Counts* const all = *local_memory<Counts[kMaxTeamGroup]>();
      all[local_id()] = std::exchange(counts, {0, 0});
      barrier();
#pragma nounroll
      for (u32 item = 0; item < group_items(); ++item) {
        of_earlier_items += item < local_id() ? all[item].own : 0;
        counts = {counts.of_earlier_experts + all[item].of_earlier_experts,
                  counts.own + all[item].own};
      }
    }
    make_groups(expert, counts.of_earlier_experts, counts.own);
    u32 place = counts.of_earlier_experts + of_earlier_items;
#pragma nounroll
    for (u32 pair = share.first; pair < share.end; ++pair) {
      if (lowp::min(experts[pair], expert_count) == expert) {
        sorted_pairs[place] = pair;
        sorted_rows[place] = pair / pairs_in_row;
        places[pair] = place++;
      }
    }
  }

  /// Each expert has a spare Group, which makes room for its last, short one.
  LOWP_INLINE void make_groups(u32 expert, u32 first_row, u32 rows) const {
    Group* const own = groups + first_row / group_rows + expert;
    const u32 count = (first_row + rows) / group_rows - first_row / group_rows + 1;
#pragma nounroll
    for (u32 k = local_id(); k < count; k += group_items()) {
      const u32 before = k * group_rows;
      own[k] = {before < rows ? expert : expert_count, first_row + before,
                lowp::min(rows - before, group_rows)};
    }
  }
};

} // namespace

#define INDICES                                                                                    \
  LOWP_IN(indices), u32 index_bytes, u32 count, u32 limit, LOWP_OUT(owners), LOWP_OUT(report)
#define CHECKS LOWP_IN(checks), u32 check_count
#define HAS_FAULT has_fault(LOWP_AT(u32, checks), check_count)
#define ARGUMENTS u64 extent, LOWP_ROWS_OUT(w), i64 matrix_step, LOWP_ROWS_IN(x), INDICES, CHECKS
#define DESTINATIONS                                                                               \
  Destinations {                                                                                   \
    {LOWP_AT(char, indices), index_bytes}, count, limit, LOWP_AT(u32, owners),                     \
        LOWP_AT(u32, report)                                                                       \
  }

#define KERNELS(unused, shape)                                                                     \
  LOWP_KERNEL_##shape(set_rows_values)(ARGUMENTS, u32 w_type, u32 x_type) {                        \
    if (HAS_FAULT) {                                                                               \
      return;                                                                                      \
    }                                                                                              \
    for_each_row_span<shape>(Extent(extent), [&]<class S>(S span) LOWP_LAMBDA {                    \
      DESTINATIONS.with(span.row, [&](u32 matrix, u32 row) LOWP_LAMBDA {                           \
        Values<char> to = LOWP_VALUES(w);                                                          \
        to.rows.data += matrix * matrix_step * element_bytes(to.type);                             \
        to.store(S{row, span.column, span.count}, Values<const char> LOWP_VALUES(x).load(span));   \
      });                                                                                          \
    });                                                                                            \
  }                                                                                                \
  LOWP_KERNEL_##shape(set_rows_bytes)(ARGUMENTS) {                                                 \
    if (HAS_FAULT) {                                                                               \
      return;                                                                                      \
    }                                                                                              \
    for_each_row_span<shape>(Extent(extent), [&]<class S>(S span) LOWP_LAMBDA {                    \
      DESTINATIONS.with(span.row, [&](u32 matrix, u32 row) LOWP_LAMBDA {                           \
        rows_of(LOWP_AT(u8, w) + matrix * matrix_step, w_stride)                                   \
            .store(S{row, span.column, span.count}, LOWP_ROWS(u8, x).load(span));                  \
      });                                                                                          \
    });                                                                                            \
  }                                                                                                \
  LOWP_KERNEL_##shape(set_rows_owners)(INDICES) {                                                  \
    const Share share = item_share(count, 1);                                                      \
    for (u32 place = share.first; place < share.end; ++place) {                                    \
      if (const u64 index = Indices{LOWP_AT(char, indices), index_bytes}[place]; index < limit) {  \
        atomic_raise(LOWP_AT(u32, owners)[index], place + 1);                                      \
      } else {                                                                                     \
        atomic_lower(*LOWP_AT(u32, report), place);                                                \
      }                                                                                            \
    }                                                                                              \
  }                                                                                                \
  LOWP_KERNEL_##shape(set_rows_range)(LOWP_IN(peaks), u32 count, LOWP_IN(scale), float least,      \
                                      float most, LOWP_OUT(report)) {                              \
    for_each_own<shape>(count, [&](u32 row) LOWP_LAMBDA {                                          \
      const float peak = LOWP_AT(float, peaks)[row];                                               \
      const float unit = lowp::abs(*LOWP_AT(float, scale));                                        \
      if (peak != 0.0F && !(peak >= least * unit && peak <= most * unit && peak < kInfinity)) {    \
        atomic_lower(*LOWP_AT(u32, report), row);                                                  \
      }                                                                                            \
    });                                                                                            \
  }                                                                                                \
  LOWP_KERNEL_##shape(route_experts)(                                                              \
      LOWP_IN(experts), u32 pairs, u32 expert_count, u32 group_rows, u32 pairs_in_row,             \
      LOWP_OUT(groups), LOWP_OUT(sorted_pairs), LOWP_OUT(sorted_rows), LOWP_OUT(places)) {         \
    Routes{LOWP_AT(u32, experts),                                                                  \
           pairs,                                                                                  \
           expert_count,                                                                           \
           group_rows,                                                                             \
           pairs_in_row,                                                                           \
           LOWP_AT(Group, groups),                                                                 \
           LOWP_AT(u32, sorted_pairs),                                                             \
           LOWP_AT(u32, sorted_rows),                                                              \
           LOWP_AT(u32, places)}                                                                   \
        .route<shape>();                                                                           \
  }

LOWP_FOR_SHAPES(KERNELS, )
