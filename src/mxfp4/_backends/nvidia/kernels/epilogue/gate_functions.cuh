// The gates, as _core/gates.py defines them.
//
// An exponential or a reciprocal costs as much as eight multiplications, so each gate has as few as
// it can. The hardware's tanh has only 11 bits.
#pragma once

#include "ptx/sm80.cuh"

enum class GateKind { kSwiglu, kSwigluStep, kGeglu, kGegluTanh, kSitu };

constexpr float kLog2OfE = 0x1.715476p0f;

inline float clamp_or_nan(float x, float limit) { return max_or_nan(min_or_nan(x, limit), -limit); }

// From the highest power down.
template <class... Floats>
inline float polynomial(float x, float sum, Floats... coefficients) {
  ((sum = fmaf(sum, x, coefficients)), ...);
  return sum;
}

// cap * tanh(x / cap). The quotient is a minimax fit of tanh(y) / y, so nothing cancels near zero.
inline float soft_cap(float x, float cap) {
  constexpr float kSaturated = 9;
  const float y = clamp_or_nan(x * (1 / cap), kSaturated), square = y * y;
  const float above =
      polynomial(square, 1.34198253e-8f, 2.06612640e-5f, 3.49899614e-3f, 1.33839801e-1f, 1.0f);
  const float below =
      polynomial(square, 7.80473044e-7f, 3.29103845e-4f, 2.58902069e-2f, 4.67173010e-1f, 1.0f);
  return y * above * approximate_reciprocal(below) * cap;
}

// The chance that a standard normal value is below x, by the fit in the CPU's fusion/gate.h.
inline float normal_distribution(float x) {
  const float t = approximate_reciprocal(fmaf(fabsf(x), 1 / 3.25f, 1));
  const float fit = polynomial(t, 3.62740420e-2f, -1.46931887e-1f, 1.69069484e-1f, -2.52170973e-2f,
                               1.14919655e-1f, 1.05848707e-1f, 1.23310238e-1f, 1.22726910e-1f);
  const float tail = fit * t * approximate_exp2(x * x * (-kLog2OfE / 2));
  return x < 0 ? tail : 1 - tail;
}

template <GateKind kKind = GateKind::GATE>
inline float apply_gate(float gate, float up) {
  // A limit or a cap of 0 is none.
  constexpr float kAlpha = ALPHA, kLimit = LIMIT, kUpOffset = UP_OFFSET;
  constexpr float kGateCap = GATE_CAP, kUpCap = UP_CAP;
  const auto sigmoid = [](float x) { return base_2_sigmoid(x * (kAlpha * kLog2OfE)); };
  if constexpr (kKind == GateKind::kSwiglu) {
    if (kLimit > 0) gate = min_or_nan(gate, kLimit), up = clamp_or_nan(up, kLimit);
    return gate * sigmoid(gate) * (kUpOffset == 0 ? up : up + kUpOffset);
  } else if constexpr (kKind == GateKind::kSwigluStep) {
    return min_or_nan(gate * sigmoid(gate), kLimit) * clamp_or_nan(up, kLimit);
  } else if constexpr (kKind == GateKind::kSitu) {
    return soft_cap(gate, kGateCap) * sigmoid(gate) * (kUpCap > 0 ? soft_cap(up, kUpCap) : up);
  } else if constexpr (kKind == GateKind::kGeglu) {
    return gate * normal_distribution(gate) * up;
  } else {
    static_assert(kKind == GateKind::kGegluTanh);
    // (1 + tanh(z)) / 2 is sigmoid(2z), and z is sqrt(2 / pi) * (g + 0.044715 g^3).
    constexpr float kLinear = 2 * 0.7978845608028654 * kLog2OfE, kCubic = 0.044715 * kLinear;
    return gate * base_2_sigmoid(gate * fmaf(gate * gate, kCubic, kLinear)) * up;
  }
}
