// Quantises a block of activations to FP4 or FP8, with the hardware's scaled converts.
#pragma once

#include "vectors.hpp"

constexpr u32 kMantissaBits = 23;
constexpr u32 kMagnitudeBits = 0x7FFFFFFF, kInfinityBits = 0x7F800000;
constexpr u32 kNanScale = 255;

// A scaled convert takes a float's power of two, and ignores its mantissa.
DEVICE float convert_scale(u32 scale) { return bit_cast<float>(scale << kMantissaBits); }

DEVICE Vector<__bf16, 2> bf16_pair(u32 word) { return bit_cast<Vector<__bf16, 2>>(word); }

struct E2m1 {
  using Codes = u32;
  static constexpr u32 kLargestExponent = 2, kLeastScale = 0;
  // From this scale up, a subnormal rounds to zero whether or not it is flushed first.
  static constexpr u32 kLeastSafeScale = 3;

  static DEVICE u32 carry(u32 rule_carry) { return rule_carry; }

  static DEVICE Codes convert(VectorFloats x, float divisor) {
    u32 codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(0, x[0], x[1], divisor, 0);
    codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(codes, x[2], x[3], divisor, 1);
    codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(codes, x[4], x[5], divisor, 2);
    return __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(codes, x[6], x[7], divisor, 3);
  }
  static DEVICE Codes convert_bf16(Words4 x, float divisor) {
    u32 codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(0, bf16_pair(x[0]), divisor, 0);
    codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(codes, bf16_pair(x[1]), divisor, 1);
    codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(codes, bf16_pair(x[2]), divisor, 2);
    return __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(codes, bf16_pair(x[3]), divisor, 3);
  }
};

// The MFMA takes a scale for each block, so no pass over the whole token is needed.
struct E4m3 {
  using Codes = Vector<u32, 2>;
  static constexpr u32 kLargestExponent = 8, kLeastScale = 1, kLeastSafeScale = 11;

  static DEVICE u32 carry(u32) { return 0x1FFFFF; }  // above 448, which is 1.75 * 2^8

  static DEVICE Codes convert(VectorFloats x, float divisor) {
    const auto word = [&](u32 i) INLINE {
      const auto low = __builtin_amdgcn_cvt_scalef32_pk_fp8_f32(kNone, x[i], x[i + 1], divisor, 0);
      return bit_cast<u32>(
          __builtin_amdgcn_cvt_scalef32_pk_fp8_f32(low, x[i + 2], x[i + 3], divisor, 1));
    };
    return {word(0), word(4)};
  }
  static DEVICE Codes convert_bf16(Words4 x, float divisor) {
    const auto word = [&](u32 i) INLINE {
      const auto low =
          __builtin_amdgcn_cvt_scalef32_pk_fp8_bf16(kNone, bf16_pair(x[i]), divisor, 0);
      return bit_cast<u32>(
          __builtin_amdgcn_cvt_scalef32_pk_fp8_bf16(low, bf16_pair(x[i + 1]), divisor, 1));
    };
    return {word(0), word(2)};
  }

 private:
  static constexpr Vector<short, 2> kNone = {};
};

// As float32 bits. Compared as integers, magnitudes keep their order, and NaN wins.
template <Type kType>
DEVICE u32 largest_magnitude(const InputVector<kType>& vector) {
  if constexpr (kType == Type::kFp32) {
    return __builtin_reduce_max(bit_cast<Vector<u32, kVectorValues>>(vector) & kMagnitudeBits);
  } else {
    constexpr u32 kMagnitudes = 0x7FFF7FFF;
    Vector<u16, 2> both = {};
#pragma unroll
    for (u32 i = 0; i < kVectorWords; ++i) {
      const u32 magnitudes = vector.pieces[0][i] & kMagnitudes;
      both = __builtin_elementwise_max(both, bit_cast<Vector<u16, 2>>(magnitudes));
    }
    return bit_cast<u32>(float(bit_cast<Element<kType>>(__builtin_reduce_max(both))));
  }
}

template <typename Narrow>
struct QuantizedVector {
  typename Narrow::Codes codes;
  u32 scale;
};

// All four lanes of a block must call this together. Adding `rule_carry` to the bits of the largest
// magnitude carries into the exponent exactly when the rule doubles the scale.
//
// AMD does not say what the converts make of NaN or of subnormals, so neither reaches a result.
template <typename Narrow, Type kType>
DEVICE QuantizedVector<Narrow> quantize_vector(const InputVector<kType>& vector, u32 rule_carry) {
  constexpr u32 kLift = 32, kExponent = Narrow::kLargestExponent;

  const u32 largest = quad_max(largest_magnitude(vector));
  const u32 exponent = (largest + Narrow::carry(rule_carry)) >> kMantissaBits;
  const u32 scale = max(exponent, kExponent + Narrow::kLeastScale) - kExponent;
  const float divisor = convert_scale(max(scale, Narrow::kLeastSafeScale));
  typename Narrow::Codes codes;
  if constexpr (kType == Type::kBf16) {
    codes = Narrow::convert_bf16(vector.pieces[0], divisor);
  } else {
    codes = Narrow::convert(vector.floats(), divisor);
  }
  const bool tiny = kType != Type::kFp16 && scale < Narrow::kLeastSafeScale && largest != 0;
  if (__builtin_expect(tiny, false)) {
    codes = Narrow::convert(vector.floats() * float(1ull << kLift), convert_scale(scale + kLift));
  }
  if (largest >= kInfinityBits) return {{}, kNanScale};
  return {codes, scale};
}

template <typename Narrow>
DEVICE QuantizedVector<Narrow> quantize_vector(const InputVector<Type::kMxfp4>& vector, u32) {
  return {vector.codes, vector.scale};
}
