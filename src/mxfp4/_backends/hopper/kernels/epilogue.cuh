// The epilogue: adds the bias to an accumulator fragment, converts it and stores it.
#pragma once

#include "weights.cuh"

template <Type kOutput, Type kBias>
class Epilogue {
 public:
  Epilogue(const Operands& operands, int warp_tile, int first_token)
      : Epilogue(operands, warp_tile, first_token, operands.x.tokens) {}

  Epilogue(const Operands& operands, int warp_tile, int first_token, int end_token)
      : operands_(operands), feature_(warp_tile * kFragmentFeatures + 2 * quad_index()) {
    const int token = first_token + 2 * index_in_quad();
    tokens_left_ = feature_ < kFeatures ? max(end_token - token, 0) : 0;
    first_ = operands.out.values + (i64(token) * kFeatures + feature_) * kValueBytes;
    pin(tokens_left_), pin(first_);
  }

  // Separate from store(), so that a kernel can hide the load behind its main loop.
  void load_bias() { bias_ = {bias_of(feature_), bias_of(feature_ + 1)}; }

  void store(int fragment, float4 sums) const { store_as_is(fragment, with_bias(sums)); }

  float4 with_bias(float4 sums) const {
    if (kBias != Type::kNone) add_to(sums, {bias_.x, bias_.x, bias_.y, bias_.y});
    return sums;
  }

  void store_as_is(int fragment, float4 values) const {
    store_token(fragment * kFragmentTokens, values.x, values.z);
    store_token(fragment * kFragmentTokens + 1, values.y, values.w);
  }

  // Reads a fragment back from the output, with zeros where it lies out of bounds.
  float4 stored(int fragment) const {
    const u32 step = fragment * kFragmentTokens;
    return {stored(step, 0), stored(step + 1, 0), stored(step, 1), stored(step + 1, 1)};
  }

 private:
  static constexpr int kValueBytes = kOutput == Type::kFp32 ? 4 : 2;

  template <Type kType>
  static float value_at(const u8* values, int index) {
    if (kType == Type::kFp32) return reinterpret_cast<const float*>(values)[index];
    const u16 bits = reinterpret_cast<const u16*>(values)[index];
    return kType == Type::kFp16 ? fp16_to_float(bits) : __uint_as_float(u32(bits) << 16);
  }

  float bias_of(int feature) const {
    if (kBias == Type::kNone || feature >= kFeatures) return 0;
    return value_at<kBias>(operands_.out.bias, feature);
  }

  u8* token_at(u32 step) const { return first_ + u64(step) * (kFeatures * kValueBytes); }

  float stored(u32 step, int second) const {
    const bool inside = step < tokens_left_ && feature_ + second < kFeatures;
    return inside ? value_at<kOutput>(token_at(step), second) : 0;
  }

  void store_token(u32 step, float first, float second) const {
    const bool has_first = step < tokens_left_;
    const bool has_second = has_first && feature_ + 1 < kFeatures;
    u8* to = token_at(step);
    if constexpr (kOutput == Type::kFp32) {
      if (has_first) reinterpret_cast<float*>(to)[0] = first;
      if (has_second) reinterpret_cast<float*>(to)[1] = second;
    } else {
      const Pair pair =
          kOutput == Type::kBf16 ? round_to_bf16(first, second) : round_to_fp16(first, second);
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
