// How a fused kernel finds a norm's factors, though each split of K sees only a part of a token.
// Every CTA of the cluster gets the whole table of sums of squares, and adds them in one order:
//
//     | token 0: k-block 0, 1, ... | token 1 | ...
#pragma once

#include "activations/norm.cuh"
#include "sm90/ptx.cuh"

template <int kTokens, int kClusterCtas>
struct SharedSquares {
  static constexpr int kTableBytes = kTokens * kNumKBlocks * sizeof(float);
  static constexpr int kBytes = kNormalizes ? kBarrierBytes + kTableBytes : 0;

  Shared barrier;  // the table follows it

  // One thread calls this, before the cluster's barrier.
  void init_barrier() const { ::init_barrier(barrier, 1); }

  // And this after the CTA's own, since racecheck orders the two by nothing else.
  void expect_table() const { arrive_expecting(barrier, kTableBytes); }

  // kLanes neighbouring lanes hold one token's k-block, and the whole warp must call.
  template <int kLanes>
  void share(u32 token, u32 k_block, float squares, bool exists) const {
    static_assert(kLanes >= kClusterCtas);
    squares = sum_across_lanes<kLanes>(squares);
    const u32 rank = lane_index() % kLanes;
    if (!exists || rank >= kClusterCtas) return;
    if (kClusterCtas > 1) {
      send_to_cta(rank, entry(token, k_block), squares, barrier);
    } else {
      shared_at<float>(entry(token, k_block)) = squares;
    }
  }

  // The whole CTA must call.
  void await_all() const {
    if (kClusterCtas > 1) {
      await_phase(barrier, 0);
    } else {
      __syncthreads();
    }
  }

  // kLanes lanes that lie kStride apart ask for one token, and the whole warp must call.
  template <int kLanes, int kStride = 1>
  float factor(u32 token) const {
    float squares = 0;
#pragma unroll
    for (u32 first = 0; first < kNumKBlocks; first += kLanes) {
      const u32 k_block = first + lane_index() / kStride % kLanes;
      if (k_block < kNumKBlocks) squares += shared_at<float>(entry(token, k_block));
    }
    return norm_factor(sum_across_lanes<kLanes, kStride>(squares));
  }

  // Multiplies a lane's sums by their tokens' factors. The whole CTA must call.
  template <int kFragments>
  void apply(float4 (&sums)[kFragments]) const {
    await_all();
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const u32 token = i * kFragmentTokens + 2 * index_in_quad();
      const float even = factor<8, 4>(token % kTokens);
      const float odd = kTokens > 1 ? factor<8, 4>((token + 1) % kTokens) : even;
      scale_tokens(sums[i], {even, odd});
    }
  }

 private:
  Shared entry(u32 token, u32 k_block) const {
    return barrier + kBarrierBytes + (token * kNumKBlocks + k_block) * sizeof(float);
  }
};
