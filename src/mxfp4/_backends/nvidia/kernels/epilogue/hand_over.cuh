// Stream-K's reduction. It passes partial sums from the CTAs that start a tile to the one that ends
// it, through scratch memory. Each warp deals only with the same warp of the others.
//
// Clearing flags beforehand would take a launch. So a raised flag is a 64-bit number that depends
// on its address, and its reader lowers it again, which leaves none behind for a later call.
#pragma once

#include "ptx/mma.cuh"

struct HandOver {
  u64* flags;        // for each of the kWarps warps of each CTA that shares tiles
  float4* partials;  // kCount fragments for each of those

  template <int kWarps, int kCount>
  void give(u32 cta, u32 warp, const float4 (&sums)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) __stcg(partial<kCount>(cta * kWarps + warp, i), sums[i]);
    __syncwarp();
    u64* flag = flags + cta * kWarps + warp;
    if (lane_index() == 0) {
      asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(raised(flag)) : "memory");
    }
  }

  // Adds those of some earlier CTAs, in order. They were started first, and give before they take,
  // so the wait ends even if the grid is not all resident.
  template <int kWarps, int kCount>
  void take(u32 first_cta, u32 end_cta, u32 warp, float4 (&sums)[kCount]) const {
    // The lanes keep together, or ptxas would give up its uniform registers and spill.
#pragma unroll 1
    for (u32 cta = first_cta; cta < end_cta; cta += kWarpSize) {
      u64 *flag = flags + min(cta + lane_index(), end_cta - 1) * kWarps + warp, seen;
      do {
        asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
      } while (__any_sync(kAllLanes, seen != raised(flag)));
      __stcg(flag, u64(0));
    }
    __syncwarp();
    constexpr int kCtasInFlight = kCount <= 4 ? 3 : 1;
#pragma unroll 1
    for (u32 cta = first_cta; cta < end_cta; cta += kCtasInFlight) {
#pragma unroll
      for (int next = 0; next < kCtasInFlight; ++next) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const bool exists = next == 0 || cta + next < end_cta;
          const float4* from = partial<kCount>((cta + next) * kWarps + warp, i);
          add_to(sums[i], exists ? __ldcg(from) : float4{});
        }
      }
    }
  }

 private:
  // The constant is arbitrary, but for its top bits, which no address or count has.
  static u64 raised(const u64* flag) { return 0xFFA5C3D29E3779B9 ^ reinterpret_cast<u64>(flag); }

  template <int kCount>
  float4* partial(u32 giver, int i) const {
    return partials + u64(giver) * (kCount * kWarpSize) + lane_index() + i * kWarpSize;
  }
};
