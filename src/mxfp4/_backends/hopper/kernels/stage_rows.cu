// A staging kernel: quantises activations into the GEMM's E4M3 tiles (see scratch.cuh). A CTA takes
// one token, so that all its k-blocks can share one token scale. For many tokens, loading a scale
// for every k-block would cost the GEMM a quarter of its time.
#include "activations.cuh"
#include "scratch.cuh"

constexpr int kThreads = THREADS;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kLaneVectors = 2;
constexpr int kIterations = ceil_div(kNumKBlocks * kVectorsPerKBlock, kThreads* kLaneVectors);

// The whole CTA must call.
inline u32 max_across_cta(u32 value) {
  extern __shared__ u32 of_warp[];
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

extern "C" __global__ void __launch_bounds__(kThreads)
    stage_rows(const __grid_constant__ Operands operands) {
  const Staging& staging = operands.staging;
  if (blockIdx.x < staging.max_scale_ctas)
    return stage_max_scales<kWarps>(operands, await_operands);
  const u32 token = blockIdx.x - staging.max_scale_ctas;
  u32 token_in_tile = token % staging.tile_tokens;
  u8* tiles = staged_tile(operands, staging.tile_tokens, token / staging.tile_tokens, 0);
  pin(token_in_tile), pin(tiles);
  auto first_vector = [](int iteration) {
    return (iteration * kThreads + threadIdx.x) * kLaneVectors;
  };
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
  // An FP8 token has no block scales, and goes by its largest magnitude.
  constexpr bool kIsFp8 = kFormat == Format::kFp8;
  BlockScale scales[kIterations];
  Pair largest = 0;
#pragma unroll
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    if (!kIsFp8) scales[iteration] = BlockScale::of(vectors[iteration], operands.x.rule_carry);
    largest =
        max(largest, kIsFp8 ? largest_magnitude(vectors[iteration]) : scales[iteration].exponent);
  }
  largest = max_across_cta(largest);
  const Fp8Quantizer quantizer(largest, operands.x.rule_carry);
  const ActivationRescale<GapLimit::kWithSubnormals> rescale(largest);
  const float token_scale = kIsFp8 ? quantizer.token_scale() : rescale.token_scale();

#pragma unroll
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    const u32 k_block = first_vector(iteration) / kVectorsPerKBlock,
              vector = first_vector(iteration) % kVectorsPerKBlock;
    if (k_block >= kNumKBlocks) break;
    u32 slots[kLaneVectors * kVectorSlots];
    if (kIsFp8) {
      quantizer.encode(vectors[iteration], slots);
    } else {
      rescale.encode(vectors[iteration], scales[iteration], slots);
    }
    u8* tile = tiles + k_block * tile_bytes(staging.tile_tokens);
    store_slots(tile, vector_offset(staging.tile_tokens, token_in_tile, vector), slots);
    if (vector == 0) store_token_scale(tile, staging.tile_tokens, token_in_tile, token_scale);
  }
}
