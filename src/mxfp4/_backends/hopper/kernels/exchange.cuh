// How the blocks of a cluster add up a tile whose K they have split. Each owns a run of the tile's
// patches, and gets the others' sums for those in its inbox:
//
//     | from the next block: patch 0 of strip 0, 1, ... | patch 1 | ... | from the one after | ...
#pragma once

#include "mma.cuh"

template <int kPatches, int kTileStrips, int kClusterBlocks>
struct Exchange {
  static constexpr int kRunPatches = ceil_div(kPatches, kClusterBlocks);
  static constexpr int kRowBytes = kTileStrips * kPatchBytes;
  static constexpr int kInboxBytes = (kClusterBlocks - 1) * kRunPatches * kRowBytes;
  static_assert((kClusterBlocks - 1) * kRunPatches < kPatches, "every block owns a patch");

  Shared inbox, barrier;
  u32 rank;

  static u32 owner(u32 patch) { return patch / kRunPatches; }

  // One thread calls this.
  void init_barrier() const {
    const u32 own_patches = min(kRunPatches, kPatches - rank * kRunPatches);
    ::init_barrier(barrier, 1);
    fence_barrier_init();
    arrive_expecting(barrier, (kClusterBlocks - 1) * own_patches * kRowBytes);
  }

  // Completes this block's own patches. Every thread that is left in the cluster must call, once it
  // has done with the memory that the inbox takes over.
  void add_up(u32 strip_in_tile, float4 (&sums)[kPatches]) const {
    const Shared first = inbox + strip_in_tile * kPatchBytes + lane_index() * sizeof(float4);
    auto place = [&](u32 sender, int patch) {
      return first + (sender * kRunPatches + patch % kRunPatches) * kRowBytes;
    };
    cluster_arrive();
    cluster_wait();
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      const u32 sender = (rank + kClusterBlocks - 1 - owner(patch)) % kClusterBlocks;
      if (owner(patch) != rank)
        send_to_block(owner(patch), place(sender, patch), sums[patch], barrier);
    }
    await_phase(barrier, 0);
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      if (owner(patch) != rank) continue;
      add_to(sums[patch],
             sum_patches<kClusterBlocks - 1>(place(0, patch), kRunPatches * kRowBytes));
    }
  }
};
