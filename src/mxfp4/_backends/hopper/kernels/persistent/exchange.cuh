// The split-K reduction of one output tile across a cluster, through distributed shared memory.
// Each CTA owns a run of consecutive accumulator fragments, and every CTA sends its partial sums
// for those to the owner's receive buffer:
//
//     | from CTA 0: the run's fragment 0 of warp tile 0, 1, ... | fragment 1 | ...
//     | from CTA 1: ...
#pragma once

#include "ptx/mma.cuh"
#include "sm90/ptx.cuh"

template <int kFragments, int kCtaWarpTiles>
struct Exchange {
  static constexpr int kMostCtas = 4;
  static constexpr int kRowBytes = kCtaWarpTiles * kFragmentBytes;
  static constexpr int kReceiveBufferBytes = (kFragments + kMostCtas - 1) * kRowBytes;
  static_assert(kFragments >= kMostCtas, "every CTA owns a fragment");

  struct Run {
    u32 first, size;

    explicit Run(u32 owner = rank_in_cluster())
        : first(per_cluster_cta(kFragments * owner)),
          size(per_cluster_cta(kFragments * (owner + 1)) - first) {}
  };

  Shared receive_buffer, barrier;

  // One thread calls this.
  void init_barrier() const {
    ::init_barrier(barrier, 1);
    fence_barrier_init();
    arrive_expecting(barrier, (cluster_ctas() - 1) * Run().size * kRowBytes);
  }

  // Leaves the total of this CTA's run in the first of the fragments. Every thread of the cluster
  // that has not exited must call, once it has done with the memory that the receive buffer reuses.
  void reduce(u32 warp_tile_in_cta, float4 (&sums)[kFragments]) const {
    const u32 ctas = cluster_ctas(), rank = rank_in_cluster();
    const Shared first =
        receive_buffer + warp_tile_in_cta * kFragmentBytes + lane_index() * sizeof(float4);
    auto for_run = [&](Run run, auto action) {
      const Shared rows = first + (rank * run.size - run.first) * kRowBytes;
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        if (i - run.first < run.size) action(rows + i * kRowBytes, sums[i]);
      }
    };
    cluster_arrive();
    cluster_wait();
#pragma unroll 1
    for (u32 step = 1; step < ctas; ++step) {
      const u32 owner = rank + step - (rank + step < ctas ? 0 : ctas);
      for_run(Run(owner), [&](Shared to, float4 sum) { send_to_cta(owner, to, sum, barrier); });
    }
    const Run own;
    for_run(own, [](Shared to, float4 sum) { shared_at<float4>(to) = sum; });
#pragma unroll
    for (float4& sum : sums) sum = {};
    await_phase(barrier, 0);
#pragma unroll 1
    for (u32 sender = 0; sender < ctas; ++sender) {
#pragma unroll
      for (int i = 0; i < ceil_div(kFragments, 2); ++i) {
        if (i < own.size)
          add_to(sums[i], shared_at<float4>(first + (sender * own.size + i) * kRowBytes));
      }
    }
  }
};
