// One task of a product, on rows that are already staged.
#pragma once

#include <optional>

#include "products/epilogue.h"
#include "products/staging.h"
#include "schedule/schedule.h"
#include "weights/plain_weights.h"

template <class Product>
void run_task(const MultiplyOperands& operands, const StagedSlab<Product>& x, const Task& task,
              const Microkernel<Product>& microkernel, TileRow* task_totals) {
  const Weight& weight = operands.weight;
  const i64 blocks = operands.x.blocks;
  const WeightTile nothing(weight, blocks, 0, 0, 0);
  const auto tile_at = [&](i64 column, i64 block) {
    return WeightTile(weight, blocks, column, block, x.blocks_in_k_tile(block));
  };
  const auto tile_after = [&](i64 column, i64 block) {
    if (column + kTileColumns < task.end_column) return tile_at(column + kTileColumns, block);
    block += Product::kBlocksPerKTile;
    if (block < blocks) return tile_at(task.first_column, block);
    return task.end_column < weight.rows ? tile_at(task.end_column, 0) : nothing;
  };

  WeightTileShuffler<Product::kBlocksPerKTile> shuffler;
  for (i64 block = 0; block < blocks; block += Product::kBlocksPerKTile) {
    const int count = x.blocks_in_k_tile(block);
    TileRow* totals = task_totals;
    for (i64 column = task.first_column; column < task.end_column; column += kTileColumns) {
      const WeightTile weight_tile = weight.shuffled
                                         ? tile_at(column, block)
                                         : shuffler.shuffle(weight, blocks, column, block, count);
      const WeightTile next = weight.shuffled ? tile_after(column, block) : nothing;
      std::optional<Epilogue> epilogue;
      if (block + count == blocks)
        epilogue.emplace(operands.out, weight.rows, task.first_row, column);
      // A tile is stored at once, so that its cache misses pass during the next one's arithmetic.
      const auto after_tile = [&](int row, int rows) {
        if (epilogue) epilogue->store(totals, row, rows);
      };
      microkernel.multiply(x.at(task.first_row, block), task.rows, weight_tile, next, totals,
                           block == 0, after_tile);
      totals += task.rows;
    }
  }
}
