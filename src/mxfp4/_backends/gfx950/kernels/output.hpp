// The epilogue: adds the bias to a lane's four sums, applies any gate, converts and stores.
#pragma once

#include "formats.hpp"
#include "gates.hpp"

constexpr u32 kFeatures = SHAPE_N;
constexpr Type kBias = Type::BIAS;
// Gate and up features alternate, though a bias may hold all the gates' values and then the ups'.
constexpr bool kGated = GATED, kBiasIsHalves = BIAS_IS_HALVES;
// Partial sums are [split][token][kRowFloat4s], in float32.
constexpr u32 kRowFloat4s = ceil_div(kFeatures, kLaneFeatures);

DEVICE Floats4& partial_sum(const Operands& operands, u32 split, u32 token, u32 feature) {
  const u64 row = u64(split) * operands.x.tokens + token;
  return operands.buffers.partial_sums[row * kRowFloat4s + feature / kLaneFeatures];
}

DEVICE Floats4 bias_at(const Operands& operands, u32 expert, u32 feature) {
  Floats4 values = -0.0f;  // adding this changes nothing, so the compiler drops it
  if constexpr (kBias != Type::kNone) {
    const auto* bias = reinterpret_cast<const Element<kBias>*>(operands.buffers.bias);
    bias += u64(expert) * kFeatures;
#pragma unroll
    for (u32 i = 0; i < kLaneFeatures; ++i) {
      const u32 own = kFeatures % kLaneFeatures == 0 ? min(feature, kFeatures - kLaneFeatures) + i
                                                     : min(feature + i, kFeatures - 1);
      values[i] = bias[kBiasIsHalves ? i % 2 * (kFeatures / 2) + own / 2 : own];
    }
  }
  return values;
}

// If it kWritesThrough, with `sc0 sc1`, the end of a short kernel finds nothing to flush from L2.
template <bool kWritesThrough = false>
DEVICE void store_output(const Operands& operands, u32 row, u32 feature, Floats4 sums) {
  using Out = Element<Type::OUTPUT>;
  if (feature >= kFeatures) return;
  Out* out = reinterpret_cast<Out*>(operands.out);
  if constexpr (kGated) {
    const auto values = __builtin_convertvector(gated(operands.gate, sums), Vector<Out, 2>);
    *reinterpret_cast<Vector<Out, 2>*>(out + u64(row) * (kFeatures / 2) + feature / 2) = values;
    return;
  }
  auto values = __builtin_convertvector(sums, Vector<Out, kLaneFeatures>);
  Out* to = out + u64(row) * kFeatures + feature;
  if constexpr (kFeatures % kLaneFeatures) {
#pragma unroll
    for (u32 i = 0; i < kLaneFeatures; ++i) {
      if (feature + i < kFeatures) to[i] = values[i];
    }
  } else if constexpr (kWritesThrough && sizeof(values) == sizeof(u64)) {
    __atomic_store_n(reinterpret_cast<u64*>(to), bit_cast<u64>(values), __ATOMIC_RELAXED);
  } else {
    *reinterpret_cast<decltype(values)*>(to) = values;
  }
}
