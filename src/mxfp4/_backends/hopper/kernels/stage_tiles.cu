// A staging kernel: quantises or rearranges activations into the GEMM's tiles, and finds each
// weight row's largest scale (see scratch.cuh). Tokens beyond the last are written as zeros.
#include "activations.cuh"
#include "scratch.cuh"

constexpr int kLaneVectors = 2;
constexpr int kLaneSlots = kLaneVectors * kVectorSlots;
constexpr int kLanesPerKBlock = kVectorsPerKBlock / kLaneVectors;
constexpr int kThreads = THREADS;
constexpr int kWarps = kThreads / kWarpSize;
// The first CTAs find the weights' max scales. Each of the others takes 8 tokens over a few
// k-blocks.
constexpr int kKBlocksPerCta = kThreads / (kFragmentTokens * kLanesPerKBlock);
constexpr int kCtasAlongK = ceil_div(kNumKBlocks, kKBlocksPerCta);

// A warp's rows of a subtile are contiguous. Gathering them in shared memory turns scattered
// 16-byte writes into whole cache lines. That pays only for 16-bit values.
inline void store_as_lines(u8* tile, u32 tile_tokens, u32 token, u32 vector,
                           const u32 (&slots)[kLaneSlots]) {
  extern __shared__ __align__(kSwizzleAtomBytes) u8 shared_memory[];
  const Shared buffer =
      shared_address(shared_memory) + threadIdx.x / (kFragmentTokens * kLanesPerKBlock) *
                                          kSubtiles * subtile_bytes(kFragmentTokens);
  const u32 offset = vector_offset(kFragmentTokens, token % kFragmentTokens, vector);
#pragma unroll
  for (int slot = 0; slot < kLaneSlots; ++slot) {
    shared_at<u32>(buffer + (offset ^ slot * kSlotBytes)) = slots[slot];
  }
  __syncwarp();
  const u32 in_row = threadIdx.x % kLanesPerKBlock * kSlotBytes;
#pragma unroll
  for (int subtile = 0; subtile < kSubtiles; ++subtile) {
    const u32 from =
        subtile * subtile_bytes(kFragmentTokens) + token % kFragmentTokens * kSubtileRowBytes;
    const u32 to = subtile * subtile_bytes(tile_tokens) + token * kSubtileRowBytes;
    *reinterpret_cast<uint4*>(tile + to + in_row) = shared_at<uint4>(buffer + from + in_row);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    stage_tiles(const __grid_constant__ Operands operands) {
  // Released at once, since the GEMM takes longer to launch than this kernel takes to run. Kernels
  // do not pile up, because the GEMM waits before it releases its own successor.
  release_successor();
  const u32 max_scale_ctas = operands.staging.max_scale_ctas,
            tile_tokens = operands.staging.tile_tokens;
  if (blockIdx.x < max_scale_ctas) return stage_max_scales<kWarps>(operands, await_predecessor);
  const u32 cta = blockIdx.x - max_scale_ctas;
  const u32 token =
      cta / kCtasAlongK * kFragmentTokens + threadIdx.x / kLanesPerKBlock % kFragmentTokens;
  const u32 k_block =
      cta % kCtasAlongK * kKBlocksPerCta + threadIdx.x / (kLanesPerKBlock * kFragmentTokens);
  const u32 vector = threadIdx.x % kLanesPerKBlock * kLaneVectors;
  const VectorReader<kTileInput> reader(operands.x, kBlocks, token,
                                        k_block * kVectorsPerKBlock + vector);

  // This kernel starts long before the GEMM does, so it prefetches the GEMM's weights into L2. Its
  // own input goes first, or it would queue behind them.
  reader.prefetch();
  prefetch_weights(operands);
  u32 token_in_tile = token % tile_tokens;
  u8* tile = staged_tile(operands, tile_tokens, token / tile_tokens, k_block);
  u32 offset = vector_offset(tile_tokens, token_in_tile, vector);
  pin(tile), pin(offset), pin(token_in_tile);
  await_predecessor();
  if (kNumKBlocks % kKBlocksPerCta && k_block >= kNumKBlocks) return;

  Vector vectors[kLaneVectors];
  reader.read(vectors);
  u32 slots[kLaneSlots];
  const float token_scale = to_slots(vectors, operands.x.rule_carry, slots);
  if (kFp8Cores) {
    store_slots(tile, offset, slots);
  } else {
    store_as_lines(tile, tile_tokens, token_in_tile, vector, slots);
  }
  if (kFp8Cores && vector == 0) store_token_scale(tile, tile_tokens, token_in_tile, token_scale);
}
