// A call's picks as stage_picks sorts them. Sorted by expert, each that is not skipped gets a row:
//
//     rows:    | expert 0                   | expert 2    | expert 3 ...
//     groups:  | 0            | 1           | 2           | 3        ...
//
// A group is a run of one expert's rows that fits a tile.
#pragma once

#include "ptx/sm80.cuh"

constexpr u32 kSkipped = 0xFFFFFFFF;  // in place of an expert or a row

// The list of groups ends with empty ones.
struct alignas(8) Group {
  u32 first_row;
  Pair rows_and_expert;

  u32 rows() const { return u16(rows_and_expert); }
  u32 expert() const { return rows_and_expert >> 16; }
};

struct SortedPicks {
  u32* token_of_row;
  u32* row_of_pick;
  Group* groups;
  u32* stored_warp_tiles;  // for each group, how many the first product has stored
  u32 most_groups;
  // An expert's rows are divided evenly among its groups, in multiples of step_rows.
  u32 step_rows, most_group_rows;

  u32 token(u32 row) const { return __ldcg(token_of_row + row); }

  Group group(u32 number) const {
    if (number >= most_groups) return {};
    const uint2 words = __ldcg(reinterpret_cast<const uint2*>(groups) + number);
    return {words.x, words.y};
  }
};
