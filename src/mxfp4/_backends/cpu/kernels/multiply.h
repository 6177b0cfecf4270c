// The whole product: for each band of rows, stage the activations and then run the tasks.
#pragma once

#include <optional>
#include <type_traits>

#include "epilogue.h"
#include "float_product.h"
#include "fp8.h"
#include "integer_product.h"
#include "paired_product.h"
#include "plain_weights.h"
#include "schedule.h"
#include "staging.h"
#include "tasks.h"

enum class Outcome { kDone, kOutOfMemory, kOutOfRange };

template <class Product>
void run_task(const MultiplyOperands& operands, const StagedBand<Product>& x, const Task& task,
              PanelRow* task_totals) {
  const Weight& weight = operands.weight;
  const i64 blocks = operands.x.blocks;
  const Patch nothing(weight, blocks, 0, 0, 0);
  const auto patch_at = [&](i64 column, i64 block) {
    return Patch(weight, blocks, column, block, x.chunk_blocks(block));
  };
  const auto patch_after = [&](i64 column, i64 block) {
    if (column + kPanelColumns < task.end_column) return patch_at(column + kPanelColumns, block);
    block += Product::kChunkBlocks;
    if (block < blocks) return patch_at(task.first_column, block);
    return task.end_column < weight.rows ? patch_at(task.end_column, 0) : nothing;
  };

  PatchShuffler<Product::kChunkBlocks> shuffler;
  for (i64 block = 0; block < blocks; block += Product::kChunkBlocks) {
    const int count = x.chunk_blocks(block);
    PanelRow* totals = task_totals;
    for (i64 column = task.first_column; column < task.end_column; column += kPanelColumns) {
      const Patch patch = weight.shuffled ? patch_at(column, block)
                                          : shuffler.shuffle(weight, blocks, column, block, count);
      const Patch next = weight.shuffled ? patch_after(column, block) : nothing;
      std::optional<Epilogue> epilogue;
      if (block + count == blocks)
        epilogue.emplace(operands.out, weight.rows, task.first_row, column);
      // A tile is stored at once, so that its cache misses pass during the next one's arithmetic.
      const auto after_tile = [&](int row, int rows) {
        if (epilogue) epilogue->store(totals, row, rows);
      };
      PatchMultiplier<Product>::multiply(x.at(task.first_row, block), task.rows, patch, next,
                                         totals, block == 0, after_tile);
      totals += task.rows;
    }
  }
}

// The same product for only some rows of x.
inline MultiplyOperands band_of(MultiplyOperands operands, i64 first_row, i64 most_rows) {
  Activations& x = operands.x;
  x.data += first_row * x.row_bytes;
  if (x.scales) x.scales += first_row * x.blocks;
  x.rows = min(most_rows, x.rows - first_row);
  operands.out.data += first_row * operands.weight.rows * float_bytes(operands.out.type);
  return operands;
}

template <class Product>
Outcome multiply_in_bands(const MultiplyOperands& whole, typename StagedBand<Product>::Stage* stage,
                          typename StagedBand<Product>::FinishRow* finish_row = nullptr) {
  const i64 blocks = whole.x.blocks, row_bytes = StagedBand<Product>::row_bytes(blocks);
  const i64 band_rows = even_rows(whole.x.rows, kBandBytes / row_bytes);
  for (i64 first_row = 0; first_row < whole.x.rows; first_row += band_rows) {
    const MultiplyOperands band = band_of(whole, first_row, band_rows);
    const Schedule schedule(band.team, band.x.rows, band.weight.rows, blocks, row_bytes);
    StagedBand<Product> x(band.x.rows, blocks);
    const Buffer<PanelRow> totals(schedule.workers() * schedule.task_totals());
    if (!x || !totals) return Outcome::kOutOfMemory;

    // Both phases share one turn of the pool, since waking it can cost more than a small product.
    Tasks rows(schedule.workers(), band.x.rows), tasks(schedule.workers(), schedule.tasks());
    std::atomic<bool> in_range = true;
    band.team.run(schedule.workers(), [&](int worker) {
      rows.finish(worker, [&](i64 row) {
        if (!x.fill_row(band.x, row, stage)) in_range = false;
        if (finish_row) finish_row(x, row);
      });
      if (!in_range) return;
      PanelRow* own_totals = totals.data() + worker * schedule.task_totals();
      tasks.take(worker, [&](i64 task) { run_task(band, x, schedule[task], own_totals); });
    });
    if (!in_range) return Outcome::kOutOfRange;
  }
  return Outcome::kDone;
}

inline Outcome multiply(const MultiplyOperands& operands) {
  if (operands.mode != Mode::kMxfp4) {
    const auto finish_row = operands.mode == Mode::kFp8 ? round_row_to_fp8 : nullptr;
    return multiply_in_bands<FloatProduct>(operands, FloatProduct::stage, finish_row);
  }
  using Integers = std::conditional_t<kAddersAreIdle, PairedProduct, IntegerProduct>;
  const Outcome outcome = multiply_in_bands<Integers>(operands, Integers::stage);
  if (outcome != Outcome::kOutOfRange) return outcome;
  return multiply_in_bands<FloatProduct>(operands, FloatProduct::stage_quantized);
}
