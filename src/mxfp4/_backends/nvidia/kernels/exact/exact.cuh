// The exact product, a warp at a time, on the bf16 tensor cores. bf16 holds every MXFP4 value as it
// is, so this takes any scales and needs no rescale into FP8. It uses no shared memory and no
// barrier.
//
// Of each k-block (four MX blocks), a lane takes one whole block: from its two weight rows, and
// from token lane / 4. mma.sync expects another order along K, but both operands are permuted
// alike.
#pragma once

#include "activations/norm.cuh"
#include "format/rounding.cuh"
#include "format/terms.cuh"
#include "weights/weights.cuh"

// One block of activations as a sum of bf16 terms.
struct ActivationBlock {
  static constexpr Type kInput = Type::INPUT;
  static constexpr bool kQuantize = kFormat != Format::kUnquantized;
  static constexpr int kTerms = kQuantize || kInput == Type::kBf16 ? 1
                                : kInput == Type::kFp16            ? 2
                                                                   : 3;

  Vector terms[kTerms][kBlockVectors];

  ActivationBlock(const Activations& x, u32 token, u32 block, float norm_factor) {
    if constexpr (kTerms == 1) {
      read_normalized(x, token, block * kBlockVectors, norm_factor, terms[0]);
      round_in_place(terms[0], x.rule_carry);
    } else {
#pragma unroll
      for (int vector = 0; vector < kBlockVectors; ++vector) {
        float values[kVectorValues];
        PieceReader<kInput, 1>(x, token, block * kBlockVectors + vector)
            .read_floats(norm_factor, values);
#pragma unroll
        for (int term = 0; term < kTerms; ++term) terms[term][vector] = take_term(values);
      }
    }
  }
};

// One MX block from each of a lane's two weight rows.
struct WeightBlocks {
  u32 codes[2][kBlockVectors];
  Pair scales[2];

  void load(const WarpTile& warp_tile, u32 k_block) {
    const Pair bytes =
        warp_tile.scales_of(WarpTile::load_share(warp_tile.scale_share(k_block)), k_block);
#pragma unroll
    for (int feature = 0; feature < 2; ++feature) {
      const uint4* from = warp_tile.own_codes(k_block, feature);
      const uint4 own = WarpTile::has_block(WarpTile::own_block(k_block)) ? *from : uint4{};
      u32* words = codes[feature];
      words[0] = own.x, words[1] = own.y, words[2] = own.z, words[3] = own.w;
      scales[feature] = scale_as_bf16(u8(bytes >> 16 * feature));
    }
  }

  // Dequantising here, and not in load(), keeps few registers live when there is one fragment. When
  // there are several, the compiler does it once for all of them.
  float4 times(const Vector (&x)[kBlockVectors]) const {
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < kBlockVectors; ++i) {
      const Vector even = dequantize_to_bf16(codes[0][i], scales[0]);
      const Vector odd = dequantize_to_bf16(codes[1][i], scales[1]);
#pragma unroll
      for (int j = 0; j < kVectorValues / 2; j += 2) {
        mma_bf16(sum, {even.pairs[j], odd.pairs[j], even.pairs[j + 1], odd.pairs[j + 1]},
                 x[i].pairs[j], x[i].pairs[j + 1]);
      }
    }
    return sum;
  }
};

// Adds the product over a range of k-blocks to the accumulator fragments of kRows warp tiles. The
// tensor cores truncate their sums, so each k-block starts from zero and is added with proper
// rounding.
template <int kUnroll = 1, typename SomeOperands, int kRows, int kFragments>
inline void add_exact_product(const SomeOperands& operands, u32 first_warp_tile, u32 first_token,
                              u32 first_k_block, u32 end_k_block,
                              float4 (&sums)[kRows][kFragments]) {
  using Block = ActivationBlock;
  auto own_row = [&](int fragment) {
    return operands.row_of(first_token + fragment * kFragmentTokens + quad_index());
  };
  float norm_factors[kFragments];
#pragma unroll
  for (int i = 0; i < kFragments; ++i) norm_factors[i] = find_norm_factor(operands.x, own_row(i));
#pragma unroll kUnroll
  for (u32 k_block = first_k_block; k_block < end_k_block; ++k_block) {
    WeightBlocks weights[kRows];
#pragma unroll
    for (int s = 0; s < kRows; ++s) {
      weights[s].load({operands.weights, first_warp_tile + s}, k_block);
    }
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const Block x(operands.x, own_row(fragment), WarpTile::own_block(k_block),
                    norm_factors[fragment]);
      float significance = 1;
#pragma unroll
      for (int term = 0; term < Block::kTerms; ++term, significance /= kTermRatio) {
#pragma unroll
        for (int s = 0; s < kRows; ++s) {
          add_scaled(sums[s][fragment], weights[s].times(x.terms[term]), significance);
        }
      }
    }
  }
}
