// A staging kernel: quantises activations into the GEMM's E4M3 tiles (see scratch.cuh). A CTA takes
// one token, so that all its k-blocks can share one token scale. For many tokens, loading a scale
// for every k-block would cost the GEMM a quarter of its time.
#include "activations/activations.cuh"
#include "activations/row_quantizer.cuh"

constexpr int kThreads = THREADS;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kLaneVectors = kStagedLaneVectors;
constexpr int kIterations = ceil_div(kNumKBlocks * kVectorsPerKBlock, kThreads* kLaneVectors);

// Shared memory holds store_rows()'s buffers, and then a word for each warp.
extern __shared__ __align__(kSwizzleAtomBytes)
u8 shared_memory[];

// The whole CTA must call.
inline u32 max_across_cta(u32 value) {
  u32* of_warp = reinterpret_cast<u32*>(shared_memory + kThreads / kRowLanes * kRowBytes);
  value = __reduce_max_sync(kAllLanes, value);
  if (lane_index() == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return __reduce_max_sync(kAllLanes, of_warp[lane_index() % kWarps]);
}

// Waiting before the release means that every earlier kernel has finished when the GEMM starts. So
// it may read its weights at once, while this kernel still runs.
inline void await_operands() {
  await_predecessor();
  release_successor();
}

inline u32 first_vector(int iteration) {
  return (iteration * kThreads + threadIdx.x) * kLaneVectors;
}

inline bool is_inside(int iteration) {
  return (iteration + 1) * kThreads <= kNumKBlocks * kRowLanes ||
         first_vector(iteration) < kNumKBlocks * kVectorsPerKBlock;
}

// See second_subtile(). The input is read again, so that this rare path needs few registers.
inline void stage_wide_token(const Operands& operands, u32 token) {
  const u32 tile_tokens = operands.staging.tile_tokens;
  const u32 token_tile = token / tile_tokens, token_in_tile = token % tile_tokens;
#pragma unroll 1
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    Vector vectors[kLaneVectors];
    VectorReader<Type::INPUT>(operands.x, kBlocks, token, first_vector(iteration)).read(vectors);
    u32 slots[kLaneVectors * vector_slots(Cores::kBf16)];
    to_slots<Cores::kBf16>(vectors, operands.x.rule_carry, slots);
    if (!is_inside(iteration)) return;

    const u32 k_block = first_vector(iteration) / kVectorsPerKBlock,
              vector = first_vector(iteration) % kVectorsPerKBlock;
    u8* tile = staged_tile(operands, tile_tokens, token_tile, k_block);
    if (vector == 0)
      staged_token_scale(tile, tile_tokens, token_in_tile) = __uint_as_float(kFp32Nan);
    u32 offset = vector_offset<Cores::kBf16>(tile_tokens, token_in_tile, vector);
    if (offset >= subtile_bytes(tile_tokens)) {
      offset -= subtile_bytes(tile_tokens);
      tile = second_subtile(operands, tile_tokens, token_tile, k_block);
    }
#pragma unroll
    for (int slot = 0; slot < kSubtileSlots; ++slot) {
      *reinterpret_cast<u32*>(tile + (offset ^ slot * kSlotBytes)) = slots[slot];
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    stage_rows(const __grid_constant__ Operands operands) {
  const Staging& staging = operands.staging;
  if (blockIdx.x < staging.max_scale_ctas)
    return stage_max_scales<kWarps>(operands, await_operands);
  const u32 token = blockIdx.x - staging.max_scale_ctas;
  u32 token_in_tile = token % staging.tile_tokens;
  u8* tiles = staged_tile(operands, staging.tile_tokens, token / staging.tile_tokens, 0);
  pin(token_in_tile), pin(tiles);
  VectorReader<Type::INPUT> readers[kIterations];
#pragma unroll
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    readers[iteration] = {operands.x, kBlocks, token, first_vector(iteration)};
    readers[iteration].prefetch();
  }
  prefetch_weights(operands);
  await_operands();

  Vector vectors[kIterations][kLaneVectors];
#pragma unroll
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    readers[iteration].read(vectors[iteration]);
  }
  const RowQuantizer<kIterations> quantizer(vectors, operands.x.rule_carry, max_across_cta);
  const float token_scale = quantizer.token_scale();
  if constexpr (kStagesWideTokens) {
    if (!__syncthreads_and(quantizer.fits())) return stage_wide_token(operands, token);
  }

#pragma unroll
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    const u32 k_block = first_vector(iteration) / kVectorsPerKBlock,
              vector = first_vector(iteration) % kVectorsPerKBlock;
    if (!__any_sync(kAllLanes, is_inside(iteration))) break;
    u32 slots[kLaneVectors * kVectorSlots];
    quantizer.encode(iteration, vectors[iteration], slots);
    u8* tile = tiles + k_block * tile_bytes(staging.tile_tokens);
    store_rows(tile, staging.tile_tokens, token_in_tile, slots, shared_address(shared_memory),
               is_inside(iteration));
    if (is_inside(iteration) && vector == 0) {
      staged_token_scale(tile, staging.tile_tokens, token_in_tile) = token_scale;
    }
  }
}
