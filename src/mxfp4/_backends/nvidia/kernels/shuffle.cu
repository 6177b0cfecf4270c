// Rewrites plain weights in the shuffled layouts, for calls on a weight that was not packed. A
// thread moves one MX block. Padding among the scales is left as it is.
#include "weights/shuffled.cuh"

struct ShuffleOperands {
  const uint4* plain_codes;
  const u8* plain_scales;
  uint4* codes;
  u8* scales;
  u32 features, blocks;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    shuffle(const __grid_constant__ ShuffleOperands operands) {
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x;
  const u32 row_in_warp_tile = index % kWarpTileFeatures;
  const u32 block = index / kWarpTileFeatures % operands.blocks;
  const u32 warp_tile = index / kWarpTileFeatures / operands.blocks;
  await_predecessor();
  release_successor();
  if (warp_tile * kWarpTileFeatures >= operands.features) return;

  const u32 feature = warp_tile * kWarpTileFeatures + row_in_warp_tile;
  const u64 from = u64(feature) * operands.blocks + block;
  const bool inside = feature < operands.features;
  operands.codes[index] = inside ? operands.plain_codes[from] : uint4{};
  u8* tile = operands.scales + warp_tile_scales_offset(operands.blocks, warp_tile) +
             block / kScaleTileBlocks * kScaleTileBytes;
  tile[offset_in_scale_tile(warp_tile, row_in_warp_tile, block)] =
      inside ? operands.plain_scales[from] : 0;
}
