// The fallback for operands whose scales spread too widely for the FP8 rescale (see rescale.cuh).
// They show up as non-finite sums, which are recomputed on the bf16 tensor cores.
#pragma once

#include "dequantize.cuh"
#include "exact.cuh"

// Large finite sums may fail this too, which costs only time.
inline bool all_finite(float4 sums) { return isfinite(sums.x + sums.y + (sums.z + sums.w)); }

// Applies the weights' dequant scales to a warp's sums, and says whether any needs the fallback.
template <int kFragments>
inline bool undo_rescale(float4 (&sums)[kFragments], const Dequantizer& dequantizer) {
  float4 total = {};
#pragma unroll
  for (float4& fragment : sums) add_to(total, fragment = dequantizer.undo_rescale(fragment));
  return kRescalesWeights && __any_sync(kAllLanes, !all_finite(total));
}

inline bool needs_fallback(float4 fragment) { return __any_sync(kAllLanes, !all_finite(fragment)); }

// Recomputing covers operands too wide for the rescale, sums that overflow only while rescaled, and
// true NaNs, which stay. Finite sums are kept, so that no token's result depends on its neighbours.
inline float4 finite_or(float4 fast, float4 exact) {
  return {isfinite(fast.x) ? fast.x : exact.x, isfinite(fast.y) ? fast.y : exact.y,
          isfinite(fast.z) ? fast.z : exact.z, isfinite(fast.w) ? fast.w : exact.w};
}

// A warp in the fallback often runs alone, so to hide latency it overlaps two k-blocks where
// registers allow.
constexpr int kFallbackUnroll = kFp8Cores ? 2 : 1;

// Recomputes the non-finite values in a fragment of partial sums.
inline void recompute_sums(const Operands& operands, u32 warp_tile, u32 first_token,
                           u32 first_k_block, u32 end_k_block, float4& stored) {
  float4 exact[1][1] = {};
  add_exact_product<kFallbackUnroll>(operands, warp_tile, first_token, first_k_block, end_k_block,
                                     exact);
  __syncwarp();  // also has the compiler read `stored` again, and not keep it in registers
  stored = finite_or(stored, exact[0][0]);
}

// Recomputes the non-finite values of consecutive fragments that are already in the output.
template <int kFragments, typename EpilogueType>
inline void recompute_output(const Operands& operands, u32 warp_tile, u32 first_token) {
  float4 exact[1][kFragments] = {};
  add_exact_product<kFallbackUnroll>(operands, warp_tile, first_token, 0, kNumKBlocks, exact);
  EpilogueType epilogue(operands, warp_tile, first_token);
  epilogue.load_bias();
#pragma unroll
  for (int fragment = 0; fragment < kFragments; ++fragment) {
    epilogue.store_as_is(
        fragment, finite_or(epilogue.stored(fragment), epilogue.with_bias(exact[0][fragment])));
  }
}

// Recomputes the non-finite fragments of a stored tile, among those that `owns` accepts. There are
// as many warps as warp tiles. A token that is too wide affects one fragment of every warp tile,
// and a weight row that is too wide every fragment of one. Assigning runs of consecutive fragments
// along the diagonals shares either case among all the warps:
//
//                  | run 0  | run 1  | run 2  |
//     warp tile 0  | warp 0 | warp 2 | warp 1 |
//     warp tile 1  | warp 1 | warp 0 | warp 2 |
//     warp tile 2  | warp 2 | warp 1 | warp 0 |
template <int kFragments, int kWarps, typename EpilogueType, typename Owns>
inline void recompute_tile(const Operands& operands, u32 cta_warp_tile, u32 tile_token, u32 warp,
                           Owns owns) {
  constexpr int kRun = ceil_div(kFragments, kWarps);
#pragma unroll 1
  for (u32 run = 0; run < kWarps; ++run) {
    const u32 warp_tile = cta_warp_tile + (warp + run) % kWarps, first_fragment = run * kRun;
    const u32 first_token = tile_token + first_fragment * kFragmentTokens;
    const EpilogueType epilogue(operands, warp_tile, first_token);
    u32 non_finite = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const bool own = first_fragment + i < kFragments && owns(first_fragment + i);
      non_finite |= u32(own && needs_fallback(epilogue.stored(i))) << i;
    }
    if (kRun > 1 && non_finite == (1 << kRun) - 1) {
      // One call for the whole run loads and dequantises the weights only once.
      recompute_output<kRun, EpilogueType>(operands, warp_tile, first_token);
      continue;
    }
#pragma unroll 1
    for (int i = 0; i < kRun; ++i) {
      if (non_finite >> i & 1) {
        recompute_output<1, EpilogueType>(operands, warp_tile, first_token + i * kFragmentTokens);
      }
    }
  }
}
