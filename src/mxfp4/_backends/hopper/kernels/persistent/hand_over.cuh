// Stream-K's reduction (see scheduler.cuh). The CTA that has the end of a tile's K adds the other
// CTAs' sums to its own, in a fixed order. They pass through scratch memory, after scratch.cuh's:
//
//     | parked sums of CTA 0, 1, ... | handed sums of CTA 0, 1, ... | count of CTA 0, 1, ...
//
// A count says how many of the CTA's warps have stored theirs, and clear_counts zeroes it. A CTA
// waits only for earlier ones, so it never holds an SM that the awaited one needs.
#pragma once

#include "activations/scratch.cuh"

class HandOver {
 public:
  HandOver(const Operands& operands, u32 tile_tokens, u32 ctas)
      : tile_vectors_(tile_tokens * FEATURES * sizeof(float) / sizeof(float4)),
        ctas_(ctas),
        sums_(reinterpret_cast<float4*>(parking_space(operands, tile_tokens)) +
              kRescalesWeights * ctas * tile_vectors_) {}

  u32* count(u32 cta) const { return reinterpret_cast<u32*>(sums_ + ctas_ * tile_vectors_) + cta; }

  template <int kFragments>
  void give(u32 warp_tile_in_cta, const float4 (&sums)[kFragments]) const {
    float4* to = of<kFragments>(blockIdx.x, warp_tile_in_cta);
#pragma unroll
    for (int i = 0; i < kFragments; ++i) __stcg(to + i * kWarpSize, sums[i]);
    __syncwarp();
    if (lane_index() == 0) increment_release(count(blockIdx.x));
  }

  template <int kFragments>
  void take(u32 cta, u32 warp_tile_in_cta, float4 (&sums)[kFragments]) const {
    while (__any_sync(kAllLanes, load_acquire(count(cta)) != FEATURES / kWarpTileFeatures)) {
    }
    const float4* from = of<kFragments>(cta, warp_tile_in_cta);
#pragma unroll
    for (int i = 0; i < kFragments; ++i) add_to(sums[i], __ldcg(from + i * kWarpSize));
  }

 private:
  // This lane's part of a warp's first fragment.
  template <int kFragments>
  float4* of(u32 cta, u32 warp_tile_in_cta) const {
    return sums_ + cta * tile_vectors_ + warp_tile_in_cta * kFragments * kWarpSize + lane_index();
  }

  u32 tile_vectors_, ctas_;
  float4* sums_;
};
