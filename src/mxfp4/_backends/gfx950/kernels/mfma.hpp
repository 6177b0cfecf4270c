// The scaled FP4 matrix instruction: 16 features by 16 tokens by one k-block.
//
// Weights are its first operand, so that a lane's four sums are neighbours in the output:
//
//                  features 0-3   4-7       8-11      12-15
//        token 0   lane 0         lane 16   lane 32   lane 48
//        ...
//        token 15  lane 15        lane 31   lane 47   lane 63
#pragma once

#include "shuffled.hpp"

constexpr u32 kLaneFeatures = 4;

DEVICE u32 lane_token() { return lane_index() % kMfmaRows; }
DEVICE u32 lane_feature() { return lane_index() / kMfmaRows * kLaneFeatures; }

// One block, with its scale in the low byte.
struct Fragment {
  Words4 codes;
  u32 scale;
};

// The instruction could select the scale's byte itself, but clang 20.1 drops that selection.
DEVICE u32 scale_of(u32 scales, u32 mfma_tile, u32 k_block) {
  return scales >> 8 * scale_byte_in_word(mfma_tile, k_block);
}

// Call need_now() on the sums before lanes diverge. The instruction reads every lane, but clang 22
// will move it into a branch that only some take, and work out its operands there for those alone.
DEVICE void multiply_add(const Fragment& weight, const Fragment& x, Floats4& sums) {
  constexpr int kFp4 = 4;
  // The builtin has room for FP8, and ignores the upper half.
  const auto pad = [](Words4 codes) {
    return bit_cast<Vector<int, 8>>(
        __builtin_shufflevector(codes, codes, 0, 1, 2, 3, -1, -1, -1, -1));
  };
  sums = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(pad(weight.codes), pad(x.codes), sums,
                                                          kFp4, kFp4, 0, weight.scale, 0, x.scale);
}
