// The 32-wide Hadamard rotation, bit for bit as rotation.py specifies it.
//
// Lanes share an MX block, kValues values each, and the whole warp must call.
#pragma once

#include "format/format.cuh"

constexpr float kRotationNormalizer = 0x1.6a09e6p-3f;

template <int kLaneStride, int kValues>
inline void times_hadamard(float (&values)[kValues]) {
#pragma unroll
  for (int stride = 1; stride < kValues; stride *= 2) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (i & stride) continue;
      const float first = values[i], second = values[i + stride];
      values[i] = first + second, values[i + stride] = first - second;
    }
  }
#pragma unroll
  for (int lanes = kLaneStride; lanes < kLaneStride * kBlockValues / kValues; lanes *= 2) {
    const float sign = lane_index() & lanes ? -1 : 1;
#pragma unroll
    for (float& value : values) value = fmaf(value, sign, __shfl_xor_sync(kAllLanes, value, lanes));
  }
}

template <int kValues>
inline void rotate_block(float (&values)[kValues]) {
  times_hadamard<1>(values);
#pragma unroll
  for (float& value : values) value *= kRotationNormalizer;
}

template <int kLaneStride = 1, int kValues>
inline void unrotate_block(float (&values)[kValues]) {
#pragma unroll
  for (float& value : values) value = __fmul_rn(value, kRotationNormalizer);  // never fused
  times_hadamard<kLaneStride>(values);
}
