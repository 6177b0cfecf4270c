// The main loop, which is the same for every kind of tensor core. stage.cuh draws its pipeline.
#pragma once

#include "tile/late_rows.cuh"
#if IS_BLOCK_SCALED
#include "tile/k_block_scaled.cuh"
#elif BITS == 8
#include "tile/k_block_fp8.cuh"
#else
#include "tile/k_block_16_bit.cuh"
#endif

// What a team multiplies. TokenRows says what the rows are.
struct TeamWork {
  u32 first_row, rows;
  u32 first_warp_tile;  // of this warp
  u32 first_k_block, end_k_block;
  const u32* row_of = nullptr;
};

// Adds the product over every kStep-th k-block to `sums`. No copy is in flight afterwards. With
// kRescales or a norm of its own, the whole CTA must call, and `sums` must start at zero.
template <int kStep = kTeams, int kWidthStep = kFragments>
inline void multiply(Warp warp, const Operands& operands, TeamWork work, Sums& sums) {
  const Ring<kStages, TokenRows::kBytes> token_ring{shared_base() + warp.team() * kTeamBytes};
  const Ring<kStages - 1, kTeamWeightsBytes> weight_ring{token_ring[kStages]};
  TokenRows tokens(operands.x, work.first_row, work.rows, work.first_k_block, work.row_of);
  WeightRows weights(operands.weights, work.first_warp_tile, work.first_k_block,
                     warp.in_team() * WeightRows::kBytes);
  auto fill = [&](Stage stage, u32 k_block) {
    // The weights go first, as they have further to come.
    weights.copy<kStep>(stage.weights, k_block, k_block < work.end_k_block);
    tokens.copy<kStep>(stage.tokens, k_block, k_block < work.end_k_block);
    commit_copies();
  };
#pragma unroll
  for (int i = 0; i < kStages - 1; ++i) {
    fill({token_ring[i], weight_ring[i]}, work.first_k_block + i * kStep);
  }
  if constexpr (kRescales) {
    fill_tables<kThreads>(shared_tables(), warp.index);
    __syncthreads();
  }
  LateRows late;
  if constexpr (kHasLateRows) late.start(operands.x, work.first_row, work.first_k_block);

  Stage stage = {token_ring[0], weight_ring[0]};
  Shared spent_tokens = token_ring[kStages - 1];
  u32 index = work.first_k_block;
#pragma unroll 1
  for (; index < work.end_k_block; index += kStep) {
    await_copies<kStages - 2>();
    if constexpr (kHasLateRows) late.prepare(tokens, stage.tokens, index + kStep);
    warp.sync_team();
    const KBlock k_block(stage, tokens, weights, index);
    __syncwarp();
    fill({spent_tokens, stage.weights}, index + (kStages - 1) * kStep);
    k_block.multiply<kWidthStep>(work.rows, sums);
    spent_tokens = stage.tokens;
    stage = {token_ring.after(stage.tokens), weight_ring.after(stage.weights)};
  }
  // Every team passes as many barriers as the first. `racecheck` has overlooked later barriers of
  // the whole CTA where they did not.
  if (kTeams > 1 && kTeamWarps > 1 && index - warp.team() < work.end_k_block) warp.sync_team();
  if constexpr (kHasLateRows) LateRows::finish(sums);
  if (kRescales && work.first_k_block < work.end_k_block) {
    TokenRows::apply_scales(spent_tokens, work.rows, sums);
  }
}
