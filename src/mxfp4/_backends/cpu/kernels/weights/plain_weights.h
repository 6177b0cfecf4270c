// Reads weights in the plain layout, by shuffling a weight tile at a time.
#pragma once

#include "weights/weights.h"

template <int kMostBlocks>
class WeightTileShuffler {
 public:
  // The result is valid until the next call.
  WeightTile shuffle(const Weight& plain, i64 row_blocks, i64 column, i64 first_block, int blocks) {
    const int rows = int(min<i64>(kTileColumns, plain.rows - column));
    const i64 ahead = blocks_to_next_tile(plain, row_blocks, column, first_block, blocks);
    if (rows < kTileColumns) std::memset(codes_, 0, sizeof codes_);
    std::memset(scales_, 0, sizeof scales_);
    for (int row = 0; row < rows; ++row) {
      const i64 first = (column + row) * row_blocks + first_block;
      u8* codes = codes_ + codes_of_row(row, blocks);
      u8* scales = scales_ + scale_word_of_row(row, blocks) + scale_byte_of_row(row);
      const u8 *own_codes = plain.codes + first * kBlockBytes, *own_scales = plain.scales + first;
      UNROLL for (int block = 0; block < kMostBlocks; ++block) {
        if (block == blocks) break;
        const u8* from = own_codes + block * kBlockBytes;
        // A column tile has more rows than the hardware prefetcher can track.
        if (block % kLineBlocks == 0) prefetch<kL2>(from + ahead * kBlockBytes);
        std::memcpy(codes + block * kCodeTileBytes, from, kBlockBytes);
        scales[scale_word_of_block(block) + scale_byte_of_block(block)] = own_scales[block];
      }
    }
    return {Weight{codes_, scales_, rows, true}, blocks, 0, 0, blocks};
  }

 private:
  // To the next whole weight tile along the rows, or else below. Zero if there is neither.
  static i64 blocks_to_next_tile(const Weight& plain, i64 row_blocks, i64 column, i64 first_block,
                                 int blocks) {
    if (first_block + 2 * blocks <= row_blocks) return blocks;
    return column + 2 * kTileColumns <= plain.rows ? kTileColumns * row_blocks - first_block : 0;
  }

  static constexpr int kCodeBytes =
      round_up(kTileColumns, kCodeTileRows) * kMostBlocks * kBlockBytes;
  alignas(kCacheLineBytes) u8 codes_[kCodeBytes];
  alignas(kCacheLineBytes) u8 scales_[ceil_div(kMostBlocks, kScaleTileBlocks) * kScaleTileBytes];
};
