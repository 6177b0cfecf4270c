// Runs products side by side, each with a team of workers. They may be the rows of one larger
// product, or experts:
//
//                  column tiles, a task each
//                +---------------+---------------+
//     product 0  | worker 0      | worker 1      |
//                +---------------+---------------+
//     product 1  | worker 2      | worker 3      |
//                +---------------+---------------+
//
// Each worker stages its own copy of the rows, so nobody waits. Sharing one copy is slower, since
// each line must leave every cache to be written, and then be fetched by each again.
#pragma once

#include "schedule/run_task.h"
#include "schedule/tasks.h"

// The products differ only in their addresses, except that the last may have fewer rows.
struct Products {
  const MultiplyOperands* each;
  int count;
};

// How much of its L2 a worker's copy may take.
constexpr i64 kTeamBytes = 1 << 20;
// With room for fewer of a product's rows, too many teams would each decode all the weights.
constexpr i64 kLeastTeamRoom = 128;
// The cost of staging a block and of decoding one, in units of one block-by-block product on AMX.
constexpr i64 kStagingCost = 200, kDecodingCost = 40;

// How many rows of one product to give each team, so that the slowest worker is done soonest. It is
// 0 if they do not fit.
inline i64 rows_of_team(int workers, i64 m, i64 n, i64 staged_row_bytes, int tile_rows) {
  const i64 room = min(kTeamBytes / staged_row_bytes, kMostTaskRows);
  if (room < min(m, kLeastTeamRoom)) return 0;
  i64 best_rows = 0, least_cost = 0;
  for (i64 teams = 1; teams <= min<i64>(workers, ceil_div(m, tile_rows)); ++teams) {
    const i64 rows = min(m, round_up(ceil_div(m, teams), tile_rows));
    const i64 columns = round_up(ceil_div(n, workers / teams), kTileColumns);
    const i64 cost = rows * kStagingCost + columns * (kDecodingCost + rows);
    if (rows <= room && (!best_rows || cost < least_cost)) {
      best_rows = rows;
      least_cost = cost;
    }
  }
  return best_rows;
}

// There must be a worker for each product.
template <class Product>
Outcome multiply_in_teams(Products products, int workers, const Staging<Product>& staging) {
  constexpr int kRowsBetweenLooks = 16;
  const MultiplyOperands& first = products.each[0];
  const i64 n = first.weight.rows;
  Tasks tasks(workers, ceil_div(n, kTileColumns), products.count);
  std::atomic<Outcome> outcome = Outcome::kDone;
  first.pool.run(workers, [&](int worker) {
    // The worker allocates, so that it tends to get memory that is in its own cache.
    StagedSlab<Product> x(first.x.rows, first.x.blocks);
    const Buffer<TileRow> totals(first.x.rows);
    if (!x || !totals) return outcome.store(Outcome::kOutOfMemory);
    const Microkernel<Product> microkernel(first.x.rows);

    for (int i = 0; i < products.count && outcome == Outcome::kDone; ++i) {
      const int team = (tasks.team_of(worker) + i) % products.count;
      const MultiplyOperands& operands = products.each[team];
      const int rows = int(operands.x.rows);
      for (int row = 0; row < rows; ++row) {
        // The team may finish before this worker is ready to help, and must not wait for it.
        if (row % kRowsBetweenLooks == 0 && !tasks.has_left(worker, team)) break;
        if (!x.fill_row(operands.x, row, staging)) return outcome.store(Outcome::kOutOfRange);
      }
      const auto run = [&](i64 column_tile) {
        const i64 column = column_tile * kTileColumns;
        run_task(operands, x, {0, column, min(n, column + kTileColumns), rows}, microkernel,
                 totals.data());
      };
      tasks.take(worker, run, team);
    }
  });
  return outcome;
}
