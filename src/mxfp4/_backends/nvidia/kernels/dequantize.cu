// Turns codes and scales into floats, and undoes any rotation. A thread takes a few vectors: from
// plain codes, a CTA's width apart, and from shuffled ones, at one place in neighbouring rows.
#include "format/rotation.cuh"
#include "operands.cuh"
#include "weights/shuffled.cuh"

// It writes [rows, blocks] of them. Plain tensors are taken whole.
struct DequantizeOperands {
  Weights weights;
  u8* out;
  u64 rows;
  u32 blocks, first_block, weight_blocks;
};

constexpr int kThreads = THREADS, kThreadVectors = THREAD_VECTORS;

// Where a vector lies: in words of codes, bytes of scales and vectors of the output.
struct Place {
  u64 codes, scale, out;
  bool exists;
};

inline Place locate(const DequantizeOperands& call, u32 i) {
  const u32 row_vectors = call.blocks * kBlockVectors;
  if (!IS_SHUFFLED) {
    const u64 vector = (u64(blockIdx.x) * kThreadVectors + i) * kThreads + threadIdx.x;
    return {vector, vector / kBlockVectors, vector, vector < call.rows * row_vectors};
  }
  const u32 thread = blockIdx.x * kThreads + threadIdx.x, vector = thread % row_vectors;
  const u32 row = thread / row_vectors * kThreadVectors + i;
  const u32 block = call.first_block + vector / kBlockVectors;
  const u32 warp_tile = row / kWarpTileFeatures, row_in_tile = row % kWarpTileFeatures;
  const u64 codes = warp_tile_codes_offset(call.weight_blocks, warp_tile) +
                    block * kWarpTileBlockBytes + row_in_tile * kBlockBytes;
  const u64 scale = warp_tile_scales_offset(call.weight_blocks, warp_tile) +
                    block / kScaleTileBlocks * kScaleTileBytes +
                    offset_in_scale_tile(warp_tile, row_in_tile, block);
  return {codes / sizeof(u32) + vector % kBlockVectors, scale, u64(row) * row_vectors + vector,
          row < call.rows};
}

extern "C" __global__ void __launch_bounds__(kThreads)
    dequantize(const __grid_constant__ DequantizeOperands call) {
  await_predecessor();
  release_successor();
  u32 codes[kThreadVectors] = {}, scales[kThreadVectors] = {};
#pragma unroll
  for (int i = 0; i < kThreadVectors; ++i) {
    if (const Place place = locate(call, i); place.exists) {
      codes[i] = reinterpret_cast<const u32*>(call.weights.codes)[place.codes];
      scales[i] = call.weights.scales[place.scale];
    }
  }
#pragma unroll
  for (int i = 0; i < kThreadVectors; ++i) {
    const Vector vector = dequantize_to_bf16(codes[i], scale_as_bf16(scales[i]));
    float values[kVectorValues];
#pragma unroll
    for (int j = 0; j < kVectorValues; ++j) {
      values[j] = widen<Type::kBf16>(vector.pairs[j / 2] >> j % 2 * 16);
    }
    if (ROTATE) unrotate_block(values);
    if (const Place place = locate(call, i); place.exists) {
      store_floats<Type::OUTPUT>(call.out, place.out * kVectorValues, values);
    }
  }
}
