// One k-block of a tile's tokens in shared memory: a row of sixteen 16-byte chunks for each token.
//
// Plain rows come straight from the caller's x, so the product needs no launch before it. Staged
// rows (see gather.cuh) have been rounded or rotated by a staging kernel, or by the gate.
#pragma once

#include "activations/scratch.cuh"
#include "tile/copies.cuh"
#include "tile/shape.cuh"

constexpr bool kIsStaged = IS_STAGED, kGathers = GATHERS;

class TokenRows {
  static constexpr int kRowChunks = kRowBytes / kSlotBytes;
  static constexpr int kCopyRows = kTeamThreads / kRowChunks;
  static constexpr int kCopies = ceil_div(kTokens, kCopyRows);  // by each thread of a team

 public:
  static constexpr int kBytes = kTokens * kRowBytes;

  // The tile's tokens are `rows` rows from `first_row` on, or with kGathers those that `row_of`
  // lists from there. The rest of the tile holds anything, which reaches no output that is stored.
  TokenRows(const Activations& x, u32 first_row, u32 rows, u32 k_block, const u32* row_of = nullptr)
      : from_(x.values + k_block * kRowBytes + own_chunk() * kSlotBytes),
        row_bytes_(kIsStaged ? kNumKBlocks * kRowBytes : x.row_bytes),
        rows_left_(max(int(rows - own_row()), 0)),
        write_(offset(own_row(), own_chunk())),
        read_(kIsStaged ? offset(lane_index() % kFragmentTokens % kTokens, lane_index() / 8)
                        : offset(quad_index() % kTokens, index_in_quad() * kBlockVectors)) {
    if (!kGathers) from_ += u64(first_row + own_row()) * row_bytes_;
#pragma unroll
    for (int i = 0; i < kCopies && kGathers; ++i) {
      rows_[i] = has(i) ? __ldcg(row_of + first_row + own_row() + i * kCopyRows) : 0;
    }
    pin(from_), pin(rows_left_), pin(write_), pin(read_);
  }

  // Each call is for the k-block that lies kStep after the last.
  template <int kStep>
  void copy(Shared stage, u32 k_block, bool is_wanted) {
    const u32 block = k_block * kBlocksPerKBlock + own_chunk() / kBlockVectors;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const Shared to =
          stage + (write_ ^ offset(i * kCopyRows, 0) % kRowBytes) + i * kCopyRows * kRowBytes;
      const u8* from = from_ + u64(kGathers ? rows_[i] : i * kCopyRows) * row_bytes_;
      if (kIsStaged || kBlocks % kBlocksPerKBlock == 0) {
        copy_async_if(is_wanted && has(i), to, from);
      } else {
        copy_async_if(is_wanted && has(i), to, from, block < kBlocks);
      }
    }
    from_ += kStep * kRowBytes;
    pin(from_);
  }

  // The 8 values of token lane / 4 that meet one word of this lane's codes.
  Vector read(Shared stage, int fragment, u32 word) const {
    stage += fragment * kFragmentTokens * kRowBytes;
    Vector x;
    if constexpr (kIsStaged) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(x.pairs[0]), "=r"(x.pairs[1]), "=r"(x.pairs[2]), "=r"(x.pairs[3])
                   : "r"(stage + (read_ ^ word * kVectorSlots * kSlotBytes))
                   : "memory");
    } else {
      const uint4 bits = shared_at<uint4>(stage + (read_ ^ word * kSlotBytes));
      x = {{bits.x, bits.y, bits.z, bits.w}};
    }
    return x;
  }

 private:
  static u32 own_chunk() { return threadIdx.x % kRowChunks; }
  static u32 own_row() { return threadIdx.x % kTeamThreads / kRowChunks; }
  bool has(int i) const { return i * kCopyRows < rows_left_; }

  // The swizzle spreads eight lanes' reads over all the banks. They take one chunk of eight staged
  // rows, or every fourth chunk of two plain ones.
  static constexpr u32 offset(u32 row, u32 chunk) {
    return row * kRowBytes + (chunk ^ (kIsStaged ? row % 8 : chunk / 8 * 2 + row % 2)) * kSlotBytes;
  }

  const u8* from_;
  u32 row_bytes_, rows_left_, write_, read_;
  u32 rows_[kCopies];
};
