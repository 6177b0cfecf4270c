// The way out for operands that a rebase cannot hold.
#pragma once

#include "exact.cuh"
#include "widen.cuh"

// Large finite sums may fail this too, which costs only time.
inline bool all_finite(float4 sums) { return isfinite(sums.x + sums.y + (sums.z + sums.w)); }

// Brings a warp's sums to true units, and says whether they need repair.
template <int kPatches>
inline bool restore(float4 (&sums)[kPatches], const Widening& widening) {
  float4 total = {};
#pragma unroll
  for (float4& patch : sums) add_to(total, patch = widening.restore(patch));
  return kRebasesWeights && __any_sync(kAllLanes, !all_finite(total));
}

inline bool needs_repair(float4 patch) { return __any_sync(kAllLanes, !all_finite(patch)); }

// The exact path covers operands too wide for a rebase, overflow in rebased units, and true NaNs,
// which stay. Finite sums are kept, so that no token's result depends on its neighbours.
inline float4 finite_or(float4 fast, float4 exact) {
  return {isfinite(fast.x) ? fast.x : exact.x, isfinite(fast.y) ? fast.y : exact.y,
          isfinite(fast.z) ? fast.z : exact.z, isfinite(fast.w) ? fast.w : exact.w};
}

// A repairing warp is often alone, so it overlaps two chunks where registers allow.
constexpr int kRepairUnroll = kQuantizes ? 2 : 1;

// Repairs a patch of partial sums.
template <Type kInput>
inline void repair_sums(const Operands& operands, u32 strip, u32 first_token, u32 first_chunk,
                        u32 end_chunk, float4& stored) {
  float4 exact[1][1] = {};
  add_exact_product<kInput, kQuantizes, kRepairUnroll>(operands, strip, first_token, first_chunk,
                                                       end_chunk, exact);
  __syncwarp();  // also has the compiler read `stored` again, and not keep it in registers
  stored = finite_or(stored, exact[0][0]);
}

// Repairs a run of patches where they were stored.
template <Type kInput, int kPatches, typename Writer>
inline void repair_output(const Operands& operands, u32 strip, u32 first_token) {
  float4 exact[1][kPatches] = {};
  add_exact_product<kInput, kQuantizes, kRepairUnroll>(operands, strip, first_token, 0, kChunks,
                                                       exact);
  Writer writer(operands, strip, first_token);
  writer.load_bias();
#pragma unroll
  for (int patch = 0; patch < kPatches; ++patch) {
    writer.store_as_is(patch, finite_or(writer.stored(patch), writer.with_bias(exact[0][patch])));
  }
}

// Repairs those patches of a stored tile that `owns` accepts, with a warp for each strip. A wide
// token spoils a patch of every strip, and a wide feature every patch of one. Dealing runs of
// patches along the diagonals shares either among all the warps:
//
//                 | run 0  | run 1  | run 2  |
//     strip 0     | warp 0 | warp 2 | warp 1 |
//     strip 1     | warp 1 | warp 0 | warp 2 |
//     strip 2     | warp 2 | warp 1 | warp 0 |
template <Type kInput, int kPatches, int kWarps, typename Writer, typename Owns>
inline void repair_tile(const Operands& operands, u32 tile_strip, u32 tile_token, u32 warp,
                        Owns owns) {
  constexpr int kRun = ceil_div(kPatches, kWarps);
#pragma unroll 1
  for (u32 run = 0; run < kWarps; ++run) {
    const u32 strip = tile_strip + (warp + run) % kWarps, first_patch = run * kRun;
    const u32 first_token = tile_token + first_patch * kPatchTokens;
    const Writer writer(operands, strip, first_token);
    u32 spoilt = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const bool own = first_patch + i < kPatches && owns(first_patch + i);
      spoilt |= u32(own && needs_repair(writer.stored(i))) << i;
    }
    if (kRun > 1 && spoilt == (1 << kRun) - 1) {
      // Together, these share the work on the weights.
      repair_output<kInput, kRun, Writer>(operands, strip, first_token);
      continue;
    }
#pragma unroll 1
    for (int i = 0; i < kRun; ++i) {
      if (spoilt >> i & 1) {
        repair_output<kInput, 1, Writer>(operands, strip, first_token + i * kPatchTokens);
      }
    }
  }
}
