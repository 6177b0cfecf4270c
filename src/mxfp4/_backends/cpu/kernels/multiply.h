// The whole product: for each slab of rows, stage the activations and then run the tasks.
#pragma once

#include <optional>
#include <type_traits>

#include "epilogue.h"
#include "float_product.h"
#include "float_row_product.h"
#include "fp8.h"
#include "integer_product.h"
#include "paired_product.h"
#include "plain_weights.h"
#include "schedule.h"
#include "staging.h"
#include "tasks.h"

#if defined(HAS_AMX_PRODUCT)
#include "amx_row_product.h"
using BestBf16Product = AmxProduct;
using BestBf16RowProduct = AmxRowProduct;
#elif defined(HAS_BF16_PRODUCT)
#include "bf16_product.h"
using BestBf16Product = Bf16Product;
using BestBf16RowProduct = Bf16Product;
#endif

enum class Outcome { kDone, kOutOfMemory, kOutOfRange };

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

// The same product for only some rows of x.
inline MultiplyOperands slab_of(MultiplyOperands operands, i64 first_row, i64 most_rows) {
  Activations& x = operands.x;
  x.data += first_row * x.row_bytes;
  if (x.scales) x.scales += first_row * x.blocks;
  x.rows = min(most_rows, x.rows - first_row);
  operands.out.data += first_row * operands.weight.rows * float_bytes(operands.out.type);
  return operands;
}

template <class Product>
Outcome multiply_in_slabs(const MultiplyOperands& whole, typename StagedSlab<Product>::Stage* stage,
                          typename StagedSlab<Product>::FinishRow* finish_row = nullptr) {
  const i64 blocks = whole.x.blocks, row_bytes = StagedSlab<Product>::row_bytes(blocks);
  constexpr int kRows = Microkernel<Product>::kMostRows;
  const i64 slab_rows = even_rows(whole.x.rows, kSlabBytes / row_bytes, kRows);
  for (i64 first_row = 0; first_row < whole.x.rows; first_row += slab_rows) {
    const MultiplyOperands slab = slab_of(whole, first_row, slab_rows);
    const Schedule schedule(slab.pool, slab.x.rows, slab.weight.rows, blocks, row_bytes, kRows);
    StagedSlab<Product> x(slab.x.rows, blocks, Microkernel<Product>::kRowsReadPastEnd);
    const Buffer<TileRow> totals(schedule.workers() * schedule.task_totals());
    if (!x || !totals) return Outcome::kOutOfMemory;

    // Both phases share one turn of the pool, since waking it can cost more than a small product.
    Tasks rows(schedule.workers(), slab.x.rows), tasks(schedule.workers(), schedule.tasks());
    std::atomic<bool> in_range = true;
    slab.pool.run(schedule.workers(), [&](int worker) {
      rows.finish(worker, [&](i64 row) {
        if (!x.fill_row(slab.x, row, stage)) {
          in_range = false;
        } else if (finish_row) {
          finish_row(x, row);
        }
      });
      if (!in_range) return;
      TileRow* own_totals = totals.data() + worker * schedule.task_totals();
      const Microkernel<Product> microkernel(slab.x.rows);
      tasks.take(worker,
                 [&](i64 task) { run_task(slab, x, schedule[task], microkernel, own_totals); });
    });
    if (!in_range) return Outcome::kOutOfRange;
  }
  return Outcome::kDone;
}

// W4A16 or W4A8.
template <class Product>
Outcome multiply_floats(const MultiplyOperands& operands) {
  const auto finish_row = operands.mode == Mode::kFp8 ? round_row_to_fp8<Product> : nullptr;
  return multiply_in_slabs<Product>(operands, Product::stage, finish_row);
}

inline Outcome multiply(const MultiplyOperands& operands) {
  if (operands.mode != Mode::kMxfp4) {
#ifdef HAS_BF16_PRODUCT
    if (operands.x.type == Type::kBf16) {
      const Outcome outcome = operands.x.rows == 1 ? multiply_floats<BestBf16RowProduct>(operands)
                                                   : multiply_floats<BestBf16Product>(operands);
      if (outcome != Outcome::kOutOfRange) return outcome;
    }
#endif
    if (operands.x.rows == 1) {
      const Outcome outcome = multiply_floats<FloatRowProduct>(operands);
      if (outcome != Outcome::kOutOfRange) return outcome;
    }
    return multiply_floats<FloatProduct>(operands);
  }
#ifdef HAS_AMX_PRODUCT
  if (operands.x.rows >= AmxProduct::kLeastQuantizedRows) {
    const Outcome outcome = multiply_in_slabs<AmxProduct>(operands, AmxProduct::stage_quantized);
    if (outcome != Outcome::kOutOfRange) return outcome;
  }
#endif
  using Integers = std::conditional_t<kAddersAreIdle, PairedProduct, IntegerProduct>;
  const Outcome outcome = multiply_in_slabs<Integers>(operands, Integers::stage);
  if (outcome != Outcome::kOutOfRange) return outcome;
  return multiply_in_slabs<FloatProduct>(operands, FloatProduct::stage_quantized);
}
