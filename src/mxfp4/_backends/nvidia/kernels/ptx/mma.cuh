// The tensor-core instructions. Weights are the register operand, so rows of a matrix instruction
// are output features and its columns are tokens.
//
// A warp's accumulators are fragments of 16 features by 8 tokens. With quad = lane / 4 and t = lane
// % 4, a lane holds one float4 of each fragment:
//
//                          token 2t   token 2t+1
//     feature 2*quad           x          y
//     feature 2*quad + 1       z          w
//
// The hardware calls those two rows quad and quad + 8. We feed it neighbouring features instead, so
// that a lane's outputs are adjacent in memory.
#pragma once

#include "ptx/sm80.cuh"

// The type in which the tensor cores take the activations.
enum class Cores { kE4m3, kBf16, kFp16, kE2m1 };

constexpr int kFragmentFeatures = 16;
constexpr int kFragmentTokens = 8;
constexpr int kFragmentBytes = kWarpSize * sizeof(float4);

inline u32 quad_index() { return lane_index() / 4; }
inline u32 index_in_quad() { return lane_index() % 4; }

inline void add_to(float4& sum, float4 term) {
  sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
}

// An addition that stays where it is written. The compiler would otherwise sink a loop's additions
// to its end, and spill their terms.
inline void add_at_once(float4& sum, float4 term) {
  add_to(sum, term);
  asm volatile("" : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w));
}

inline void add_scaled(float4& sum, float4 term, float factor) {
  sum = {fmaf(term.x, factor, sum.x), fmaf(term.y, factor, sum.y), fmaf(term.z, factor, sum.z),
         fmaf(term.w, factor, sum.w)};
}

// By a factor for the lane's even token and one for its odd one.
inline void scale_tokens(float4& sums, float2 factors) {
  sums = {sums.x * factors.x, sums.y * factors.y, sums.z * factors.x, sums.w * factors.y};
}

// Adds kCount fragments in a fixed order, which is what makes split-K deterministic.
template <int kCount>
inline float4 sum_fragments(Shared first, int stride) {
  float4 sum = shared_at<float4>(first);
#pragma unroll
  for (int i = 1; i < kCount; ++i) add_to(sum, shared_at<float4>(first + i * stride));
  return sum;
}

// Four matrices of eight 16-byte rows, whose addresses the lanes give in turn. From each, a lane
// gets word lane % 4 of row lane / 4.
inline uint4 load_matrices(Shared row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(row)
               : "memory");
  return words;
}

// The same with 16-bit values transposed: a lane gets value lane / 4 of rows 2t and 2t + 1.
inline uint4 load_transposed_matrices(Shared row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(row)
               : "memory");
  return words;
}

inline void mma_bf16(float4& sum, uint4 weights, Pair x0, Pair x1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w)
      : "r"(weights.x), "r"(weights.y), "r"(weights.z), "r"(weights.w), "r"(x0), "r"(x1));
}
