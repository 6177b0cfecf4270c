// The epilogue: adds the bias and the residual to an accumulator fragment, converts it and stores
// it.
#pragma once

#include "weights/weights.cuh"

constexpr Type kResidual = Type::RESIDUAL;

// Two neighbouring values of the residual. They stay as they were loaded until they are added, so
// that the load can be in flight meanwhile.
class ResidualPair {
 public:
  // The residual has the output's shape, so `output`, where the two will go, says which they are.
  template <Type kOutput, bool kIsAligned>
  void load(const Output& out, const u8* output, bool has_first, bool has_second) {
    constexpr int kBytes = value_bytes(kResidual), kOutputBytes = value_bytes(kOutput);
    const u8* from = out.residual + u64(output - out.values) / kOutputBytes * kBytes;
    if constexpr (kResidual == Type::kFp32) {
      if (has_first) words_.x = __ldcg(reinterpret_cast<const u32*>(from));
      if (has_second) words_.y = __ldcg(reinterpret_cast<const u32*>(from) + 1);
    } else if constexpr (kResidual != Type::kNone && kIsAligned) {
      if (has_first) words_.x = __ldcg(reinterpret_cast<const Pair*>(from));
    } else if constexpr (kResidual != Type::kNone) {
      if (has_first) words_.x = __ldcg(reinterpret_cast<const u16*>(from));
      if (has_second) words_.x |= u32(__ldcg(reinterpret_cast<const u16*>(from) + 1)) << 16;
    }
  }

  void add_to(float& first, float& second) const {
    if constexpr (kResidual == Type::kFp32) {
      first += __uint_as_float(words_.x), second += __uint_as_float(words_.y);
    } else if constexpr (kResidual != Type::kNone) {
      first += widen<kResidual>(words_.x), second += widen<kResidual>(words_.x >> 16);
    }
  }

 private:
  uint2 words_ = {};
};

// A lane's share of the residual for one fragment.
struct Residual {
  ResidualPair of_token[2];
};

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

  Residual load_residual(int fragment) const {
    Residual residual;
#pragma unroll
    for (int token = 0; token < 2; ++token) {
      const u32 step = fragment * kFragmentTokens + token;
      const bool has_first = step < tokens_left_;
      residual.of_token[token].load<kOutput, kFeatures % 2 == 0>(
          operands_.out, place(step), has_first, has_first && feature_ + 1 < kFeatures);
    }
    return residual;
  }

  void store(int fragment, float4 sums, const Residual& residual = {}) const {
    add_bias(sums);
    residual.of_token[0].add_to(sums.x, sums.z), residual.of_token[1].add_to(sums.y, sums.w);
    store_token(fragment * kFragmentTokens, sums.x, sums.z);
    store_token(fragment * kFragmentTokens + 1, sums.y, sums.w);
  }

 protected:
  static constexpr int kValueBytes = value_bytes(kOutput);

  float bias_of(int feature) const {
    if (kBias == Type::kNone || feature >= kFeatures) return 0;
    return load_float<kBias>(operands_.out.bias, feature);
  }

  u8* place(u32 step) const { return first_ + u64(step) * (kRowFeatures * kValueBytes); }

  void store_token(u32 step, float first, float second) const {
    const bool has_first = step < tokens_left_;
    const bool has_second = has_first && feature_ + 1 < kFeatures;
    u8* to = place(step);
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
