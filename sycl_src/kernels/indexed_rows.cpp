// Kernels that place rows by an array of indices: set_rows, and the routing to experts.
#include <lowp/linear/get_rows.hpp>

using namespace lowp;
using namespace lowp::linear;

namespace {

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

/// Sorts pairs of a token and an expert into batches of kRowsOfX slots, each with one expert.
/// An item takes one expert, and one more item takes the pairs whose expert is out of range.
struct Routes {
  const u32* experts;
  u32 pairs;
  u32 expert_count;
  u32 pairs_in_row; ///< those that share a row of x
  u32* batch_experts;
  u32* slot_rows;
  u32* pair_slots;

  LOWP_INLINE void route(u32 expert) const {
    u32 before = 0;
    u32 own = 0;
#pragma nounroll
    for (u32 pair = 0; pair < pairs; ++pair) {
      before += experts[pair] < expert ? 1 : 0;
      own += lowp::min(experts[pair], expert_count) == expert ? 1 : 0;
    }
    // A spare batch for each expert makes room for its last, short one.
    const u32 first = before / kRowsOfX + expert;
    const u32 end = (before + own) / kRowsOfX + expert + 1;
#pragma nounroll
    for (u32 batch = first; batch < end; ++batch) {
      batch_experts[batch] = (batch - first) * kRowsOfX < own ? expert : expert_count;
      store(slot_rows + batch * kRowsOfX, Lanes<u32, kRowsOfX>(0));
    }
    u32 slot = first * kRowsOfX;
#pragma nounroll
    for (u32 pair = 0; pair < pairs; ++pair) {
      if (lowp::min(experts[pair], expert_count) == expert) {
        slot_rows[slot] = pair / pairs_in_row;
        pair_slots[pair] = slot++;
      }
    }
  }
};

} // namespace

#define INDICES LOWP_IN(indices), u32 index_bytes, u32 count, u32 limit, LOWP_OUT(owners)
#define ARGUMENTS                                                                                  \
  u64 extent, LOWP_ROWS_OUT(w), i64 matrix_step, LOWP_ROWS_IN(x), INDICES, LOWP_OUT(report)
#define DESTINATIONS                                                                               \
  Destinations {                                                                                   \
    {LOWP_AT(char, indices), index_bytes}, count, limit, LOWP_AT(u32, owners),                     \
        LOWP_AT(u32, report)                                                                       \
  }

#define KERNELS(unused, shape)                                                                     \
  LOWP_KERNEL_##shape(set_rows_values)(ARGUMENTS, u32 w_type, u32 x_type) {                        \
    for_each_row_span<shape>(Extent(extent), [&]<class S>(S span) LOWP_LAMBDA {                    \
      DESTINATIONS.with(span.row, [&](u32 matrix, u32 row) LOWP_LAMBDA {                           \
        Values<char> to = LOWP_VALUES(w);                                                          \
        to.rows.data += matrix * matrix_step * element_bytes(to.type);                             \
        to.store(S{row, span.column, span.count}, Values<const char> LOWP_VALUES(x).load(span));   \
      });                                                                                          \
    });                                                                                            \
  }                                                                                                \
  LOWP_KERNEL_##shape(set_rows_bytes)(ARGUMENTS) {                                                 \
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
      }                                                                                            \
    }                                                                                              \
  }                                                                                                \
  LOWP_KERNEL_##shape(route_experts)(LOWP_IN(experts), u32 pairs, u32 expert_count,                \
                                     u32 pairs_in_row, LOWP_OUT(batches), LOWP_OUT(rows),          \
                                     LOWP_OUT(slots)) {                                            \
    if (item_id() <= expert_count) {                                                               \
      Routes{LOWP_AT(u32, experts), pairs,                                                         \
             expert_count,          pairs_in_row,                                                  \
             LOWP_AT(u32, batches), LOWP_AT(u32, rows),                                            \
             LOWP_AT(u32, slots)}                                                                  \
          .route(item_id());                                                                       \
    }                                                                                              \
  }

LOWP_FOR_SHAPES(KERNELS, )
