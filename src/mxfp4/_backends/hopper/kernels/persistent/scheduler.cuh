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
#pragma once

#include "sm90/ptx.cuh"
#include "weights/weights.cuh"

// Splits of K start at multiples of this many k-blocks, and so between scale tiles.
constexpr int kSplitGrain = SPLIT_GRAIN;
constexpr bool kMaySplit = kSplitGrain < kNumKBlocks;
static_assert(!kMaySplit || kSplitGrain % kScaleTileKBlocks == 0);

// An output tile, and the part of K that this CTA sums for it.
struct Tile {
  bool exists = false;
  u32 token_tile = 0, first_warp_tile = 0, first_k_block = 0, k_blocks = kNumKBlocks;

  bool is_split() const { return k_blocks < kNumKBlocks; }
};

template <int kTokens, int kCtaWarpTiles>
class TileScheduler {
 public:
  explicit TileScheduler(const Operands& operands) : schedule_(operands.schedule) {}

  Tile next() {
    const u32 whole_tiles = schedule_.whole_tiles;
    const bool is_split = kMaySplit && work_index_ >= whole_tiles;
    const u32 index =
        is_split ? whole_tiles + per_cluster_cta(work_index_ - whole_tiles) : work_index_;
    work_index_ += gridDim.x;
    if (index >= schedule_.token_tiles * kColumns) return {};

    const u32 group_start = index / kGroupOutputTiles * kRasterGroupTiles;
    const u32 group_tiles = min(kRasterGroupTiles, schedule_.token_tiles - group_start);
    const u32 reciprocal = group_tiles < kRasterGroupTiles ? schedule_.last_group_reciprocal
                                                           : (1u << 31) / kRasterGroupTiles;
    const u32 in_group = index % kGroupOutputTiles, column = __umulhi(2 * in_group, reciprocal);
    // Each column (a tile of features) starts one token tile further on, so that a token that needs
    // a second pass (see repair.cuh) does not land on the same CTA in every round.
    const u32 turned = in_group + column,
              row = turned - __umulhi(2 * turned, reciprocal) * group_tiles;
    Tile tile = {true, group_start + row, column * kCtaWarpTiles};
    if (is_split) {
      tile.first_k_block = split_start(rank_in_cluster());
      tile.k_blocks = min(split_start(rank_in_cluster() + 1), kNumKBlocks) - tile.first_k_block;
    }
    return tile;
  }

 private:
  static constexpr u32 kColumns = ceil_div(kNumWarpTiles, kCtaWarpTiles);
  static constexpr u32 kRasterGroupTiles = 8, kGroupOutputTiles = kRasterGroupTiles * kColumns;

  static u32 split_start(u32 rank) {
    return per_cluster_cta(ceil_div(kNumKBlocks, kSplitGrain) * rank) * kSplitGrain;
  }

  const Schedule& schedule_;
  u32 work_index_ = blockIdx.x;
};
