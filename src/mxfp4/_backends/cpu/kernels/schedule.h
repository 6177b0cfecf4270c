// Cuts a product into tasks that fit the caches. No choice here changes a bit of the result.
//
//              columns
//            +--------+--------+---
//     rows   | task 0 | task 1 | ...
//            +--------+--------+---
//     rows   |  ...   |        |
//
// For each k-tile, a task takes its column tiles in turn. The decoded weights stay in L1 while the
// rows pass them, and the rows' k-tile and the totals stay in L2.
//
// If its staged rows fit L2, each row of tasks goes to a team of workers. See slabs.h.
#pragma once

#include "weights.h"

// The staged activations of a slab. This bounds the memory that a call needs.
constexpr i64 kSlabBytes = 8 << 20;
// Enough that decoding a weight tile costs little beside multiplying by it.
constexpr i64 kMostTaskRows = 288;
// Rows that take no more than this stay in L2 from one task to the next. Larger ones come from
// further away, so a task uses each k-tile for several column tiles.
constexpr i64 kResidentBytes = 256 << 10;
constexpr i64 kWideTaskColumns = 128;
// Fewer products of two blocks than this are not worth a thread of their own. Decoding the weights
// costs about as much as two more rows.
constexpr i64 kLeastBlockProducts = 32768;
constexpr i64 kDecodingRows = 2;
constexpr i64 kTasksPerWorker = 4;
// A team's staged rows may take this much of each worker's L2. If that is only a few of many rows,
// the teams would spend too long decoding the same weights.
constexpr i64 kTeamBytes = 1 << 20;
constexpr i64 kLeastTeamRoom = 128;
// The time to stage a block and to decode one, where AMX multiplies a block by a block in 1.
constexpr i64 kStagingCost = 200, kDecodingCost = 40;

// The size of the fewest equal parts, of at most about `most` rows, in whole register tiles.
constexpr i64 even_rows(i64 rows, i64 most, int tile_rows) {
  return round_up(ceil_div(rows, ceil_div(rows, max<i64>(most, 1))), tile_rows);
}

struct Task {
  i64 first_row, first_column, end_column;
  int rows;
};

class Schedule {
 public:
  Schedule(const ThreadPool& pool, i64 m, i64 n, i64 blocks, i64 staged_row_bytes, int tile_rows,
           bool may_have_teams)
      : m_(m), n_(n) {
    const double block_products = double(m + kDecodingRows) * round_up(n, kTileColumns) * blocks;
    workers_ = pool.workers_for(block_products, kLeastBlockProducts);
    const i64 team_room = min(kTeamBytes / staged_row_bytes, kMostTaskRows);
    if (may_have_teams && team_room >= min(m, kLeastTeamRoom)) {
      rows_ = rows_of_team(team_room, tile_rows);
      has_teams_ = rows_ > 0;
      if (has_teams_) return;
    }
    const i64 wanted = workers_ > 1 ? workers_ * kTasksPerWorker : 1;
    rows_ = even_rows(m, kMostTaskRows, tile_rows);
    const bool resident = m <= kTileRows || min(m, rows_) * staged_row_bytes <= kResidentBytes;
    columns_ = resident ? kTileColumns : kWideTaskColumns;
    while (tasks() < wanted && columns_ > kTileColumns) columns_ /= 2;
    while (tasks() < wanted && rows_ > tile_rows) rows_ = round_up(rows_ / 2, tile_rows);
  }

  int workers() const { return workers_; }
  bool has_teams() const { return has_teams_; }
  i64 tasks_down() const { return ceil_div(m_, rows_); }
  i64 tasks_across() const { return ceil_div(n_, columns_); }
  i64 tasks() const { return tasks_down() * tasks_across(); }
  i64 task_rows() const { return rows_; }
  // How many TileRow totals a task needs.
  i64 task_totals() const { return rows_ * columns_ / kTileColumns; }

  Task operator[](i64 index) const {
    const i64 across = tasks_across();
    const i64 row = index / across * rows_, column = index % across * columns_;
    return {row, column, min(n_, column + columns_), int(min(rows_, m_ - row))};
  }

 private:
  // More teams stage less each, but each decodes all the weights. Returns the rows with which the
  // slowest worker is done soonest, or 0 if even teams of one would have more than `most_rows`.
  i64 rows_of_team(i64 most_rows, int tile_rows) const {
    i64 best_rows = 0, least_cost = 0;
    for (i64 teams = 1; teams <= min<i64>(workers_, ceil_div(m_, tile_rows)); ++teams) {
      const i64 rows = min(m_, round_up(ceil_div(m_, teams), tile_rows));
      const i64 columns = round_up(ceil_div(n_, workers_ / teams), kTileColumns);
      const i64 cost = rows * kStagingCost + columns * (kDecodingCost + rows);
      if (rows > most_rows || (best_rows && cost >= least_cost)) continue;
      best_rows = rows;
      least_cost = cost;
    }
    return best_rows;
  }

  i64 m_, n_, rows_, columns_ = kTileColumns;
  int workers_;
  bool has_teams_ = false;
};
