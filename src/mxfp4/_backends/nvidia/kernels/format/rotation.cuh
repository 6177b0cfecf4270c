// The 32-wide Hadamard rotation, bit for bit as rotation.py specifies it.
#pragma once

#include "format/format.cuh"

// Neighbouring lanes share an MX block, kValues values each, and the whole warp must call.
template <int kValues>
inline void rotate_block(float (&values)[kValues]) {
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
  for (int lanes = 1; lanes < kBlockValues / kValues; lanes *= 2) {
    const float sign = lane_index() & lanes ? -1 : 1;
#pragma unroll
    for (float& value : values) value = fmaf(value, sign, __shfl_xor_sync(kAllLanes, value, lanes));
  }
  constexpr float kNormalizer = 0x1.6a09e6p-3f;
#pragma unroll
  for (float& value : values) value *= kNormalizer;
}
