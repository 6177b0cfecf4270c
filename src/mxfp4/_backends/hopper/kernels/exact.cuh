// The exact product, a warp at a time, on the bf16 tensor cores. bf16 holds every MXFP4 value as it
// is, so this needs no rebase and takes any scales. It uses no shared memory and no barrier.
//
// A lane takes one whole block of each chunk from its two features and from token `quad`. The
// instruction expects another order along K, but both operands are permuted alike.
#pragma once

#include "activations.cuh"
#include "weights.cuh"

// One block of activations as a sum of bf16 terms, each 2^8 times less significant than the last.
template <Type kInput, bool kQuantize>
struct ActivationBlock {
  static constexpr int kTerms = kQuantize || kInput == Type::kBf16 ? 1
                                : kInput == Type::kFp16            ? 2
                                                                   : 3;
  static constexpr float kTermRatio = 1 << (kBf16MantissaBits + 1);

  Piece terms[kTerms][kBlockPieces];

  ActivationBlock(const Activations& x, u32 token, u32 block) {
    const PieceReader<kInput> reader(x, kBlocks, token, block * kBlockPieces);
    if constexpr (kTerms == 1) {
      reader.read(terms[0]);
      if constexpr (kQuantize && kInput != Type::kMxfp4) quantize(x.rule_carry);
    } else {
#pragma unroll
      for (int piece = 0; piece < kBlockPieces; ++piece) {
        float values[kPieceValues];
        reader.read_floats(piece, values);
        split(piece, values);
      }
    }
  }

 private:
  void quantize(Pair rule_carry) {
    const u32 scale = scale_for(largest_magnitude(terms[0]), rule_carry);
    const Rounder round = Rounder::to_elements(scale);
    const Pair factor = scale_as_bf16(scale);
#pragma unroll
    for (Piece& piece : terms[0]) {
#pragma unroll
      for (Pair& pair : piece.pairs) pair = mul_bf16(round(pair), factor);
    }
  }

  // What truncation to bf16 drops, scaled up so that it cannot underflow. Infinity leaves nothing.
  static float remainder(float value) {
    constexpr u32 kBf16Bits = 0xFFFF0000;
    const float kept = __uint_as_float(__float_as_uint(value) & kBf16Bits);
    return value == kept ? 0 : (value - kept) * kTermRatio;
  }

  void split(int piece, float (&values)[kPieceValues]) {
#pragma unroll
    for (int term = 0; term < kTerms; ++term) {
#pragma unroll
      for (int i = 0; i < kPieceValues / 2; ++i) {
        terms[term][piece].pairs[i] = truncate_to_bf16(values[2 * i], values[2 * i + 1]);
      }
#pragma unroll
      for (float& value : values) value = remainder(value);
    }
  }
};

// One block of each of a lane's two features.
struct WeightBlocks {
  u32 codes[2][kBlockPieces];
  Pair scales[2];

  void load(const Strip& strip, u32 chunk) {
    const uint4* from = reinterpret_cast<const uint4*>(strip.codes(chunk)) +
                        index_in_quad() * kStripFeatures + 2 * quad_index();
    const Pair bytes = strip.scales_of(*strip.scale_share(chunk), chunk);
#pragma unroll
    for (int feature = 0; feature < 2; ++feature) {
      const uint4 own = Strip::has_block(Strip::own_block(chunk)) ? from[feature] : uint4{};
      u32* words = codes[feature];
      words[0] = own.x, words[1] = own.y, words[2] = own.z, words[3] = own.w;
      scales[feature] = scale_as_bf16(u8(bytes >> 16 * feature));
    }
  }

  // Widening here keeps one patch's registers few. Between patches, the compiler shares it.
  float4 times(const Piece (&x)[kBlockPieces]) const {
    float4 sum = {};
#pragma unroll
    for (int i = 0; i < kBlockPieces; ++i) {
      const Piece even = widen_to_bf16(codes[0][i], scales[0]);
      const Piece odd = widen_to_bf16(codes[1][i], scales[1]);
#pragma unroll
      for (int j = 0; j < kPieceValues / 2; j += 2) {
        mma_bf16(sum, {even.pairs[j], odd.pairs[j], even.pairs[j + 1], odd.pairs[j + 1]},
                 x[i].pairs[j], x[i].pairs[j + 1]);
      }
    }
    return sum;
  }
};

// Adds the product over some chunks to kRows by kPatches patches. The tensor cores truncate their
// sums, so each chunk starts from zero and is added with proper rounding.
template <Type kInput, bool kQuantize, int kUnroll = 1, int kRows, int kPatches>
inline void add_exact_product(const Operands& operands, u32 first_strip, u32 first_token,
                              u32 first_chunk, u32 end_chunk, float4 (&sums)[kRows][kPatches]) {
  using Block = ActivationBlock<kInput, kQuantize>;
#pragma unroll kUnroll
  for (u32 chunk = first_chunk; chunk < end_chunk; ++chunk) {
    WeightBlocks weights[kRows];
#pragma unroll
    for (int s = 0; s < kRows; ++s) weights[s].load({operands.weights, first_strip + s}, chunk);
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      const Block x(operands.x, first_token + patch * kPatchTokens + quad_index(),
                    Strip::own_block(chunk));
      float significance = 1;
#pragma unroll
      for (int term = 0; term < Block::kTerms; ++term, significance /= Block::kTermRatio) {
#pragma unroll
        for (int s = 0; s < kRows; ++s) {
          add_scaled(sums[s][patch], weights[s].times(x.terms[term]), significance);
        }
      }
    }
  }
}
