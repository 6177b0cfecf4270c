// Which rows a workgroup multiplies, and by which expert. This is all that differs between dense
// products and experts in the main loops.
#pragma once

#include "picks.hpp"
#include "tile_order.hpp"

enum class Rows {
  kDense,        // consecutive tokens
  kSorted,       // a tile from sort_picks.hip: picks that share an expert
  kOnePick,      // a single pick, where there are too few to sort
  kTokensPicks,  // all of one token's picks, which follow each other along K and are summed
};

constexpr Rows kRows = Rows::ROWS;

template <u32 kTokens, u32 kColumns>
struct RowTile {
  u32 first, count;  // of tokens, of slots among the sorted picks, or of picks
  u32 column, expert = 0;

  // A sorted tile's count is 0 if the routing leaves this workgroup nothing to do.
  DEVICE explicit RowTile(const Operands& operands) {
    const Picks& picks = operands.picks;
    if constexpr (kRows == Rows::kDense) {
      const u32 tokens = operands.x.tokens;
      const Tile tile = tile_of_workgroup<kColumns, RASTER_GROUP>(ceil_div(tokens, kTokens));
      first = tile.row * kTokens, count = min(kTokens, tokens - first), column = tile.column;
    } else if constexpr (kRows == Rows::kSorted) {
      const u32 tiles = uniform_load(picks.tiles);
      first = count = column = 0;
      if (workgroup_index() >= tiles * kColumns) return;
      const Tile tile = tile_of_workgroup<kColumns, RASTER_GROUP>(tiles);
      const SortedTile sorted(picks, tile.row);
      first = tile.row * kTokens, count = sorted.count, column = tile.column;
      expert = sorted.expert;
    } else {
      first = workgroup_index() / kColumns, count = 1, column = workgroup_index() % kColumns;
      if constexpr (kRows == Rows::kOnePick) expert = uniform_expert_of(picks, first);
    }
  }

  // For a row past `count`, it is any row at all.
  DEVICE u32 out_row(const Picks& picks, u32 row) const {
    return kRows == Rows::kSorted ? picks.sorted_picks[first + row] : first + row;
  }
};
