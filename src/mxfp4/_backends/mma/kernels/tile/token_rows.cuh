// One k-block of a tile's tokens in shared memory: a row of 16-byte chunks for each token. For the
// narrow cores, a word of scales for each token follows: a float, or four MX blocks' bytes.
//
// Plain rows come straight from the caller's x, so the product needs no launch before it (see
// late_rows.cuh). Staged rows (see gather.cuh and code_rows.cuh) have been rounded or rotated by a
// staging kernel, or by the gate.
#pragma once

#include "activations/code_rows.cuh"
#include "experts/gather.cuh"
#include "tile/copies.cuh"
#include "tile/shape.cuh"

constexpr bool kIsStaged = IS_STAGED, kGathers = GATHERS;

// The operands, with staged rows in the place of x.
inline Operands reading(Operands operands, const StagedRows& staged) {
  operands.x.values = staged.values;
  operands.x.scales = reinterpret_cast<const u8*>(staged.token_scales);
  return operands;
}

class TokenRows {
  static constexpr int kTokenBytes = kFp4Cores ? kKBlockCodeBytes : kRowBytes;
  static constexpr int kRowChunks = kTokenBytes / kSlotBytes;
  static constexpr int kCopyRows = kTeamThreads / kRowChunks;
  static constexpr int kValuesBytes = kTokens * kTokenBytes;
  // Whether a lane takes a word of every chunk, or else a quarter of the chunks.
  static constexpr bool kReadsMatrices = kIsStaged && !(kFp8Cores && kIsBlockScaled);
  static constexpr int kMatrices = 4, kLaneChunks = kRowChunks / 4;
  static_assert(!kHasNarrowCores || (kIsStaged && kTokens <= kTeamThreads));

 public:
  static constexpr int kCopies = ceil_div(kTokens, kCopyRows);  // by each thread of a team
  static constexpr int kBytes =
      round_up(kValuesBytes + kHasNarrowCores * kTokens * sizeof(u32), kSubtileRowBytes);

  // The tile's tokens are `rows` rows from `first_row` on, or with kGathers those that `row_of`
  // lists from there. The rest of the tile holds anything, which reaches no output that is stored.
  TokenRows(const Activations& x, u32 first_row, u32 rows, u32 k_block, const u32* row_of = nullptr)
      : from_(x.values + k_block * kTokenBytes + own_chunk() * kSlotBytes),
        row_bytes_(kFp4Cores   ? kCodeRowBytes
                   : kIsStaged ? kStagedRowBytes
                               : x.row_bytes),
        rows_left_(max(int(rows - own_row()), 0)),
        write_(offset(own_row(), own_chunk())),
        read_(kReadsMatrices ? offset(lane_index() % kFragmentTokens % kTokens, lane_index() / 8)
                             : offset(quad_index() % kTokens, index_in_quad() * kLaneChunks)),
        has_scales_(in_team() < rows) {
    if (!kGathers) from_ += u64(first_row + own_row()) * row_bytes_;
#pragma unroll
    for (int i = 0; i < kCopies && kGathers; ++i) {
      rows_[i] = has(i) ? __ldcg(row_of + first_row + own_row() + i * kCopyRows) : 0;
    }
    pin(from_), pin(rows_left_), pin(write_), pin(read_);
    if constexpr (kHasNarrowCores) {
      u64 row = first_row + in_team();
      if (kGathers && has_scales_) row = __ldcg(row_of + row);
      scales_ = kFp4Cores ? x.values + row * kCodeRowBytes + kCodeRowScalesOffset
                          : x.scales + row * sizeof(float);
      pin(scales_);
    }
  }

  // Each call is for the k-block that lies kStep after the last.
  template <int kStep>
  void copy(Shared stage, u32 k_block, bool is_wanted) {
    const u32 block = k_block * kBlocksPerKBlock + own_chunk() / kBlockVectors;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const Shared to = own_place(stage, i);
      const u8* from = from_ + u64(kGathers ? rows_[i] : i * kCopyRows) * row_bytes_;
      if (kIsStaged || kBlocks % kBlocksPerKBlock == 0) {
        copy_async_if(is_wanted && has(i), to, from);
      } else {
        copy_async_if(is_wanted && has(i), to, from, block < kBlocks);
      }
    }
    if constexpr (kHasNarrowCores) {
      copy_word_async_if(is_wanted && has_scales_, stage + kValuesBytes + in_team() * sizeof(u32),
                         scales_ + kFp4Cores * k_block * kBlocksPerKBlock);
    }
    from_ += kStep * kTokenBytes;
    pin(from_);
  }

  // This thread's i-th copy is one chunk of a row, if the tile has that row.
  static u32 own_chunk() { return threadIdx.x % kRowChunks; }
  static u32 own_row(int i = 0) { return in_team() / kRowChunks + i * kCopyRows; }
  bool has(int i) const { return i * kCopyRows < rows_left_; }

  Shared own_place(Shared stage, int i) const {
    return stage + (write_ ^ offset(i * kCopyRows, 0) % kTokenBytes) + i * kCopyRows * kTokenBytes;
  }

  // 16 of this lane's bytes of token lane / 4. On the 16-bit cores, those are the 8 values that
  // meet word `part` of its codes.
  Vector read(Shared stage, int fragment, u32 part) const {
    stage += fragment * kFragmentTokens * kTokenBytes;
    const uint4 bits = kReadsMatrices
                           ? load_matrices(stage + (read_ ^ part * kMatrices * kSlotBytes))
                           : shared_at<uint4>(stage + (read_ ^ part * kSlotBytes));
    return {{bits.x, bits.y, bits.z, bits.w}};
  }

  // All that a lane needs of token lane / 4, on the narrow cores.
  struct Narrow {
    Vector parts[2];  // E2M1 fills only the first
    u32 scales;       // for the block-scaled instructions
  };

  Narrow read_narrow(Shared stage, int fragment) const {
    return {{read(stage, fragment, 0), kFp4Cores ? Vector{} : read(stage, fragment, 1)},
            kIsBlockScaled ? read_scales(stage, fragment, quad_index()) : 0};
  }

  static u32 read_scales(Shared stage, int fragment, u32 token) {
    return shared_at<u32>(stage + kValuesBytes +
                          (fragment * kFragmentTokens + token) * sizeof(u32));
  }

  // Undoes the tokens' rescale. Sums beyond the last row become zero, and so need no repair.
  static void apply_scales(Shared stage, u32 rows, Sums& sums) {
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      auto scaled = [&](float sum, u32 token) {
        const float scale = __uint_as_float(read_scales(stage, fragment, token));
        return fragment * kFragmentTokens + token < rows ? sum * scale : 0;
      };
      const u32 even = 2 * index_in_quad(), odd = even + 1;
#pragma unroll
      for (auto& of_warp_tile : sums) {
        float4& s = of_warp_tile[fragment];
        s = {scaled(s.x, even), scaled(s.y, odd), scaled(s.z, even), scaled(s.w, odd)};
      }
    }
  }

 private:
  static u32 in_team() { return threadIdx.x % kTeamThreads; }

  // The swizzle spreads eight lanes' reads over all the banks. They take one chunk of eight rows,
  // or four chunks of two rows.
  static constexpr u32 offset(u32 row, u32 chunk) {
    const u32 swizzle = kFp4Cores ? row / 2 % 4 : kIsStaged ? row % 8 : chunk / 8 * 2 + row % 2;
    return row * kTokenBytes + (chunk ^ swizzle) * kSlotBytes;
  }

  const u8 *from_, *scales_;
  u32 row_bytes_, rows_left_, write_, read_;
  u32 rows_[kCopies];
  bool has_scales_;
};
