// SwiGLU, as _core/experts.py defines it.
#pragma once

#include "format/floats.h"

// 2^t within a few units of the last place. It is 0 below 2^-126.5, and infinity from 2^127.5.
INLINE Floats power_of_two_of(Floats t) {
  constexpr float kLeast = -kExponentBias, kMost = kExponentBias + 1;
  // The last bit of this is worth 1, so adding it rounds t and leaves the result in the low bits.
  constexpr float kRounder = 0x1.8p23f + kExponentBias;
  // (ln 2)^i / i!, from i = 6 down.
  constexpr float kSeries[] = {1.5403530e-4f, 1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f,
                               2.4022651e-1f, 6.9314718e-1f, 1.0f};
  t = min(max(t, broadcast<Floats>(kLeast)), broadcast<Floats>(kMost));
  const Floats rounded = t + kRounder, fraction = t - (rounded - kRounder);
  Floats sum = {};
  UNROLL for (const float term : kSeries) sum = sum * fraction + term;
  return sum * Floats(Words(rounded) << kMantissaBits);
}

// Turns `count` pairs of gate and up sums into as many values of `type`.
inline void gate_row(const Gate& gate, const float* pairs, i64 count, Type type, u8* out) {
  constexpr double kLog2OfE = 1.4426950408889634;
  const Floats limit = broadcast<Floats>(float(gate.limit));
  const float slope = float(-gate.alpha * kLog2OfE), up_offset = float(gate.up_offset);
  for (i64 i = 0; i < count; i += kLanes) {
    const Words left = load<Words>(pairs + 2 * i), right = load<Words>(pairs + 2 * i + kLanes);
    // `min` and `max` return their second argument if it is NaN.
    const Floats g = min(limit, Floats(shuffle<even_lane>(left, right)));
    const Floats u = max(-limit, min(limit, Floats(shuffle<odd_lane>(left, right))));
    const Floats gated = g / (1.0f + power_of_two_of(g * slope)) * (u + up_offset);
    store_floats(type, out + i * float_bytes(type), gated);
  }
}
