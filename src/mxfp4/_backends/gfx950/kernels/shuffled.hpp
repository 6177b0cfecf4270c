// The shuffled layout, in the units that a wave works on.
//
//   along K      block      32 values of a row: 16 bytes of codes, and a scale
//                k-block    4 blocks: the K of one MFMA
//                k-tile     2 k-blocks
//   along rows   MFMA tile  16 rows: one operand of an MFMA
//                tile pair  2 MFMA tiles, whose scales are interleaved
//
// Codes. An MFMA tile is contiguous, so lane l finds its operand 16 * l bytes into a k-block:
//
//   | block 0: row 0 ... 15 | block 1: row 0 ... 15 | block 2 | block 3 |   next k-block ...
//     lane 0 ... 15           lane 16 ... 31          ...       ... 63
//
// Scales. One k-tile of a tile pair is a 256-byte scale tile. Word l has all four of lane l's:
//
//   | k-block 0, tile 0 | k-block 0, tile 1 | k-block 1, tile 0 | k-block 1, tile 1 |
//
// Codes are padded to whole MFMA tiles and scales to whole scale tiles, with any bytes at all.
#pragma once

#include "operands.hpp"

constexpr u32 kBlockValues = 32, kBlockBytes = 16;
constexpr u32 kBlocksPerKBlock = 4, kKBlocksPerKTile = 2;
constexpr u32 kBlocksPerKTile = kKBlocksPerKTile * kBlocksPerKBlock;
constexpr u32 kMfmaRows = 16, kTilesPerPair = 2, kPairRows = kTilesPerPair * kMfmaRows;
constexpr u32 kMfmaTileBlockBytes = kMfmaRows * kBlockBytes;
constexpr u32 kScaleTileBytes = kPairRows * kBlocksPerKTile;

// Within a k-block of an MFMA tile, the row and the block that this lane gives to an MFMA.
DEVICE u32 lane_row() { return lane_index() % kMfmaRows; }
DEVICE u32 lane_block() { return lane_index() / kMfmaRows; }

constexpr u32 scale_byte_in_word(u32 mfma_tile, u32 k_block) {
  return k_block * kTilesPerPair + mfma_tile;
}

struct ShuffledMatrix {
  Matrix data;
  u32 rows, blocks;

  DEVICE u32 k_tiles() const { return ceil_div(blocks, kBlocksPerKTile); }

  DEVICE u8* codes_at(u32 row, u32 block) const {
    const u64 block_index = u64(row / kMfmaRows) * blocks + block;
    return data.codes + block_index * kMfmaTileBlockBytes + row % kMfmaRows * kBlockBytes;
  }

  DEVICE u8* scale_at(u32 row, u32 block) const {
    const u64 scale_tile = u64(row / kPairRows) * k_tiles() + block / kBlocksPerKTile;
    const u32 lane = block % kBlocksPerKBlock * kMfmaRows + row % kMfmaRows;
    const u32 mfma_tile = row / kMfmaRows % kTilesPerPair;
    const u32 k_block = block / kBlocksPerKBlock % kKBlocksPerKTile;
    return data.scales + scale_tile * kScaleTileBytes + lane * sizeof(u32) +
           scale_byte_in_word(mfma_tile, k_block);
  }

  // One of several matrices of this size that lie end to end. `rows` is a multiple of 32.
  DEVICE ShuffledMatrix expert(u32 number) const {
    return {{codes_at(number * rows, 0), scale_at(number * rows, 0)}, rows, blocks};
  }

  // An MFMA tile's codes up to `end_block`. Empty for an MFMA tile that does not exist.
  DEVICE Buffer codes(u32 mfma_tile, u32 end_block) const {
    const u32 row = mfma_tile * kMfmaRows;
    return {codes_at(row, 0), row < rows ? end_block * kMfmaTileBlockBytes : 0};
  }

  // A tile pair's scales up to `end_k_tile`, likewise.
  DEVICE Buffer scales(u32 pair, u32 end_k_tile) const {
    const u32 row = pair * kPairRows;
    return {scale_at(row, 0), row < rows ? end_k_tile * kScaleTileBytes : 0};
  }
};

// Where a k-block starts in its MFMA tile's codes, and a k-tile in its tile pair's scales.
constexpr u32 codes_offset(u32 k_tile, u32 k_block) {
  return (k_tile * kBlocksPerKTile + k_block * kBlocksPerKBlock) * kMfmaTileBlockBytes;
}
constexpr u32 scales_offset(u32 k_tile) { return k_tile * kScaleTileBytes; }

// Clears this lane's scales past the end of a row. The codes there read as zeros, but the padding
// may be NaN, and zero times NaN is NaN.
template <u32 kBlocks>
DEVICE u32 without_padding(u32 scales, u32 k_tile) {
  if constexpr (kBlocks % kBlocksPerKTile == 0) return scales;
  constexpr u32 kFirstKBlock = 0x0000FFFF;
  const u32 block = k_tile * kBlocksPerKTile + lane_block();
  const u32 kept = block + kBlocksPerKBlock < kBlocks ? ~0u : block < kBlocks ? kFirstKBlock : 0;
  // The MFMA misreads a scale that is a constant, and clang 20 would give it one.
  return scales & opaque(kept);
}
