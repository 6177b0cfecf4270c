// Addresses in the shuffled layouts, which are aiter's.
//
// Codes: a warp tile, which is 16 weight rows (features), is contiguous, MX block after MX block.
//
//     | block 0: feature 0, 1, ... 15 | block 1: feature 0, 1, ... 15 | ...     16 bytes each
//
// Scales: two warp tiles share a 256-byte scale tile for every two k-blocks (of four blocks each).
//
//     byte = 64 * (block % 4) + 4 * (feature % 16) + 2 * (k_block % 2) + warp_tile % 2
//
// Scales beyond the last block or feature exist, but may hold anything.
#pragma once

#include "format/format.cuh"

constexpr int kWarpTileFeatures = 16;
constexpr int kWarpTileBlockBytes = kWarpTileFeatures * kBlockBytes;
constexpr int kWarpTileKBlockBytes = kBlocksPerKBlock * kWarpTileBlockBytes;
constexpr int kScaleTileBytes = 256;
constexpr int kScaleTileKBlocks = 2;
constexpr int kScaleTileBlocks = kScaleTileKBlocks * kBlocksPerKBlock;

constexpr u64 warp_tile_codes_offset(u32 blocks, u32 warp_tile) {
  return u64(warp_tile) * blocks * kWarpTileBlockBytes;
}

constexpr u64 warp_tile_scales_offset(u32 blocks, u32 warp_tile) {
  return u64(warp_tile / 2) * ceil_div(blocks, kScaleTileBlocks) * kScaleTileBytes;
}

constexpr u32 offset_in_scale_tile(u32 warp_tile, u32 row_in_warp_tile, u32 block) {
  return block % kBlocksPerKBlock * 64 + row_in_warp_tile * 4 + block / kBlocksPerKBlock % 2 * 2 +
         warp_tile % 2;
}
