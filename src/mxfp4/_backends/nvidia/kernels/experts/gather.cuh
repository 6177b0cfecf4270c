// Gathers the activations of one expert's group of tokens into a pipeline stage in shared memory. A
// staged row is a tile of one token (see tiles.cuh) for each k-block, without its token scale and
// so far unswizzled:
//
//     | k-block 0: subtile 0, 1 | k-block 1: subtile 0, 1 | ...
//
// Eight lanes copy a row's slots, so that two warps copy a fragment's rows at once:
//
//                | lanes 0 to 7 | 8 to 15 | 16 to 23 | 24 to 31 |
//     warp 0     | row 0        | 1       | 2        | 3        |
//     warp 1     | row 4        | 5       | 6        | 7        |
#pragma once

#include "activations/scratch.cuh"
#include "experts/routing.cuh"

constexpr int kStagedRowBytes = kNumKBlocks * kRowBytes;

struct StagedRows {
  u8* values;
  float* token_scales;  // for E4M3 alone
};

// With kInOrder, the staged rows are in sorted order. Otherwise they are tokens, and each warp
// keeps its rows' token indices (`numbers`) in shared memory, so that one load serves four
// fragments:
//
//     | rows 0, 8, 16, 24 | rows 1, 9, 17, 25 | ... | rows 32, 40, 48, 56 | ...
template <int kTokens, int kWidthStep, bool kInOrder>
class RowGather {
  static constexpr int kLoadFragments = sizeof(uint4) / sizeof(u32);
  static constexpr int kLoadRows = kLoadFragments * kFragmentTokens;

 public:
  static constexpr int kWarps = 2;
  static constexpr int kBytes = round_up(kTokens, kLoadRows) * sizeof(u32);

  // The whole warp must call, and it waits for nothing but the tokens' numbers.
  RowGather(const StagedRows& staged, const SortedPicks& sorted, Group group, Shared memory,
            u32 warp)
      : staged_(staged),
        group_(group),
        numbers_(memory + warp * (kBytes / kWarps)),
        first_row_(warp * kFragmentRows),
        from_(staged.values + slot() * kSlotBytes) {
    if constexpr (kInOrder) {
      from_ += u64(group.first_row + own_row()) * kStagedRowBytes;
    } else {
      __syncwarp();
#pragma unroll
      for (int first = 0; first < kEntries; first += kWarpSize) {
        const u32 entry = first + lane_index(), row = row_of(entry);
        const u32 token = row < group.rows() ? sorted.token(group.first_row + row) : kSkipped;
        if (entry < kEntries) number(entry) = token;
      }
      __syncwarp();
    }
  }

  // Copies the next k-block, and writes zeros for the rest of the tile's width.
  void copy_values(Shared tile) {
    const Shared to = tile + own_row() * kSubtileRowBytes + (slot() ^ own_row()) * kSlotBytes;
    // Shared-memory loads are slow while the tensor cores read it too, so each is issued a step
    // ahead.
    uint4 ahead = load_numbers(0);
    u32 tokens[kLoadFragments];
#pragma unroll
    for (int row = 0; row < kTokens; row += kFragmentTokens) {
      if (row > 0 && row % kWidthStep == 0 && row >= group_.rows()) break;
      if (row % kLoadRows == 0) {
        tokens[0] = ahead.x, tokens[1] = ahead.y, tokens[2] = ahead.z, tokens[3] = ahead.w;
        if (row + kLoadRows < kTokens) ahead = load_numbers(row / kLoadRows + 1);
      }
      const u32 source = kInOrder ? row : tokens[row % kLoadRows / kFragmentTokens];
      const bool exists = kInOrder ? row < int(group_.rows() - own_row()) : source != kSkipped;
#pragma unroll
      for (int subtile = 0; subtile < kSubtiles; ++subtile) {
        copy_async_or_zero(to + subtile_bytes(subtile * kTokens + row),
                           from_ + u64(source) * kStagedRowBytes + subtile * kSubtileRowBytes,
                           exists);
      }
    }
    from_ += kRowBytes;
  }

  void copy_token_scales(Shared tile) const {
#pragma unroll 1
    for (u32 entry = lane_index(); entry < kEntries; entry += kWarpSize) {
      const u32 row = row_of(entry), source = kInOrder ? group_.first_row + row : number(entry);
      if (row >= kTokens) continue;
      copy_word_async_or_zero(tile + subtile_bytes(kTokens) + token_scale_offset(kTokens, row),
                              staged_.token_scales + source, row < group_.rows());
    }
  }

 private:
  static constexpr int kEntries = kBytes / sizeof(u32) / kWarps;
  static constexpr int kFragmentRows = kFragmentTokens / kWarps;  // of one warp

  static u32 slot() { return lane_index() % kSubtileSlots; }
  u32 own_row() const { return first_row_ + lane_index() / kSubtileSlots; }

  u32 row_of(u32 entry) const {
    return entry / (kLoadRows / kWarps) * kLoadRows + entry % kLoadFragments * kFragmentTokens +
           first_row_ + entry / kLoadFragments % kFragmentRows;
  }

  u32& number(u32 entry) const { return shared_at<u32>(numbers_ + entry * sizeof(u32)); }

  uint4 load_numbers(int step) const {
    if (kInOrder) return {};
    const u32 index = step * kFragmentRows + lane_index() / kSubtileSlots;
    return shared_at<uint4>(numbers_ + index * sizeof(uint4));
  }

  const StagedRows& staged_;
  Group group_;
  Shared numbers_;
  u32 first_row_;
  const u8* from_;
};
