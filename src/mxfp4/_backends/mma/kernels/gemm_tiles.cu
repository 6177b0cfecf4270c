// The dense product. shape.cuh draws a CTA's work on one tile.
//
// The first CTAs take a whole tile each. The tiles that would not fill another wave are laid end to
// end along K, and each of the other CTAs takes an equal share of that (stream-K):
//
//     tiles:  | 0 | 1 | 2 | 3            | 4            |
//     CTAs:   | 0 | 1 | 2 | 3       | 4       | 5       |
#include "epilogue/dense.cuh"
#include "epilogue/hand_over.cuh"
#include "tile/repair.cuh"

struct TiledOperands {
  Operands product;
  StagedRows staged;  // for the narrow cores
  HandOver hand_over;
  u32 token_tiles, whole_tiles, shared_tiles;
  u32 span;   // k-blocks from one shared tile to the next. Any beyond K are skipped
  u32 share;  // k-blocks for each CTA, at most `span`
};

// Tiles go through a few token tiles before the next features, so that a wave's operands fit L2.
struct Tile {
  u32 first_token, feature_tile;

  Tile(u32 number, u32 token_tiles) {
    constexpr u32 kGroup = 8;
    const u32 first = number / (kGroup * kFeatureTiles) * kGroup;
    const u32 in_group = number % (kGroup * kFeatureTiles), size = min(token_tiles - first, kGroup);
    feature_tile = size == 1 ? in_group : in_group / size;
    first_token = (first + in_group - feature_tile * size) * kTokens;
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, CTAS_PER_SM)
    gemm_tiles(const __grid_constant__ TiledOperands call) {
  Operands operands = kHasNarrowCores ? reading(call.product, call.staged) : call.product;
  const Warp warp;
  if (kIsStaged && !kHasNarrowCores) operands.x.values = staged_tile(operands, 1, 0, 0);

  // The CTA's k-blocks, counted from the start of tile `number`. `first` is negative if they begin
  // in the tile before, which comes second, because it has to wait for other CTAs.
  const u32 cta = blockIdx.x - call.whole_tiles;
  u32 number = blockIdx.x;
  int first = 0, end = kNumKBlocks;
  if (blockIdx.x >= call.whole_tiles) {
    const u32 stop = min((cta + 1) * call.share, call.shared_tiles * call.span);
    const u32 shared = (stop - 1) / call.span;
    number = call.whole_tiles + shared;
    first = cta * call.share - shared * call.span, end = stop - shared * call.span;
  }

#pragma unroll 1
  while (true) {
    const Tile tile(number, call.token_tiles);
    const u32 warp_tile = warp.first_warp_tile(tile.feature_tile);
    const u32 end_token = min(tile.first_token + kTokens, operands.x.tokens);
    if (Type::BIAS != Type::kNone && lane_index() < kWarpTiles) {
      const u32 feature = min((warp_tile + lane_index()) * kWarpTileFeatures, kFeatures - 1);
      prefetch_to_l2(operands.out.bias + feature * value_bytes(Type::BIAS));
    }
#pragma unroll
    for (int i = 0; i < kWarpTiles && warp.team() == 0; ++i) {
      prefetch_residual<kTokens>(operands, tile.first_token, warp_tile + i);
    }
    Sums sums = {};
    multiply(warp, operands,
             {tile.first_token, end_token - tile.first_token, warp_tile,
              max(first, 0) + warp.team(), u32(min(end, kNumKBlocks))},
             sums);

    Totals totals(warp, sums);
    if (end < kNumKBlocks) {
      if (totals.has(0)) call.hand_over.give<kWarps>(cta, warp.index, totals.values);
    } else {
      if (first > 0 && totals.has(0)) {
        const u32 first_cta = cta - ceil_div<u32>(first, call.share);
        call.hand_over.take<kWarps>(first_cta, cta, warp.index, totals.values);
      }
      if constexpr (kRescales) repair(totals, call.product, warp_tile, tile.first_token);
      totals.store([&](u32 i) {
        return DenseEpilogue(operands, warp_tile + i, tile.first_token, end_token);
      });
    }
    if (first >= 0) return;
    first += call.span, end = call.span, --number;
    __syncthreads();
  }
}
