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

  void store(int fragment, float4 sums) const {
    if (kBias != Type::kNone) add_to(sums, {bias_.x, bias_.x, bias_.y, bias_.y});
    store_token(fragment * kFragmentTokens, sums.x, sums.z);
    store_token(fragment * kFragmentTokens + 1, sums.y, sums.w);
  }

 private:
  static constexpr int kValueBytes = kOutput == Type::kFp32 ? 4 : 2;

  float bias_of(int feature) const {
    if (kBias == Type::kNone || feature >= kFeatures) return 0;
    if (kBias == Type::kFp32) return reinterpret_cast<const float*>(operands_.out.bias)[feature];
    const u16 bits = reinterpret_cast<const u16*>(operands_.out.bias)[feature];
    return kBias == Type::kFp16 ? fp16_to_float(bits) : __uint_as_float(u32(bits) << 16);
  }

  void store_token(u32 step, float first, float second) const {
    const bool has_first = step < tokens_left_;
    const bool has_second = has_first && feature_ + 1 < kFeatures;
    u8* to = first_ + u64(step) * (kFeatures * kValueBytes);
    if constexpr (kOutput == Type::kFp32) {
      if constexpr (kFeatures % 2 == 0) {
        if (has_first) *reinterpret_cast<float2*>(to) = {first, second};
      } else {
        if (has_first) reinterpret_cast<float*>(to)[0] = first;
        if (has_second) reinterpret_cast<float*>(to)[1] = second;
      }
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
