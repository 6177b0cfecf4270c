// What stage_tiles or stage_rows leaves in scratch memory for a GEMM:
//
//     | tops of strip 0 | of strip 1 | ... | token tile 0: chunk 0, 1, ... | token tile 1 | ...
//
// Only gemm_persistent needs tops. A strip's are a Pair for each quad and each quarter of K.
#pragma once

#include "widen.cuh"

constexpr int kTopSlices = sizeof(uint4) / sizeof(Pair);
constexpr int kStripTopsBytes = kStripFeatures / 2 * sizeof(uint4);
constexpr u64 kTopsBytes =
    STAGES_TOPS ? ceil_div(u64(kStrips) * kStripTopsBytes, kSwizzleAtomBytes) * kSwizzleAtomBytes
                : 0;

inline uint4* staged_tops(const Operands& operands, u32 strip) {
  return reinterpret_cast<uint4*>(operands.staged + u64(strip) * kStripTopsBytes) + quad_index();
}

inline Pair largest_tops(uint4 tops) {
  return max_uint16(max_uint16(tops.x, tops.y), max_uint16(tops.z, tops.w));
}

template <int kTokens>
inline u8* staged_tile(const Operands& operands, u32 token_tile, u32 chunk) {
  return operands.staged + kTopsBytes + (u64(token_tile) * kChunks + chunk) * tile_bytes(kTokens);
}

// ---- For the two staging kernels ----

template <int kSlots>
inline void store_slots(u8* tile, u32 offset, const u32 (&slots)[kSlots]) {
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) {
    *reinterpret_cast<u32*>(tile + (offset ^ slot * kSlotBytes)) = slots[slot];
  }
}

template <int kTokens>
inline void store_factor(u8* tile, u32 token, float factor) {
  *reinterpret_cast<float*>(tile + panel_bytes(kTokens) + factor_offset<kTokens>(token)) = factor;
}

// A kernel's first blocks find the tops. A warp takes a slice of the two strips that share their
// tiles of scales, which is little enough to have all its loads in flight at once.
constexpr int kTopStrips = 2;
constexpr int top_blocks(int warps) {
  return STAGES_TOPS ? ceil_div(ceil_div(kStrips, kTopStrips) * kTopSlices, warps) : 0;
}

template <int kWarps, typename Wait>
inline void stage_tops(const Operands& operands, Wait await_operands) {
  constexpr u32 kSliceChunks = round_up(ceil_div(kChunks, kTopSlices), kScaleTileChunks);
  const u32 task = blockIdx.x * kWarps + warp_index();
  const u32 first_strip = task / kTopSlices * kTopStrips, slice = task % kTopSlices;
  const Strip strips[] = {{operands.weights, first_strip}, {operands.weights, first_strip + 1}};
  await_operands();
  Pair tops[] = {kLeastTops, kLeastTops};
#pragma unroll 8
  for (u32 i = 0; i < kSliceChunks; i += kScaleTileChunks) {
    // A short slice reads the last tile again.
    const u32 chunk =
        min(slice * kSliceChunks + i, round_up(kChunks, kScaleTileChunks) - kScaleTileChunks);
    __builtin_assume(chunk % kScaleTileChunks == 0);
    const uint2 share = __ldcg(strips[0].scale_share(chunk));
#pragma unroll
    for (int s = 0; s < kTopStrips; ++s) {
      tops[s] = max_uint16(tops[s], strips[s].scales_of(share, chunk));
      tops[s] = max_uint16(tops[s], strips[s].scales_of(share, chunk + 1));
    }
  }
#pragma unroll
  for (int s = 0; s < kTopStrips; ++s) {
    const Pair of_quad = tops_of_quad(tops[s]);
    if (first_strip + s < kStrips && index_in_quad() == 0) {
      reinterpret_cast<Pair*>(staged_tops(operands, first_strip + s))[slice] = of_quad;
    }
  }
}

// Each block from `first_block` on fetches its share of a buffer into L2.
template <u64 kBytes>
inline void prefetch_share(const u8* buffer, u32 first_block) {
  constexpr u32 kGrain = 256;
  const u32 share = ceil_div(u32(ceil_div(kBytes, kGrain)), gridDim.x - first_block) * kGrain;
  const u32 start = (blockIdx.x - first_block) * share;
  if (start < kBytes) prefetch_to_l2(buffer + start, min(share, u32(kBytes) - start));
}

inline void prefetch_weights(const Weights& weights, u32 first_block) {
  if (warp_index() == 0 && elect_one()) {
    prefetch_share<strip_scales_offset(kBlocks, kStrips + 1)>(weights.scales, first_block);
    prefetch_share<strip_codes_offset(kBlocks, kStrips)>(weights.codes, first_block);
  }
}
