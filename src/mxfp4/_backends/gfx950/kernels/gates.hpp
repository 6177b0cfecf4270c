// The gates, as _core/gates.py defines them.
//
// Limits are applied with comparisons, since a minimum would swallow NaN.
#pragma once

#include "operands.hpp"

enum class GateKind { kSwiglu, kSwigluStep, kGeglu, kGegluTanh, kSitu };

constexpr float kLog2E = 1.442695041f;

DEVICE float at_most(float x, float limit) { return x > limit ? limit : x; }

DEVICE float clamped(float x, float limit) {
  x = at_most(x, limit);
  return x < -limit ? -limit : x;
}

// sigmoid(z), given t = -z * log2(e).
DEVICE float sigmoid_from(float t) { return __builtin_amdgcn_rcpf(1 + __builtin_amdgcn_exp2f(t)); }

// From the highest power down.
DEVICE float polynomial(float x, float sum, auto... coefficients) {
  ((sum = __builtin_fmaf(sum, x, coefficients)), ...);
  return sum;
}

// cap * tanh(x / cap), by the fit in NVIDIA's epilogue/gate_functions.cuh.
DEVICE float soft_cap(float x, float cap) {
  const float y = clamped(x * __builtin_amdgcn_rcpf(cap), 9);
  const float above =
      polynomial(y * y, 1.34198253e-8f, 2.06612640e-5f, 3.49899614e-3f, 1.33839801e-1f, 1.0f);
  const float below =
      polynomial(y * y, 7.80473044e-7f, 3.29103845e-4f, 2.58902069e-2f, 4.67173010e-1f, 1.0f);
  return y * above * __builtin_amdgcn_rcpf(below) * cap;
}

// The chance that a standard normal value is below x, by the fit in the CPU's fusion/gate.h.
DEVICE float normal_distribution(float x) {
  const float t = __builtin_amdgcn_rcpf(1 + __builtin_fabsf(x) * (1 / 3.25f));
  const float fit = polynomial(t, 3.62740420e-2f, -1.46931887e-1f, 1.69069484e-1f, -2.52170973e-2f,
                               1.14919655e-1f, 1.05848707e-1f, 1.23310238e-1f, 1.22726910e-1f);
  const float tail = fit * t * __builtin_amdgcn_exp2f(x * x * (-kLog2E / 2));
  return x < 0 ? tail : 1 - tail;
}

// Two outputs, from a lane's two pairs of sums.
template <GateKind kKind = GateKind::GATE>
DEVICE Vector<float, 2> gated(const Gate& gate, Floats4 sums) {
  const float limit = bit_cast<float>(gate.limit), slope = -kLog2E * bit_cast<float>(gate.alpha);
  const auto one = [&](float g, float up) INLINE {
    if constexpr (kKind == GateKind::kSwiglu) {
      g = at_most(g, limit);
      up = clamped(up, limit);
      return g * sigmoid_from(slope * g) * (up + bit_cast<float>(gate.up_offset));
    } else if constexpr (kKind == GateKind::kSwigluStep) {
      return at_most(g * sigmoid_from(slope * g), limit) * clamped(up, limit);
    } else if constexpr (kKind == GateKind::kSitu) {
      if (gate.up_cap) up = soft_cap(up, bit_cast<float>(gate.up_cap));
      return soft_cap(g, bit_cast<float>(gate.gate_cap)) * sigmoid_from(slope * g) * up;
    } else if constexpr (kKind == GateKind::kGeglu) {
      return g * normal_distribution(g) * up;
    } else {
      static_assert(kKind == GateKind::kGegluTanh);
      // (1 + tanh(z)) / 2 is sigmoid(2z), and z is sqrt(2 / pi) * (g + 0.044715 g^3).
      constexpr float kLinear = -2 * 0.7978845608028654 * kLog2E, kCubic = 0.044715 * kLinear;
      return g * sigmoid_from(g * (g * g * kCubic + kLinear)) * up;
    }
  };
  return {one(sums[0], sums[1]), one(sums[2], sums[3])};
}
