// The tile scheduler: which output tile a workgroup takes.
//
// The chip deals workgroups to its eight dies in turn, and each die has its own L2. So each die is
// given one unbroken run of an order that goes down a raster group of a few tile rows and then
// across, so that neighbours share operands:
//
//                  columns
//          rows    0  3  6  9        raster group 0, with kGroupRows = 3
//                  1  4  7 10
//                  2  5  8 11
//                 12 14 16 18        raster group 1
//                 13 15 17 19
//
// Only speed depends on how workgroups are really dealt.
#pragma once

#include "builtins.hpp"

constexpr u32 kDies = 8;

struct Tile {
  u32 row, column;
};

template <u32 kColumns, u32 kGroupRows>
DEVICE Tile tile_of_workgroup(u32 rows) {
  const u32 tiles = rows * kColumns, die = workgroup_index() % kDies;
  const u32 die_start = die * (tiles / kDies) + min(die, tiles % kDies);
  const u32 position = die_start + workgroup_index() / kDies;

  const u32 first_row = position / (kGroupRows * kColumns) * kGroupRows;
  const u32 in_group = position % (kGroupRows * kColumns);
  // A division by a constant is far cheaper, and only the last raster group can be short.
  if (kGroupRows == 1 || first_row + kGroupRows <= rows) {
    return {first_row + in_group % kGroupRows, in_group / kGroupRows};
  }
  const u32 group_rows = rows - first_row;
  return {first_row + in_group % group_rows, in_group / group_rows};
}
