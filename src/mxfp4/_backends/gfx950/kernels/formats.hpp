// What activations are multiplied as. This is all that differs between the modes' main loops.
//
// A format *stages* a vector: it converts it, and stores it where an MFMA's lanes will read it. A
// k-block of a token becomes kPieces * 4 *pieces* of 16 bytes, and the lanes that hold block b of
// the weights read pieces b, 4 + b, 8 + b, ... The k-block is multiplied in kSlices *slices*.
//
//   format      for                       pieces   slices   a slice
//   Fp4         W4A4                      1        1        one scaled MFMA
//   Fp8         W4A8                      2        1        one scaled MFMA
//   Bf16        W4A16, bf16               4        4        4 converts, 1 MFMA
//   TwoBf16     W4A16, fp16               8        4        4 converts, 2 MFMAs
//   Fp32        W4A16, fp32               8        4        4 converts, 8 MFMAs
//
// Weights are an MFMA's first operand, so that a lane's four sums are neighbours in the output:
//
//                  features 0-3   4-7       8-11      12-15
//        token 0   lane 0         lane 16   lane 32   lane 48
//        ...
//        token 15  lane 15        lane 31   lane 47   lane 63
//
// Call need_now() on the sums before lanes diverge. An MFMA reads every lane, but clang 22 will
// move it into a branch that only some take, and work out its operands there for those alone.
#pragma once

#include "quantizer.hpp"

constexpr u32 kLaneFeatures = 4;

DEVICE u32 lane_token() { return lane_index() % kMfmaRows; }
DEVICE u32 lane_feature() { return lane_index() / kMfmaRows * kLaneFeatures; }

// Where a token's k-block goes. Its pieces are `stride` pieces apart.
struct StagedKBlock {
  Words4* first;
  u32 stride;

  template <typename T>
  DEVICE void store(u32 piece, u32 index_in_piece, T value) const {
    reinterpret_cast<T*>(first + piece * stride)[index_in_piece] = value;
  }
};

// The scaled MFMA can select a scale's byte itself, but clang 20.1 drops that selection.
constexpr bool kSelectsScales = __clang_major__ >= 21;
DEVICE u32 scale_operand(u32 scales, u32 byte) {
  return kSelectsScales ? scales : scales >> 8 * byte;
}

// The scaled MFMA takes the weights as they are.
template <typename Narrow, int kXFormat>
struct Scaled {
  static constexpr u32 kPieces = sizeof(typename Narrow::Codes) / sizeof(u32);
  static constexpr u32 kSlices = 1, kSlicePieces = kPieces;
  static constexpr bool kHasScales = true;
  struct Weights {
    Words4 codes;
    u32 scales;
  };

  // Returns the scale. Values stay in order: in FP8 the MFMA wants a lane to have 16 from each half
  // of the k-block.
  template <Type kType>
  static DEVICE u32 stage(const InputVector<kType>& x, u32 rule_carry, StagedKBlock to,
                          u32 vector) {
    constexpr u32 kVectorsPerPiece = kVectorsPerBlock / kPieces;
    const auto quantized = quantize_vector<Narrow>(x, rule_carry);
    to.store(vector / kVectorsPerPiece, vector % kVectorsPerPiece, quantized.codes);
    return quantized.scale;
  }

  // Here and below, a `kByte` says which byte of a word of scales applies.
  template <u32 kByte>
  static DEVICE Weights decode(Words4 codes, u32 scales, u32) {
    return {codes, scale_operand(scales, kByte)};
  }

  // `x_scales` is a scale_operand().
  template <u32 kByte, u32 kXByte>
  static DEVICE void multiply_add(const Weights& w, const Words4* x, u32 x_scales, Floats4& sums) {
    constexpr int kFp4Format = 4;
    // The builtin has room for FP8, and ignores the upper half of FP4.
    const auto join = [](Words4 low, Words4 high) INLINE {
      return bit_cast<Vector<int, 8>>(__builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7));
    };
    sums = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
        join(w.codes, Words4{}), join(x[0], kPieces == 2 ? x[kPieces - 1] : Words4{}), sums,
        kFp4Format, kXFormat, kSelectsScales * kByte, w.scales, kSelectsScales * kXByte, x_scales);
  }
};

using Fp4 = Scaled<E2m1, 4>;
using Fp8 = Scaled<E4m3, 0>;

// Where the convert that widens FP4 is to find a byte of codes. clang 20.1 encodes the selections 1
// and 2 as each other, so there the word's halves change places instead.
constexpr bool is_selectable(u32 byte) { return __clang_major__ >= 22 || byte == 0 || byte == 3; }
constexpr u32 selection_for(u32 byte) { return is_selectable(byte) ? byte : byte ^ 2; }
DEVICE u32 word_for(u32 codes, u32 byte) {
  return is_selectable(byte) ? codes : __builtin_rotateleft32(codes, 16);
}

// Slice s is word s of each lane's codes, which the scaled convert widens.
template <u32 kVectorPieces>
struct Widened {
  static constexpr u32 kSlices = kVectorsPerBlock, kSlicePieces = kVectorPieces;
  static constexpr u32 kPieces = kSlices * kSlicePieces;
  static constexpr bool kHasScales = false;

  static DEVICE u32 store(const Words4* pieces, StagedKBlock to, u32 vector) {
    const u32 block = vector / kVectorsPerBlock, slice = vector % kVectorsPerBlock;
#pragma unroll
    for (u32 i = 0; i < kSlicePieces; ++i) {
      to.store((slice * kSlicePieces + i) * kBlocksPerKBlock + block, 0, pieces[i]);
    }
    return 0;
  }
  static DEVICE float factor(u32 scales, u32 byte) { return convert_scale(u8(scales >> 8 * byte)); }
};

// fp16 cannot hold scaled weights, so fp16 activations become sums of two bf16 terms, exactly.
template <u32 kTerms>
struct Bf16Terms : Widened<kTerms> {
  using Base = Widened<kTerms>;
  using Weights = Vector<__bf16, kVectorValues>;

  static DEVICE u32 stage(const InputVector<Type::kBf16>& x, u32, StagedKBlock to, u32 vector) {
    return Base::store(x.pieces, to, vector);
  }
  static DEVICE u32 stage(const InputVector<Type::kFp16>& x, u32, StagedKBlock to, u32 vector) {
    using Bf16Vector = InputVector<Type::kBf16>;
    const Bf16Vector high = Bf16Vector::rounded(x.floats());
    // Infinity leaves NaN, which this bound on every other remainder replaces.
    const VectorFloats low =
        __builtin_elementwise_max(x.floats() - high.floats(), VectorFloats(-256));
    const Words4 terms[] = {high.pieces[0], Bf16Vector::rounded(low).pieces[0]};
    return Base::store(terms, to, vector);
  }

  template <u32 kByte>
  static DEVICE Weights decode(Words4 codes, u32 scales, u32 slice) {
    Words4 pairs;
    unrolled<kVectorWords>([&](auto i) INLINE {
      pairs[u32(i)] = bit_cast<u32>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(
          word_for(codes[slice], i), Base::factor(scales, kByte), selection_for(i)));
    });
    return bit_cast<Weights>(pairs);
  }

  template <u32, u32>
  static DEVICE void multiply_add(const Weights& w, const Words4* x, u32, Floats4& sums) {
#pragma unroll
    for (u32 i = 0; i < kTerms; ++i) {
      sums = __builtin_amdgcn_mfma_f32_16x16x32_bf16(w, bit_cast<Weights>(x[i]), sums, 0, 0, 0);
    }
  }
};

using Bf16 = Bf16Terms<1>;
using TwoBf16 = Bf16Terms<2>;

// Three bf16 terms would be quicker, but would lose the last bits of values below 2^-102.
struct Fp32 : Widened<2> {
  using Weights = VectorFloats;

  static DEVICE u32 stage(const InputVector<Type::kFp32>& x, u32, StagedKBlock to, u32 vector) {
    return store(x.pieces, to, vector);
  }

  template <u32 kByte>
  static DEVICE Weights decode(Words4 codes, u32 scales, u32 slice) {
    Weights values;
    unrolled<kVectorWords>([&](auto i) INLINE {
      const auto pair = __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(
          word_for(codes[slice], i), factor(scales, kByte), selection_for(i));
      values[2 * i] = pair[0], values[2 * i + 1] = pair[1];
    });
    return values;
  }

  template <u32, u32>
  static DEVICE void multiply_add(const Weights& w, const Words4* x, u32, Floats4& sums) {
#pragma unroll
    for (u32 i = 0; i < kVectorValues; ++i) {
      const float value = bit_cast<Floats4>(x[i / 4])[i % 4];
      sums = __builtin_amdgcn_mfma_f32_16x16x4f32(w[i], value, sums, 0, 0, 0);
    }
  }
};

// Activations as gemm_tiled.hip reads them. One k-block of one tile of tokens is contiguous, and in
// the order in which lanes read it:
//
//   [tile][k-block][MFMA tile][piece][row of the MFMA tile]
//
// Scales are scale tiles, as in shuffled.hpp, in the order [tile][k-tile][tile pair].
// K is padded with zeros to whole k-blocks. Rows that do not
// exist hold anything, which reaches only their own sums.
template <typename Format, u32 kTileTokens>
struct StagedMatrix {
  static constexpr u32 kMfmaTilePieces = Format::kPieces * kLanes;
  static constexpr u32 kStepPieces = kTileTokens / kMfmaRows * kMfmaTilePieces;
  static constexpr u32 kKTileScales = kTileTokens * kBlocksPerKTile;
  Matrix data;
  u32 blocks;

  DEVICE u32 k_blocks() const { return ceil_div(blocks, kBlocksPerKBlock); }
  DEVICE Words4* tile(u32 row) const {
    return reinterpret_cast<Words4*>(data.codes) +
           u64(row / kTileTokens) * k_blocks() * kStepPieces;
  }

  DEVICE u8* scales(u32 row) const {
    return data.scales + u64(row / kTileTokens) * ceil_div(blocks, kBlocksPerKTile) * kKTileScales;
  }

  // All four lanes of a block must call this together.
  template <Type kType>
  DEVICE void store(const InputVector<kType>& x, u32 rule_carry, u32 row, u32 vector) const {
    const u32 k_block = vector / kVectorsPerKBlock, mfma_tile = row % kTileTokens / kMfmaRows;
    if (k_block >= k_blocks()) return;
    Words4* to =
        tile(row) + (k_block * kStepPieces + mfma_tile * kMfmaTilePieces + row % kMfmaRows);
    const u32 scale = Format::stage(x, rule_carry, {to, kMfmaRows}, vector % kVectorsPerKBlock);
    if (Format::kHasScales && vector % kVectorsPerBlock == 0) {
      const Matrix k_tile = {nullptr, scales(row) + vector / kVectorsPerKTile * kKTileScales};
      *ShuffledMatrix{k_tile, kTileTokens, kBlocksPerKTile}.scale_at(
          row % kTileTokens, vector / kVectorsPerBlock % kBlocksPerKTile) = scale;
    }
  }
};
