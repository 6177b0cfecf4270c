// The split-K reduction of one output tile across a cluster, through distributed shared memory.
// Each CTA owns a run of consecutive accumulator fragments, and the other CTAs send their partial
// sums for those to its receive buffer:
//
//     | from the next CTA: fragment 0 of warp tile 0, 1, ... | fragment 1 | ...
//     | from the CTA after that: ...
#pragma once

#include "mma.cuh"

template <int kFragments, int kCtaWarpTiles, int kClusterCtas>
struct Exchange {
  static constexpr int kRunFragments = ceil_div(kFragments, kClusterCtas);
  static constexpr int kRowBytes = kCtaWarpTiles * kFragmentBytes;
  static constexpr int kReceiveBufferBytes = (kClusterCtas - 1) * kRunFragments * kRowBytes;
  static_assert((kClusterCtas - 1) * kRunFragments < kFragments, "every CTA owns a fragment");

  Shared receive_buffer, barrier;
  u32 rank;

  static u32 owner(u32 fragment) { return fragment / kRunFragments; }

  // One thread calls this.
  void init_barrier() const {
    const u32 own_fragments = min(kRunFragments, kFragments - rank * kRunFragments);
    ::init_barrier(barrier, 1);
    fence_barrier_init();
    arrive_expecting(barrier, (kClusterCtas - 1) * own_fragments * kRowBytes);
  }

  // Adds the other CTAs' partial sums to the fragments that this CTA owns. Every thread of the
  // cluster that has not exited must call, once it has done with the memory that the receive buffer
  // reuses.
  void reduce(u32 warp_tile_in_cta, float4 (&sums)[kFragments]) const {
    const Shared first =
        receive_buffer + warp_tile_in_cta * kFragmentBytes + lane_index() * sizeof(float4);
    auto place = [&](u32 sender, int fragment) {
      return first + (sender * kRunFragments + fragment % kRunFragments) * kRowBytes;
    };
    cluster_arrive();
    cluster_wait();
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const u32 sender = (rank + kClusterCtas - 1 - owner(fragment)) % kClusterCtas;
      if (owner(fragment) != rank) {
        send_to_cta(owner(fragment), place(sender, fragment), sums[fragment], barrier);
      }
    }
    await_phase(barrier, 0);
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      if (owner(fragment) != rank) continue;
      add_to(sums[fragment],
             sum_fragments<kClusterCtas - 1>(place(0, fragment), kRunFragments * kRowBytes));
    }
  }
};
