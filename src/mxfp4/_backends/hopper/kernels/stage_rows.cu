// A staging kernel: quantises activations into the GEMM's E4M3 tiles (see scratch.cuh). A CTA takes
// one token, so that all its k-blocks can share one token scale. For many tokens, loading a scale
// for every k-block would cost the GEMM a quarter of its time.
#include "activations.cuh"
#include "scratch.cuh"

constexpr int kTokens = TOKENS;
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
  if (int(blockIdx.x) < max_scale_ctas(kWarps)) {
    return stage_max_scales<kWarps>(operands, await_operands);
  }
  const u32 token = blockIdx.x - max_scale_ctas(kWarps);
  auto first_vector = [](int iteration) {
    return (iteration * kThreads + threadIdx.x) * kLaneVectors;
  };
  VectorReader<Type::INPUT> readers[kIterations];
#pragma unroll
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    readers[iteration] = {operands.x, kBlocks, token, first_vector(iteration)};
    readers[iteration].prefetch();
  }
  if (PREFETCH_WEIGHTS) prefetch_weights(operands.weights, max_scale_ctas(kWarps));
  await_operands();

  Vector vectors[kIterations][kLaneVectors];
#pragma unroll
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    readers[iteration].read(vectors[iteration]);
  }
  BlockScale scales[kIterations];
  Pair max_scale = 0;
#pragma unroll
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    scales[iteration] = BlockScale::of(vectors[iteration], operands.x.rule_carry);
    max_scale = max(max_scale, scales[iteration].exponent);
  }
  const ActivationRescale<GapLimit::kWithSubnormals> rescale(max_across_cta(max_scale));

#pragma unroll
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    const u32 k_block = first_vector(iteration) / kVectorsPerKBlock,
              vector = first_vector(iteration) % kVectorsPerKBlock;
    if (k_block >= kNumKBlocks) break;
    u32 slots[kLaneVectors * kVectorSlots];
    rescale.encode(vectors[iteration], scales[iteration], slots);
    u8* tile = staged_tile<kTokens>(operands, token / kTokens, k_block);
    store_slots(tile, vector_offset<kTokens>(token % kTokens, vector), slots);
    if (vector == 0) store_token_scale<kTokens>(tile, token % kTokens, rescale.token_scale());
  }
}
