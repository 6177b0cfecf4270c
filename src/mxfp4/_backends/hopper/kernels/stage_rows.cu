// Quantises activations into tiles. A block takes one token, so that all its chunks can share one
// factor. For many tokens, loading a factor for every chunk would cost a GEMM a quarter of its
// time.
#include "activations.cuh"
#include "scratch.cuh"

constexpr int kTokens = TOKENS;
constexpr int kThreads = THREADS;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kLanePieces = 2;
constexpr int kTrips = ceil_div(kChunks * kChunkPieces, kThreads* kLanePieces);

// The whole block must call.
inline u32 max_across_block(u32 value) {
  extern __shared__ u32 of_warp[];
  value = __reduce_max_sync(kAllLanes, value);
  if (lane_index() == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return __reduce_max_sync(kAllLanes, of_warp[lane_index() % kWarps]);
}

// In this order, the GEMM may read its weights as soon as it starts, while this kernel still runs.
inline void await_operands() {
  await_predecessor();
  release_successor();
}

extern "C" __global__ void __launch_bounds__(kThreads)
    stage_rows(const __grid_constant__ Operands operands) {
  if (int(blockIdx.x) < top_blocks(kWarps)) return stage_tops<kWarps>(operands, await_operands);
  const u32 token = blockIdx.x - top_blocks(kWarps);
  auto first_piece = [](int trip) { return (trip * kThreads + threadIdx.x) * kLanePieces; };
  PieceReader<Type::INPUT> readers[kTrips];
#pragma unroll
  for (int trip = 0; trip < kTrips; ++trip) {
    readers[trip] = {operands.x, kBlocks, token, first_piece(trip)};
    readers[trip].prefetch();
  }
  if (PREFETCH_WEIGHTS) prefetch_weights(operands.weights, top_blocks(kWarps));
  await_operands();

  Piece pieces[kTrips][kLanePieces];
#pragma unroll
  for (int trip = 0; trip < kTrips; ++trip) readers[trip].read(pieces[trip]);
  BlockScale scales[kTrips];
  Pair top = 0;
#pragma unroll
  for (int trip = 0; trip < kTrips; ++trip) {
    scales[trip] = BlockScale::of(pieces[trip], operands.x.rule_carry);
    top = max(top, scales[trip].exponent);
  }
  const ActivationRebase<Window::kWithSubnormals> rebase(max_across_block(top));

#pragma unroll
  for (int trip = 0; trip < kTrips; ++trip) {
    const u32 chunk = first_piece(trip) / kChunkPieces, piece = first_piece(trip) % kChunkPieces;
    if (chunk >= kChunks) break;
    u32 slots[kLanePieces * kPieceSlots];
    rebase.encode(pieces[trip], scales[trip], slots);
    u8* tile = staged_tile<kTokens>(operands, token / kTokens, chunk);
    store_slots(tile, piece_offset<kTokens>(token % kTokens, piece), slots);
    if (piece == 0) store_factor<kTokens>(tile, token % kTokens, rebase.factor());
  }
}
