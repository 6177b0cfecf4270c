// What the backward pass's kernels share. No size is compiled in, so they serve every weight.
//
// The sum runs over the weight's features, a *step* of 64 at a time. stage_gradient writes the
// gradient in bf16, sorted by expert, so that a group's share of a step is one copy:
//
//     | step 0: row 0, 1, ... | step 1: row 0, 1, ... | ...     128 bytes each
//
// A row's slots lie under the 128-byte swizzle, counted from its group's first row. Features past
// the last are zeros.
#pragma once

#include "experts/groups.cuh"
#include "sm90/wgmma.cuh"

constexpr int kStepFeatures = kSubtileRowBytes / 2;
constexpr int kMostGroupRows = 128;

struct BackwardOperands {
  const u8* gradient;
  u8* staged;
  Weights weights;
  u8* out;  // with several splits, float32 [splits, rows, K]
  // A dense call has no lists. Its groups are runs of most_group_rows.
  SortedPicks sorted;
  u32 rows, features, blocks, splits;

  u32 steps() const { return ceil_div(features, kStepFeatures); }

  Group group(u32 number) const {
    if (sorted.groups) return sorted.group(number);
    const u32 first = min(number * sorted.most_group_rows, rows);
    return {first, min(rows - first, sorted.most_group_rows)};
  }

  // The row of the gradient, and of the output, that a sorted row stands for.
  u32 unsorted(u32 row) const { return sorted.groups ? sorted.token(row) : row; }

  u8* staged_row(u32 step, u32 row) const {
    return staged + (u64(step) * rows + row) * kSubtileRowBytes;
  }
};
