// The epilogue: adds the bias to a lane's four sums, converts them and stores them.
#pragma once

#include "mfma.hpp"

constexpr u32 kFeatures = SHAPE_N;
// Partial sums are [split][token][kRowFloat4s], in float32.
constexpr u32 kRowFloat4s = ceil_div(kFeatures, kLaneFeatures);

template <Type kType>
struct Element {
  using type = float;
};
template <>
struct Element<Type::kBf16> {
  using type = __bf16;
};
template <>
struct Element<Type::kFp16> {
  using type = _Float16;
};

DEVICE bool in_output(const Operands& operands, u32 token, u32 feature) {
  return token < operands.x.tokens && feature < kFeatures;
}

DEVICE Floats4& partial_sum(const Operands& operands, u32 split, u32 token, u32 feature) {
  const u64 row = u64(split) * operands.x.tokens + token;
  return operands.partial_sums[row * kRowFloat4s + feature / kLaneFeatures];
}

template <Type kBias = Type::BIAS>
DEVICE Floats4 bias_at(const Operands& operands, u32 feature) {
  Floats4 values = -0.0f;  // adding this changes nothing, so the compiler drops it
  if constexpr (kBias != Type::kNone) {
    const auto* bias = reinterpret_cast<const Element<kBias>::type*>(operands.bias);
#pragma unroll
    for (u32 i = 0; i < kLaneFeatures; ++i) values[i] = bias[min(feature + i, kFeatures - 1)];
  }
  return values;
}

DEVICE void store_output(const Operands& operands, u32 token, u32 feature, Floats4 sums) {
  using Out = Element<Type::OUTPUT>::type;
  constexpr bool kWholeFloat4s = kFeatures % kLaneFeatures == 0;

  if (!in_output(operands, token, feature)) return;
  auto values = __builtin_convertvector(sums, Vector<Out, kLaneFeatures>);
  Out* to = reinterpret_cast<Out*>(operands.out) + u64(token) * kFeatures + feature;
  if constexpr (kWholeFloat4s) {
    *reinterpret_cast<decltype(values)*>(to) = values;
  } else {
#pragma unroll
    for (u32 i = 0; i < kLaneFeatures; ++i) {
      if (feature + i < kFeatures) to[i] = values[i];
    }
  }
}
