// A persistent kernel's sums, set aside in scratch memory while some of them are recomputed. That
// frees the consumers' registers, and lets their warps share the work.
#pragma once

#include "exact/fallback.cuh"
#include "persistent/scheduler.cuh"

// Each of the kWarps consumer warps has one warp tile, and all of them must call each method.
template <int kTokens, int kWarps>
class ParkedSums {
  static constexpr int kFragments = kTokens / kFragmentTokens;

 public:
  // `space` has room for a tile of every CTA.
  ParkedSums(u8* space, u32 warp_tile_in_cta, u32 barrier)
      : space_(space), warp_(warp_tile_in_cta), barrier_(barrier) {}

  static bool any(u32 barrier, bool flag) {
    return uniform(sync_threads_or(barrier, kWarps * kWarpSize, flag));
  }

  float4& own(u32 fragment) const { return of(warp_)[fragment * kWarpSize]; }

  void park(const float4 (&sums)[kFragments]) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) own(i) = sums[i];
  }

  void sync() const { sync_threads(barrier_, kWarps * kWarpSize); }

  void restore(float4 (&sums)[kFragments]) const {
    sync();
#pragma unroll
    for (int i = 0; i < kFragments; ++i) sums[i] = own(i);
  }

  // Sends every fragment through the fallback for which `is_settled(fragment, sums)` fails in some
  // lane. The warps must have synchronised since they parked.
  //
  // A weight row that is too wide affects every fragment of one warp tile, so each warp takes a run
  // of consecutive fragments from every warp tile.
  template <typename SomeOperands, typename IsSettled>
  void recompute(const SomeOperands& operands, const Tile& tile, IsSettled is_settled) const {
    constexpr int kRun = ceil_div(kFragments, kWarps);
    const u32 first_fragment = warp_ * kRun;
    const u32 first_token = tile.token_tile * kTokens + first_fragment * kFragmentTokens;
    const u32 first_k_block = tile.first_k_block, end_k_block = first_k_block + tile.k_blocks;
#pragma unroll 1
    for (u32 owner = 0; owner < kWarps; ++owner) {
      const u32 warp_tile = tile.first_warp_tile + owner;
      float4* run = of(owner) + first_fragment * kWarpSize;
      u32 pending = 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (first_fragment + i >= kFragments) break;
        pending |= !is_settled(first_fragment + i, run[i * kWarpSize]) << i;
      }
      pending = __reduce_or_sync(kAllLanes, pending);
      if (kRun > 1 && pending == (1 << kRun) - 1) {
        // One call for the whole run loads and dequantises the weights only once.
        recompute_sums<kRun>(operands, warp_tile, first_token, first_k_block, end_k_block, run);
        continue;
      }
#pragma unroll 1
      for (int i = 0; i < kRun; ++i) {
        if (pending >> i & 1) {
          recompute_sums(operands, warp_tile, first_token + i * kFragmentTokens, first_k_block,
                         end_k_block, run + i * kWarpSize);
        }
      }
    }
  }

 private:
  // This lane's part of a warp's first fragment.
  float4* of(u32 warp) const {
    return reinterpret_cast<float4*>(space_) +
           (blockIdx.x * kWarps + warp) * kFragments * kWarpSize + lane_index();
  }

  u8* space_;
  u32 warp_, barrier_;
};
