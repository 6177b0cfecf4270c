// The epilogue: adds the bias to an accumulator fragment, converts it and stores it.
#pragma once

#include "weights/weights.cuh"

constexpr int value_bytes(Type type) { return type == Type::kFp32 ? 4 : 2; }

// It reads past L1, which may be stale before a kernel's wait for its predecessor.
template <Type kType>
inline float load_float(const u8* values, int index) {
  if (kType == Type::kFp32) return __ldcg(reinterpret_cast<const float*>(values) + index);
  const u16 bits = __ldcg(reinterpret_cast<const u16*>(values) + index);
  return kType == Type::kFp16 ? fp16_to_float(bits) : __uint_as_float(u32(bits) << 16);
}

template <Type kType>
inline Pair round_to(float first, float second) {
  return kType == Type::kBf16 ? round_to_bf16(first, second) : round_to_fp16(first, second);
}

// The output's rows are kRowFeatures values apart.
template <Type kOutput, Type kBias, int kRowFeatures = kFeatures>
class Epilogue {
 public:
  Epilogue(const Operands& operands, int warp_tile, int first_token)
      : Epilogue(operands, warp_tile, first_token, operands.x.tokens) {}

  Epilogue(const Operands& operands, int warp_tile, int first_token, int end_token)
      : operands_(operands), feature_(warp_tile * kFragmentFeatures + 2 * quad_index()) {
    const int token = first_token + 2 * index_in_quad();
    tokens_left_ = feature_ < kFeatures ? max(end_token - token, 0) : 0;
    first_ = operands.out.values + (i64(token) * kRowFeatures + feature_) * kValueBytes;
    pin(tokens_left_), pin(first_);
  }

  // Separate from store(), so that a kernel can hide the load behind its main loop.
  void load_bias() { bias_ = {bias_of(feature_), bias_of(feature_ + 1)}; }

  void add_bias(float4& sums) const {
    if (kBias != Type::kNone) add_to(sums, {bias_.x, bias_.x, bias_.y, bias_.y});
  }

  void store(int fragment, float4 sums) const {
    add_bias(sums);
    store_token(fragment * kFragmentTokens, sums.x, sums.z);
    store_token(fragment * kFragmentTokens + 1, sums.y, sums.w);
  }

 protected:
  static constexpr int kValueBytes = value_bytes(kOutput);

  float bias_of(int feature) const {
    if (kBias == Type::kNone || feature >= kFeatures) return 0;
    return load_float<kBias>(operands_.out.bias, feature);
  }

  void store_token(u32 step, float first, float second) const {
    const bool has_first = step < tokens_left_;
    const bool has_second = has_first && feature_ + 1 < kFeatures;
    u8* to = first_ + u64(step) * (kRowFeatures * kValueBytes);
    if constexpr (kOutput == Type::kFp32) {
      if constexpr (kFeatures % 2 == 0) {
        if (has_first) *reinterpret_cast<float2*>(to) = {first, second};
      } else {
        if (has_first) reinterpret_cast<float*>(to)[0] = first;
        if (has_second) reinterpret_cast<float*>(to)[1] = second;
      }
    } else {
      const Pair pair = round_to<kOutput>(first, second);
      if constexpr (kFeatures % 2 == 0) {
        if (has_first) *reinterpret_cast<Pair*>(to) = pair;
      } else {
        if (has_first) reinterpret_cast<u16*>(to)[0] = pair;
        if (has_second) reinterpret_cast<u16*>(to)[1] = pair >> 16;
      }
    }
  }

  const Operands& operands_;
  int feature_;
  u32 tokens_left_;
  u8* first_;
  float2 bias_;
};
