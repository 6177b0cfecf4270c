// A staging kernel: quantises or rearranges activations into the GEMM's tiles, and finds each
// weight row's largest scale (see scratch.cuh). Tokens beyond the last are written as zeros.
#include "activations/activations.cuh"
#include "activations/scratch.cuh"

constexpr int kThreads = THREADS;
constexpr int kWarps = kThreads / kWarpSize;
// The first CTAs find the weights' max scales. Each of the others takes 8 tokens over a few
// k-blocks.
constexpr int kKBlocksPerCta = kThreads / (kFragmentTokens * kRowLanes);
constexpr int kCtasAlongK = ceil_div(kNumKBlocks, kKBlocksPerCta);

extern "C" __global__ void __launch_bounds__(kThreads)
    stage_tiles(const __grid_constant__ Operands operands) {
  // Released at once, since the GEMM takes longer to launch than this kernel takes to run. Kernels
  // do not pile up, because the GEMM waits before it releases its own successor.
  release_successor();
  const u32 max_scale_ctas = operands.staging.max_scale_ctas,
            tile_tokens = operands.staging.tile_tokens;
  if (blockIdx.x < max_scale_ctas) return stage_max_scales<kWarps>(operands, await_predecessor);
  const u32 cta = blockIdx.x - max_scale_ctas;
  const u32 token = cta / kCtasAlongK * kFragmentTokens + threadIdx.x / kRowLanes % kFragmentTokens;
  const u32 k_block =
      cta % kCtasAlongK * kKBlocksPerCta + threadIdx.x / (kRowLanes * kFragmentTokens);
  const u32 vector = threadIdx.x % kRowLanes * kStagedLaneVectors;
  const VectorReader<kTileInput> reader(operands.x, kBlocks, token,
                                        k_block * kVectorsPerKBlock + vector);

  // This kernel starts long before the GEMM does, so it prefetches the GEMM's weights into L2. Its
  // own input goes first, or it would queue behind them.
  reader.prefetch();
  prefetch_weights(operands);
  u32 token_in_tile = token % tile_tokens;
  u8* tile = staged_tile(operands, tile_tokens, token / tile_tokens, k_block);
  pin(tile), pin(token_in_tile);
  await_predecessor();
  if (kNumKBlocks % kKBlocksPerCta && k_block >= kNumKBlocks) return;

  Vector vectors[kStagedLaneVectors];
  reader.read(vectors);
  u32 slots[kStagedLaneSlots];
  const float token_scale = to_slots(vectors, operands.x.rule_carry, slots);
  extern __shared__ __align__(kSwizzleAtomBytes) u8 shared_memory[];
  store_rows(tile, tile_tokens, token_in_tile, slots, shared_address(shared_memory), true);
  if (kFp8Cores && vector == 0) staged_token_scale(tile, tile_tokens, token_in_tile) = token_scale;
}
