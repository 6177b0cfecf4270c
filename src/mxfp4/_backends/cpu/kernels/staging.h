// Brings a band of activation rows into the form and order in which tiles read them:
//
//   | chunk 0             | chunk 1 ...
//   | row 0 | row 1 | ... |
//
// A row's last chunk may have fewer blocks, but takes as much room.
#pragma once

#include "buffer.h"
#include "operands.h"

template <class Product>
class StagedBand {
 public:
  using Chunk = typename Product::StagedChunk;
  using Stage = decltype(Product::stage);
  using FinishRow = void(const StagedBand&, i64 row);

  static i64 row_bytes(i64 blocks) { return chunks(blocks) * sizeof(Chunk); }

  StagedBand(i64 rows, i64 blocks) : rows_(rows), blocks_(blocks), memory_(rows * chunks(blocks)) {}

  explicit operator bool() const { return bool(memory_); }

  i64 blocks() const { return blocks_; }

  int chunk_blocks(i64 first_block) const {
    return int(min<i64>(Product::kChunkBlocks, blocks_ - first_block));
  }

  Chunk* at(i64 row, i64 first_block) const {
    return memory_.data() + first_block / Product::kChunkBlocks * rows_ + row;
  }

  // False if `stage` was for some chunk.
  bool fill_row(const Activations& x, i64 row, Stage* stage) {
    for (i64 block = 0; block < blocks_; block += Product::kChunkBlocks) {
      if (!stage(x, row, block, chunk_blocks(block), *at(row, block))) return false;
    }
    return true;
  }

 private:
  static i64 chunks(i64 blocks) { return ceil_div(blocks, Product::kChunkBlocks); }

  i64 rows_, blocks_;
  Buffer<Chunk> memory_;
};
