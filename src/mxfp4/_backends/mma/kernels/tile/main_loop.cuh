// The main loop. Each team has a ring of kStages k-blocks in shared memory, filled by cp.async:
//
//     stage:  | the tokens' rows | the weights of warp 0 | of warp 1 | ...
#pragma once

#include "tile/k_block.cuh"

constexpr int kStages = STAGES;
constexpr int kStageBytes = TokenRows::kBytes + kTeamWarps * WeightRows::kBytes;
constexpr int kRingBytes = kStages * kStageBytes;
static_assert(kStages >= 2 && kTeams * kRingBytes <= SHARED_BYTES);

inline Shared shared_base() {
  extern __shared__ __align__(128) u8 shared_memory[];
  return shared_address(shared_memory);
}

// What a team multiplies. TokenRows says what the rows are.
struct TeamWork {
  u32 first_row, rows;
  u32 first_warp_tile;  // of this warp
  u32 first_k_block, end_k_block;
  const u32* row_of = nullptr;
};

// Takes the narrowest code that covers `tokens`. There is some for every kWidthStep fragments.
template <int kWidthStep, int kLive = kFragments>
inline void multiply_narrowest(const KBlock& k_block, u32 tokens, Sums& sums) {
  if constexpr (kLive > kWidthStep) {
    if (tokens <= (kLive - kWidthStep) * kFragmentTokens) {
      return multiply_narrowest<kWidthStep, kLive - kWidthStep>(k_block, tokens, sums);
    }
  }
  k_block.multiply_quickly<kLive>(sums);
}

// Adds the product over every kStep-th k-block to `sums`. No copy is in flight afterwards.
template <int kStep = kTeams, int kWidthStep = kFragments>
inline void multiply(Warp warp, const Operands& operands, TeamWork work, Sums& sums) {
  const Shared ring = shared_base() + warp.team() * kRingBytes;
  TokenRows tokens(operands.x, work.first_row, work.rows, work.first_k_block, work.row_of);
  WeightRows weights(operands.weights, work.first_warp_tile, work.first_k_block,
                     TokenRows::kBytes + warp.in_team() * WeightRows::kBytes);
  auto fill = [&](Shared stage, u32 k_block) {
    // The weights go first, as they have further to come.
    weights.copy<kStep>(stage, k_block, k_block < work.end_k_block);
    tokens.copy<kStep>(stage, k_block, k_block < work.end_k_block);
    commit_copies();
  };
#pragma unroll
  for (int i = 0; i < kStages - 1; ++i)
    fill(ring + i * kStageBytes, work.first_k_block + i * kStep);

  const Shared last_stage = ring + kRingBytes - kStageBytes;
  Shared stage = ring, spent = last_stage;
#pragma unroll 1
  for (u32 index = work.first_k_block; index < work.end_k_block; index += kStep) {
    await_copies<kStages - 2>();
    warp.sync_team();
    const KBlock k_block(stage, tokens, weights, index);
    fill(spent, index + (kStages - 1) * kStep);
    if (__builtin_expect(k_block.has_usual_scales(), true)) {
      multiply_narrowest<kWidthStep>(k_block, work.rows, sums);
    } else {
      k_block.multiply_any_scales(sums);
    }
    spent = stage;
    stage = stage == last_stage ? ring : stage + kStageBytes;
  }
}
