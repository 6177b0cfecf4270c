// Rounds activations to the format that the call asks for. rescale.cuh has MXFP4's way into FP8.
#pragma once

#include "operands.cuh"
#include "ptx/sm89.cuh"

constexpr Format kFormat = Format::ACTIVATIONS;

// W4A8's activations: divided by the least power of two that brings them within 448, and rounded to
// E4M3. It is a floating-point format, so all but the tiniest values round alike whether that scale
// serves a token, a k-block or a block.
class Fp8Quantizer {
 public:
  // `largest` is from largest_magnitude(), over all the values that share the scale.
  Fp8Quantizer(Pair largest, Pair rule_carry)
      : scale_(max(ruled_exponent(largest, rule_carry), fields(kLargestExponent + 1)) -
               fields(kLargestExponent)),
        is_finite_(largest < twice(kBf16Infinity)) {}

  float token_scale() const { return __uint_as_float(is_finite_ ? scale_ << 16 : kFp32Nan); }

  // Four values to a word.
  template <int kVectors>
  void encode(const Vector (&vectors)[kVectors], u32 (&words)[2 * kVectors]) const {
    constexpr u32 kLowHalves = 0x5410;
#pragma unroll
    for (int i = 0; i < 2 * kVectors; ++i) {
      const Pair* pairs = vectors[i / 2].pairs + i % 2 * 2;
      words[i] = permute(encode(pairs[0]), encode(pairs[1]), kLowHalves);
    }
  }

  Pair rounded(Pair x) const {
#if USE_SM90
    const Pair halves = e4m3_to_fp16(encode(x));
    return round_to_bf16(fp16_to_float(halves) * token_scale(),
                         fp16_to_float(halves >> 16) * token_scale());
#else
    const float2 values = scaled(x);
    return round_to_bf16(nearest_e4m3(values.x) * token_scale(),
                         nearest_e4m3(values.y) * token_scale());
#endif
  }

 private:
  static constexpr int kLargestExponent = 8;

  float2 scaled(Pair x) const {
    constexpr u32 kHighHalf = 0xFFFF0000;
    const Pair pair = mul_bf16(x, fields(2 * kExponentBias) - scale_);
    return {__uint_as_float(pair << 16), __uint_as_float(pair & kHighHalf)};
  }

  u32 encode(Pair x) const {
    const float2 values = scaled(x);
    return round_to_e4m3(values.x, values.y);
  }

  // For GPUs with no FP8, and values within 448. Adding 1.5 * 2^20 times a value's binade leaves it
  // three mantissa bits. For E4M3's subnormals, its least normal number stands in for the binade.
  static float nearest_e4m3(float value) {
    constexpr u32 kExponentField = 0x7F800000;
    const float binade = fmaxf(__uint_as_float(__float_as_uint(value) & kExponentField), 0x1p-6f);
    const float magic = binade * 0x1.8p20f;
    return __fsub_rn(__fadd_rn(value, magic), magic);
  }

  Pair scale_;
  bool is_finite_;
};

// Rounds a lane's vectors of one MX block to kFormat, and leaves them in bf16, which holds either
// format exactly. kBlockVectors / kVectors neighbouring lanes share the block, and the whole warp
// must call.
template <int kVectors>
inline void round_in_place(Vector (&vectors)[kVectors], Pair rule_carry) {
  if (kFormat == Format::kUnquantized || Type::INPUT == Type::kMxfp4) return;
  const Pair largest = max_across_lanes<1, kBlockVectors / kVectors>(largest_magnitude(vectors));
  const u32 scale = scale_for(largest, rule_carry);
  const Rounder to_e2m1 = Rounder::to_elements(scale);
  const Fp8Quantizer to_e4m3(largest, rule_carry);
#pragma unroll
  for (Vector& vector : vectors) {
#pragma unroll
    for (Pair& pair : vector.pairs) {
      pair = kFormat == Format::kFp8 ? to_e4m3.rounded(pair)
                                     : mul_bf16(to_e2m1(pair), scale_as_bf16(scale));
    }
  }
}
