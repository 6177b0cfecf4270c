// Packs a slab (as many rows of activations as fit the scratch memory), or a team's part of one,
// for the microkernel:
//
//   | k-tile 0            | k-tile 1 ...
//   | row 0 | row 1 | ... |
//
// A row's last k-tile may have fewer blocks, but takes as much room.
#pragma once

#include "operands.h"
#include "products/tiles.h"
#include "schedule/buffer.h"

// How a product ended. It is out of range if the microkernel cannot represent some row.
enum class Outcome { kDone, kOutOfMemory, kOutOfRange };

template <class Product>
class StagedSlab;

// What turns a row of activations into the microkernel's operands.
template <class Product>
struct Staging {
  decltype(Product::stage)* stage;  // one k-tile
  void (*finish_row)(const StagedSlab<Product>&, i64 row) = nullptr;
};

template <class Product>
class StagedSlab {
 public:
  using KTile = typename Product::StagedKTile;

  static i64 row_bytes(i64 blocks) { return k_tiles(blocks) * sizeof(KTile); }

  StagedSlab(i64 rows, i64 blocks)
      : rows_(rows),
        blocks_(blocks),
        memory_(rows * k_tiles(blocks) + Microkernel<Product>::kRowsReadPastEnd) {}

  explicit operator bool() const { return bool(memory_); }

  i64 blocks() const { return blocks_; }

  int blocks_in_k_tile(i64 first_block) const {
    return int(min<i64>(Product::kBlocksPerKTile, blocks_ - first_block));
  }

  KTile* at(i64 row, i64 first_block) const {
    return memory_.data() + first_block / Product::kBlocksPerKTile * rows_ + row;
  }

  // False if `stage` returned false for any k-tile.
  bool fill_row(const Activations& x, i64 row, const Staging<Product>& staging) {
    for (i64 block = 0; block < blocks_; block += Product::kBlocksPerKTile) {
      if (!staging.stage(x, row, block, blocks_in_k_tile(block), *at(row, block))) return false;
    }
    if (staging.finish_row) staging.finish_row(*this, row);
    return true;
  }

 private:
  static i64 k_tiles(i64 blocks) { return ceil_div(blocks, Product::kBlocksPerKTile); }

  i64 rows_, blocks_;
  Buffer<KTile> memory_;
};
