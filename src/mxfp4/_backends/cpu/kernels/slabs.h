// Runs one kind of product: for each slab of rows, stages the activations and then runs the tasks.
#pragma once

#include <optional>

#include "epilogue.h"
#include "plain_weights.h"
#include "quantize.h"
#include "schedule.h"
#include "staging.h"
#include "tasks.h"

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

// The workers stage the slab together, and all read that one copy.
template <class Product>
Outcome multiply_together(const MultiplyOperands& slab, const Schedule& schedule,
                          const Staging<Product>& staging) {
  StagedSlab<Product> x(slab.x.rows, slab.x.blocks);
  const Buffer<TileRow> totals(schedule.workers() * schedule.task_totals());
  if (!x || !totals) return Outcome::kOutOfMemory;

  // Both phases share one turn of the pool, since waking it can cost more than a small product.
  Tasks rows(schedule.workers(), slab.x.rows), tasks(schedule.workers(), schedule.tasks());
  std::atomic<bool> in_range = true;
  slab.pool.run(schedule.workers(), [&](int worker) {
    rows.finish(worker, [&](i64 row) {
      if (!x.fill_row(slab.x, row, staging)) in_range = false;
    });
    if (!in_range) return;
    TileRow* own_totals = totals.data() + worker * schedule.task_totals();
    const Microkernel<Product> microkernel(slab.x.rows);
    tasks.take(worker,
               [&](i64 task) { run_task(slab, x, schedule[task], microkernel, own_totals); });
  });
  return in_range ? Outcome::kDone : Outcome::kOutOfRange;
}

// Each worker stages its own copy of its team's rows. With many cores that is quicker than sharing:
// a shared line must be taken out of every cache to be written, and then be fetched by each again.
template <class Product>
Outcome multiply_in_teams(const MultiplyOperands& slab, const Schedule& schedule,
                          const Staging<Product>& staging) {
  constexpr int kRowsBetweenLooks = 16;
  const int teams = int(schedule.tasks_down());
  Tasks tasks(schedule.workers(), schedule.tasks_across(), teams);
  std::atomic<Outcome> outcome = Outcome::kDone;
  slab.pool.run(schedule.workers(), [&](int worker) {
    // The worker allocates, so that it tends to get memory that is in its own cache.
    StagedSlab<Product> x(schedule.task_rows(), slab.x.blocks);
    const Buffer<TileRow> totals(schedule.task_totals());
    if (!x || !totals) return outcome.store(Outcome::kOutOfMemory);
    const Microkernel<Product> microkernel(slab.x.rows);

    for (int i = 0; i < teams && outcome == Outcome::kDone; ++i) {
      const int team = (tasks.team_of(worker) + i) % teams;
      const i64 first_task = team * schedule.tasks_across();
      const Task first = schedule[first_task];
      x.start_at(first.first_row);
      for (int row = 0; row < first.rows; ++row) {
        // The team may finish before this worker is ready to help, and must not wait for it.
        if (row % kRowsBetweenLooks == 0 && !tasks.has_left(worker, team)) break;
        if (!x.fill_row(slab.x, first.first_row + row, staging)) {
          return outcome.store(Outcome::kOutOfRange);
        }
      }
      const auto run = [&](i64 task) {
        run_task(slab, x, schedule[first_task + task], microkernel, totals.data());
      };
      tasks.take(worker, run, team);
    }
  });
  return outcome;
}

// To quantise or rotate more blocks than this in every worker costs more than sharing them does.
constexpr i64 kMostRepeatedBlocks = 1024;

template <class Product>
Outcome multiply_slab(MultiplyOperands slab, const Staging<Product>& staging) {
  Activations& x = slab.x;
  const bool quantizes = slab.mode == Mode::kMxfp4 && x.type != Type::kMxfp4;
  const bool may_have_teams = quantizes || !x.rotate || x.rows * x.blocks <= kMostRepeatedBlocks;
  const Schedule schedule(slab.pool, x.rows, slab.weight.rows, x.blocks,
                          StagedSlab<Product>::row_bytes(x.blocks), Microkernel<Product>::kMostRows,
                          may_have_teams);
  if (!schedule.has_teams()) return multiply_together(slab, schedule, staging);
  if (!quantizes || schedule.task_rows() * x.blocks <= kMostRepeatedBlocks) {
    return multiply_in_teams(slab, schedule, staging);
  }
  // Codes are a fraction of the staged rows' size, so they are cheap to share.
  const Buffer<u8> codes(x.rows * x.blocks * kBlockBytes), scales(x.rows * x.blocks);
  if (!codes || !scales) return Outcome::kOutOfMemory;
  quantize({slab.pool, x, codes.data(), scales.data()});
  x = {codes.data(), scales.data(), x.blocks * kBlockBytes, x.rows, x.blocks, Type::kMxfp4, 0,
       false};
  return multiply_in_teams(slab, schedule, staging);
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
Outcome multiply_in_slabs(const MultiplyOperands& whole, const Staging<Product>& staging) {
  const i64 most_rows = kSlabBytes / StagedSlab<Product>::row_bytes(whole.x.blocks);
  const i64 slab_rows = even_rows(whole.x.rows, most_rows, Microkernel<Product>::kMostRows);
  for (i64 first_row = 0; first_row < whole.x.rows; first_row += slab_rows) {
    const Outcome outcome = multiply_slab(slab_of(whole, first_row, slab_rows), staging);
    if (outcome != Outcome::kDone) return outcome;
  }
  return Outcome::kDone;
}
