// The tile scheduler of gemm_persistent. Output tiles are ordered down a raster group of a few
// token tiles and then across the features, so that the CTAs at work share a few tiles of each
// operand in L2. In each round, every CTA takes one tile.
//
// If the last round has at most one tile for each cluster, the cluster's CTAs split that tile's K:
//
//                | cluster 0         | cluster 1         |
//                | CTA 0   | CTA 1   | CTA 2   | CTA 3   |
//     round 0    | tile 0  | tile 1  | tile 2  | tile 3  |
//     round 1    |      tile 4       |      tile 5       |
//
// Stream-K instead lays the last tiles end to end along K, and gives each CTA an equal stretch:
//
//                | CTA 0        | CTA 1        | CTA 2        | CTA 3        |
//                | tile 4    | tile 5    | tile 6    | tile 7    | tile 8    |
//
// A CTA takes its pieces from right to left. Only the first can then lack the end of K, so its sums
// are handed over (see hand_over.cuh) as early as they can be.
#pragma once

#include "sm90/ptx.cuh"
#include "weights/weights.cuh"

// Splits of K start at multiples of this many k-blocks, and so between scale tiles.
constexpr int kSplitGrain = SPLIT_GRAIN;
constexpr bool kMaySplit = kSplitGrain < kNumKBlocks;
static_assert(!kMaySplit || kSplitGrain % kScaleTileKBlocks == 0);
constexpr u32 kGrains = ceil_div(kNumKBlocks, kSplitGrain);

// Only stream-K defines it, as the size of the grid.
#ifndef STREAM_CTAS
#define STREAM_CTAS 0
#endif
constexpr bool kStreams = STREAM_CTAS > 0;

// An output tile, and the part of K that this CTA sums for it.
struct Tile {
  bool exists = false;
  u32 token_tile = 0, first_warp_tile = 0, first_k_block = 0, k_blocks = kNumKBlocks;

  bool is_split_in_cluster() const { return !kStreams && k_blocks < kNumKBlocks; }
  bool ends_k() const { return first_k_block + k_blocks == kNumKBlocks; }
};

template <int kTokens, int kCtaWarpTiles>
class TileScheduler {
 public:
  explicit TileScheduler(const Operands& operands) : schedule_(operands.schedule) {}

  Tile next() {
    if (kStreams) return next_of_stream();
    const u32 whole_tiles = schedule_.whole_tiles;
    const bool is_split = kMaySplit && work_index_ >= whole_tiles;
    const u32 index =
        is_split ? whole_tiles + per_cluster_cta(work_index_ - whole_tiles) : work_index_;
    work_index_ += gridDim.x;
    if (index >= schedule_.token_tiles * kColumns) return {};
    Tile tile = whole_tile(index);
    if (is_split) {
      tile.first_k_block = split_start(rank_in_cluster());
      tile.k_blocks = min(split_start(rank_in_cluster() + 1), kNumKBlocks) - tile.first_k_block;
    }
    return tile;
  }

  // With stream-K, the CTA that has the start of this piece's tile.
  u32 first_cta_of(const Tile& piece) const {
    u32 cta = blockIdx.x;
    const u32 tile_start = stretch_start(cta) - piece.first_k_block / kSplitGrain;
#pragma unroll 1
    while (stretch_start(cta) > tile_start) --cta;
    return cta;
  }

 private:
  static constexpr u32 kColumns = ceil_div(kNumWarpTiles, kCtaWarpTiles);
  static constexpr u32 kRasterGroupTiles = 8, kGroupOutputTiles = kRasterGroupTiles * kColumns;
  // With this bit, the rest of `work_index_` is the grain at which the CTA's last piece began.
  static constexpr u32 kInStretch = 1u << 31;

  // In grains from the first tile that is not whole. Only the last CTAs can be left with nothing.
  u32 stretch_start(u32 cta) const {
    constexpr u32 kCtas = kStreams ? STREAM_CTAS : 1;
    const u32 grains = (schedule_.token_tiles * kColumns - schedule_.whole_tiles) * kGrains;
    return min(cta * max(grains, kCtas) / kCtas, grains);
  }

  Tile next_of_stream() {
    u32 index = work_index_, first_grain = 0, end_grain = kGrains;
    if (index < schedule_.whole_tiles) {
      work_index_ += gridDim.x;
    } else {
      const u32 start = stretch_start(blockIdx.x);
      const u32 end = index & kInStretch ? index - kInStretch : stretch_start(blockIdx.x + 1);
      if (end == start) return {};
      const u32 number = (end - 1) / kGrains, first = max(start, number * kGrains);
      first_grain = first - number * kGrains, end_grain = end - number * kGrains;
      index = schedule_.whole_tiles + number, work_index_ = first + kInStretch;
    }
    Tile tile = whole_tile(index);
    tile.first_k_block = first_grain * kSplitGrain;
    tile.k_blocks = min(end_grain * kSplitGrain, kNumKBlocks) - tile.first_k_block;
    return tile;
  }

  Tile whole_tile(u32 index) const {
    const u32 group_start = index / kGroupOutputTiles * kRasterGroupTiles;
    const u32 group_tiles = min(kRasterGroupTiles, schedule_.token_tiles - group_start);
    const u32 reciprocal = group_tiles < kRasterGroupTiles ? schedule_.last_group_reciprocal
                                                           : (1u << 31) / kRasterGroupTiles;
    const u32 in_group = index % kGroupOutputTiles, column = __umulhi(2 * in_group, reciprocal);
    // Each column (a tile of features) starts one token tile further on, so that a token that needs
    // a second pass (see repair.cuh) does not land on the same CTA in every round.
    const u32 turned = in_group + column,
              row = turned - __umulhi(2 * turned, reciprocal) * group_tiles;
    return {true, group_start + row, column * kCtaWarpTiles};
  }

  static u32 split_start(u32 rank) { return per_cluster_cta(kGrains * rank) * kSplitGrain; }

  const Schedule& schedule_;
  u32 work_index_ = blockIdx.x;
};
