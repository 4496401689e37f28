// What a search is given besides its values, and the weights that it makes of an importance matrix.
#pragma once

#include <lowp/ggml/search.hpp>

namespace lowp::ggml {

/// The arguments of a search kernel. A launch may start anywhere in a row, and cover several
/// experts.
struct SearchArguments {
  const u32* neighbours;   ///< the table of neighbours.hpp, for a format with a grid
  const float* importance; ///< a row for each expert, from the launch's first on
  const float* squares;    ///< the sum of x^2 over each row, from the launch's first on
  u32 row_blocks;          ///< the blocks in a row
  u32 blocks_before;       ///< the blocks of the first row that precede the launch
  u32 expert_rows;         ///< the rows that share a row of importance
  u32 rows_before;         ///< the rows of the first expert that precede the launch
};

/// SearchArguments for the blocks that one team holds. Kernels with importance are modules of their
/// own, which keeps each small, and a team's barriers out of branches.
template <class Team, bool Weighted> struct Guide : SearchArguments {
  using F = typename Team::F;
  static constexpr int kSubs = Team::kSubs;
  static constexpr bool kWeighted = Weighted;
  u32 first_block; ///< the team's, within the launch
  u32 last_block;  ///< of the launch; a team's lanes past it read what that block reads

  /// The block of a lane, counted from the start of the launch's first row.
  LOWP_INLINE u32 block_of(int lane) const {
    return lowp::min(first_block + lane / kSubs, last_block) + blocks_before;
  }

  /// The importance of each value's column.
  template <int Size> LOWP_INLINE void read_importance(F (&weight)[Size]) const {
    read_values<Team>(reinterpret_cast<const u8*>(importance), Float32(), weight,
                      [&](int lane) LOWP_LAMBDA {
                        const u32 row = block_of(lane) / row_blocks;
                        const u32 expert = (row + rows_before) / expert_rows;
                        const u64 block = u64{expert} * row_blocks + block_of(lane) % row_blocks;
                        return (block * kSubs + Team::member(lane)) * Size;
                      });
  }

  /// ggml's usual weight: importance * sqrt(spread + x^2).
  template <int Size>
  LOWP_INLINE void weigh(const F (&x)[Size], F spread, F (&weight)[Size]) const {
    read_importance(weight);
    sweep<F, Size>([&](int i) LOWP_LAMBDA { weight[i] *= lowp::sqrt(spread + x[i] * x[i]); });
  }

  /// The mean of x^2 over the whole row of each lane, for blocks of `block_size` values.
  LOWP_INLINE F row_mean_square(int block_size) const {
    const F sums =
        generate<F>([&](int lane) LOWP_LAMBDA { return squares[block_of(lane) / row_blocks]; });
    return sums / (to<float>(row_blocks) * to<float>(block_size));
  }
};

template <class Guide>
concept HasImportance = std::remove_reference_t<Guide>::kWeighted;

/// `factor`, a power of two, times the mean of x^2 over the block.
template <class Team, class F, int Size>
LOWP_INLINE F block_spread(const Team& team, const F (&x)[Size], float factor) {
  const F sum = sum_over_block<Size>(team, [&](int i) LOWP_LAMBDA { return x[i] * x[i]; });
  return sum * (factor / (Size * Team::kSubs));
}

/// The weights of most searches: with importance, Guide::weigh under `block_spread`; else x^2.
template <class Team, class F, int Size>
LOWP_INLINE void usual_weights(const Team& team, const auto& guide, const F (&x)[Size],
                               float spread_factor, F (&weight)[Size]) {
  if constexpr (HasImportance<decltype(guide)>) {
    guide.weigh(x, block_spread(team, x, spread_factor), weight);
  } else {
    sweep<F, Size>([&](int i) LOWP_LAMBDA { weight[i] = x[i] * x[i]; });
  }
}

} // namespace lowp::ggml
