// Writes the scratch memory that scratch.cuh draws: it quantises or rearranges activations into
// tiles, and finds each feature's largest scale. Tokens beyond the last are written as zeros.
#include "activations.cuh"
#include "scratch.cuh"

constexpr int kTokens = TOKENS;
constexpr int kLanePieces = 2;
constexpr int kLaneSlots = kLanePieces * kPieceSlots;
constexpr int kChunkLanes = kChunkPieces / kLanePieces;
constexpr int kThreads = THREADS;
constexpr int kWarps = kThreads / kWarpSize;
// After those that find tops, each block takes a patch of tokens over a few chunks.
constexpr int kTopBlocks = top_blocks(kWarps);
constexpr int kBlockChunks = kThreads / (kPatchTokens * kChunkLanes);
constexpr int kPatchBlocks = ceil_div(kChunks, kBlockChunks);

// A warp's rows of a panel are contiguous. Gathering them in shared memory makes whole lines of
// what would be 16-byte scraps. That pays only for 16-bit values.
inline void store_as_lines(u8* tile, u32 token, u32 piece, const u32 (&slots)[kLaneSlots]) {
  extern __shared__ __align__(kSwizzleAtomBytes) u8 shared_memory[];
  const Shared patch = shared_address(shared_memory) + threadIdx.x / (kPatchTokens * kChunkLanes) *
                                                           kPanels * panel_bytes(kPatchTokens);
  const u32 offset = piece_offset<kPatchTokens>(token % kPatchTokens, piece);
#pragma unroll
  for (int slot = 0; slot < kLaneSlots; ++slot) {
    shared_at<u32>(patch + (offset ^ slot * kSlotBytes)) = slots[slot];
  }
  __syncwarp();
  const u32 in_row = threadIdx.x % kChunkLanes * kSlotBytes;
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    const u32 from = panel * panel_bytes(kPatchTokens) + token % kPatchTokens * kPanelRowBytes;
    const u32 to = panel * panel_bytes(kTokens) + token * kPanelRowBytes;
    *reinterpret_cast<uint4*>(tile + to + in_row) = shared_at<uint4>(patch + from + in_row);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    stage_tiles(const __grid_constant__ Operands operands) {
  // The GEMM takes longer to launch than this kernel takes to run. It holds back its own successor.
  release_successor();
  if (int(blockIdx.x) < kTopBlocks) return stage_tops<kWarps>(operands, await_predecessor);
  const u32 block = blockIdx.x - kTopBlocks;
  const u32 token = block / kPatchBlocks * kPatchTokens + threadIdx.x / kChunkLanes % kPatchTokens;
  const u32 chunk =
      block % kPatchBlocks * kBlockChunks + threadIdx.x / (kChunkLanes * kPatchTokens);
  const u32 piece = threadIdx.x % kChunkLanes * kLanePieces;
  const PieceReader<kTileInput<Type::INPUT, kQuantizes>> reader(operands.x, kBlocks, token,
                                                                chunk * kChunkPieces + piece);

  // This kernel starts long before the GEMM does, so it sends for the GEMM's weights. Its own input
  // goes first, or it would queue behind them.
  reader.prefetch();
  if (PREFETCH_WEIGHTS) prefetch_weights(operands.weights, kTopBlocks);
  u8* tile = staged_tile<kTokens>(operands, token / kTokens, chunk);
  u32 offset = piece_offset<kTokens>(token % kTokens, piece);
  pin(tile), pin(offset);
  await_predecessor();
  if (kChunks % kBlockChunks && chunk >= kChunks) return;

  Piece pieces[kLanePieces];
  reader.read(pieces);
  u32 slots[kLaneSlots];
  const float factor = to_slots(pieces, operands.x.rule_carry, slots);
  if (kQuantizes) {
    store_slots(tile, offset, slots);
  } else {
    store_as_lines(tile, token % kTokens, piece, slots);
  }
  if (kQuantizes && piece == 0) store_factor<kTokens>(tile, token % kTokens, factor);
}
