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

#include "weights.cuh"

template <int kTokens, int kCtaWarpTiles, int kClusterCtas>
class TileScheduler {
 public:
  static constexpr int kSplitKBlocks = kNumKBlocks / kClusterCtas;
  static_assert(kClusterCtas == 1 || kBlocks % (kClusterCtas * kScaleTileBlocks) == 0,
                "a split must fall between scale tiles");

  explicit TileScheduler(const Operands& operands)
      : token_tiles_(ceil_div(operands.x.tokens, kTokens)), work_index_(blockIdx.x) {
    const u32 left_over = tiles() % gridDim.x;
    const bool splits = kClusterCtas > 1 && left_over * kClusterCtas <= gridDim.x;
    whole_tiles_ = tiles() - (splits ? left_over : 0);
  }

  bool running() const { return index() < tiles(); }
  void advance() { work_index_ += gridDim.x; }

  // Each column (a tile of features) starts one token tile further on, so that a token that needs
  // the slow fallback does not land on the same CTA in every round.
  u32 token_tile() const { return group_start() + (index_in_group() + column()) % group_tiles(); }
  u32 first_token() const { return token_tile() * kTokens; }
  u32 first_warp_tile() const { return column() * kCtaWarpTiles; }

  static u32 rank() { return blockIdx.x % kClusterCtas; }
  bool is_split() const { return kClusterCtas > 1 && work_index_ >= whole_tiles_; }
  u32 first_k_block() const { return is_split() ? rank() * kSplitKBlocks : 0; }
  u32 k_blocks() const { return is_split() ? kSplitKBlocks : kNumKBlocks; }

 private:
  static constexpr u32 kColumns = ceil_div(kNumWarpTiles, kCtaWarpTiles);
  static constexpr u32 kRasterGroupTiles = 8;

  u32 tiles() const { return token_tiles_ * kColumns; }
  u32 index() const {
    return is_split() ? whole_tiles_ + (work_index_ - whole_tiles_) / kClusterCtas : work_index_;
  }
  u32 group_start() const { return index() / (kRasterGroupTiles * kColumns) * kRasterGroupTiles; }
  u32 group_tiles() const { return min(kRasterGroupTiles, token_tiles_ - group_start()); }
  u32 index_in_group() const { return index() % (kRasterGroupTiles * kColumns); }
  u32 column() const { return index_in_group() / group_tiles(); }

  u32 token_tiles_, work_index_, whole_tiles_;
};
