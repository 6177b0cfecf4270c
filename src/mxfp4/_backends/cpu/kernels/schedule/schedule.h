// Cuts a product into tasks that fit the caches, for products that are too large for teams.h. No
// choice here or there changes a bit of the result.
//
//              columns
//            +--------+--------+---
//     rows   | task 0 | task 1 | ...
//            +--------+--------+---
//     rows   |  ...   |        |
//
// For each k-tile, a task takes its column tiles in turn. The decoded weights stay in L1 while the
// rows pass them, and the rows' k-tile and the totals stay in L2.
#pragma once

#include "weights/weights.h"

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

// The size of the fewest equal parts, of at most about `most` rows, in whole register tiles.
constexpr i64 even_rows(i64 rows, i64 most, int tile_rows) {
  return round_up(ceil_div(rows, ceil_div(rows, max<i64>(most, 1))), tile_rows);
}

// For `products` of one shape.
inline int workers_for(const ThreadPool& pool, i64 m, i64 n, i64 blocks, int products = 1) {
  const double block_products = double(m + kDecodingRows) * round_up(n, kTileColumns) * blocks;
  return pool.workers_for(products * block_products, kLeastBlockProducts);
}

struct Task {
  i64 first_row, first_column, end_column;
  int rows;
};

class Schedule {
 public:
  Schedule(int workers, i64 m, i64 n, i64 staged_row_bytes, int tile_rows) : m_(m), n_(n) {
    const i64 wanted = workers > 1 ? workers * kTasksPerWorker : 1;
    rows_ = even_rows(m, kMostTaskRows, tile_rows);
    const bool resident = m <= kTileRows || min(m, rows_) * staged_row_bytes <= kResidentBytes;
    columns_ = resident ? kTileColumns : kWideTaskColumns;
    while (tasks() < wanted && columns_ > kTileColumns) columns_ /= 2;
    while (tasks() < wanted && rows_ > tile_rows) rows_ = round_up(rows_ / 2, tile_rows);
  }

  i64 tasks() const { return ceil_div(m_, rows_) * ceil_div(n_, columns_); }
  // How many TileRow totals a task needs.
  i64 task_totals() const { return rows_ * columns_ / kTileColumns; }

  Task operator[](i64 index) const {
    const i64 across = ceil_div(n_, columns_);
    const i64 row = index / across * rows_, column = index % across * columns_;
    return {row, column, min(n_, column + columns_), int(min(rows_, m_ - row))};
  }

 private:
  i64 m_, n_, rows_, columns_;
};
