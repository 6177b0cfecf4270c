// A persistent block's tiles. They run down a band of a few token tiles and then across the
// features, so that the blocks at work share a few tiles of each operand in L2.
//
// If the last round has at most one tile for each cluster, its blocks split that tile's K:
//
//                | cluster 0         | cluster 1         |
//                | block 0 | block 1 | block 2 | block 3 |
//     round 0    | tile 0  | tile 1  | tile 2  | tile 3  |
//     round 1    |      tile 4       |      tile 5       |
#pragma once

#include "weights.cuh"

template <int kTokens, int kTileStrips, int kClusterBlocks>
class TileSchedule {
 public:
  static constexpr int kSplitChunks = kChunks / kClusterBlocks;
  static_assert(kClusterBlocks == 1 || kBlocks % (kClusterBlocks * kScaleTileBlocks) == 0,
                "a split must fall between tiles of scales");

  explicit TileSchedule(const Operands& operands)
      : token_tiles_(ceil_div(operands.x.tokens, kTokens)), turn_(blockIdx.x) {
    const u32 left_over = tiles() % gridDim.x;
    const bool splits = kClusterBlocks > 1 && left_over * kClusterBlocks <= gridDim.x;
    whole_tiles_ = tiles() - (splits ? left_over : 0);
  }

  bool running() const { return index() < tiles(); }
  void advance() { turn_ += gridDim.x; }

  // Each column starts one tile further on, so that no block meets a slow token in every round.
  u32 token_tile() const { return band_start() + (in_band() + column()) % band_tiles(); }
  u32 first_token() const { return token_tile() * kTokens; }
  u32 first_strip() const { return column() * kTileStrips; }

  static u32 rank() { return blockIdx.x % kClusterBlocks; }
  bool is_split() const { return kClusterBlocks > 1 && turn_ >= whole_tiles_; }
  u32 first_chunk() const { return is_split() ? rank() * kSplitChunks : 0; }
  u32 chunks() const { return is_split() ? kSplitChunks : kChunks; }

 private:
  static constexpr u32 kColumns = ceil_div(kStrips, kTileStrips);
  static constexpr u32 kBandTiles = 8;

  u32 tiles() const { return token_tiles_ * kColumns; }
  u32 index() const {
    return is_split() ? whole_tiles_ + (turn_ - whole_tiles_) / kClusterBlocks : turn_;
  }
  u32 band_start() const { return index() / (kBandTiles * kColumns) * kBandTiles; }
  u32 band_tiles() const { return min(kBandTiles, token_tiles_ - band_start()); }
  u32 in_band() const { return index() % (kBandTiles * kColumns); }
  u32 column() const { return in_band() / band_tiles(); }

  u32 token_tiles_, turn_, whole_tiles_;
};
