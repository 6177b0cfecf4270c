// A float as an exact sum of bf16 terms. Each term is scaled up, so that it cannot underflow, and
// counts kTermRatio times less than the last.
#pragma once

#include "activations/activations.cuh"

constexpr float kTermRatio = 1 << (kBf16MantissaBits + 1);

// Takes the leading term off the values. Infinity leaves nothing.
inline Vector take_term(float (&values)[kVectorValues]) {
  Vector term;
#pragma unroll
  for (int i = 0; i < kVectorValues / 2; ++i) {
    term.pairs[i] = truncate_to_bf16(values[2 * i], values[2 * i + 1]);
  }
#pragma unroll
  for (float& value : values) {
    constexpr u32 kBf16Bits = 0xFFFF0000;
    const float kept = __uint_as_float(__float_as_uint(value) & kBf16Bits);
    value = value == kept ? 0 : (value - kept) * kTermRatio;
  }
  return term;
}
