// Quantises activations with the hardware's FP4 convert.
//
// A lane takes a vector: the 8 values that make one word of codes. Four neighbouring lanes have a
// block, and half a wave has one k-tile of one token.
#pragma once

#include "shuffled.hpp"

constexpr u32 kVectorValues = 8, kVectorWords = kVectorValues / 2;
constexpr u32 kVectorsPerBlock = kBlockValues / kVectorValues;
constexpr u32 kVectorsPerKTile = kBlocksPerKTile * kVectorsPerBlock;

constexpr u32 kMantissaBits = 23;
constexpr u32 kMagnitudeBits = 0x7FFFFFFF, kInfinityBits = 0x7F800000;
constexpr u32 kLargestE2m1Exponent = 2;
constexpr u32 kNanScale = 255;

struct QuantizedVector {
  u32 codes;
  u32 scale;
};

// A scale byte, from the float32 bits of a finite block's largest magnitude. Adding `rule_carry`
// carries into the exponent exactly when the rule doubles the scale.
DEVICE u32 scale_for(u32 largest, u32 rule_carry) {
  const u32 exponent = (largest + rule_carry) >> kMantissaBits;
  return max(exponent, kLargestE2m1Exponent) - kLargestE2m1Exponent;
}

// The convert divides by a float's power of two, and ignores its mantissa.
DEVICE float divisor_for(u32 scale) { return bit_cast<float>(scale << kMantissaBits); }

using VectorFloats = Vector<float, kVectorValues>;

DEVICE u32 convert(VectorFloats x, u32 scale) {
  const float divisor = divisor_for(scale);
  u32 codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(0, x[0], x[1], divisor, 0);
  codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(codes, x[2], x[3], divisor, 1);
  codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(codes, x[4], x[5], divisor, 2);
  return __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(codes, x[6], x[7], divisor, 3);
}

template <Type kType>
struct InputVector;

template <>
struct InputVector<Type::kFp32> {
  static constexpr u32 kBytes = kVectorValues * sizeof(float);
  Words4 halves[2];

  DEVICE void load(const Buffer& from, u32 at) {
    halves[0] = from.words4(at), halves[1] = from.words4(at + sizeof(Words4));
  }
  DEVICE VectorFloats floats() const {
    return bit_cast<VectorFloats>(
        __builtin_shufflevector(halves[0], halves[1], 0, 1, 2, 3, 4, 5, 6, 7));
  }
  DEVICE u32 largest() const {
    return __builtin_reduce_max(bit_cast<Vector<u32, kVectorValues>>(floats()) & kMagnitudeBits);
  }
  DEVICE u32 codes(u32 scale) const { return convert(floats(), scale); }
};

template <typename Half>
struct HalfInputVector {
  static constexpr u32 kBytes = kVectorValues * sizeof(Half);
  Words4 pairs;

  DEVICE void load(const Buffer& from, u32 at) { pairs = from.words4(at); }
  DEVICE VectorFloats floats() const {
    return __builtin_convertvector(bit_cast<Vector<Half, kVectorValues>>(pairs), VectorFloats);
  }
  // Compared as integers, magnitudes keep their order, and NaN wins.
  DEVICE u32 largest() const {
    constexpr u32 kMagnitudes = 0x7FFF7FFF;
    Vector<u16, 2> both = {};
#pragma unroll
    for (u32 i = 0; i < kVectorWords; ++i) {
      both = __builtin_elementwise_max(both, bit_cast<Vector<u16, 2>>(pairs[i] & kMagnitudes));
    }
    return bit_cast<u32>(float(bit_cast<Half>(__builtin_reduce_max(both))));
  }
};

template <>
struct InputVector<Type::kFp16> : HalfInputVector<_Float16> {
  DEVICE u32 codes(u32 scale) const { return convert(floats(), scale); }
};

template <>
struct InputVector<Type::kBf16> : HalfInputVector<__bf16> {
  DEVICE u32 codes(u32 scale) const {
    const float divisor = divisor_for(scale);
    u32 codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(0, pair(0), divisor, 0);
    codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(codes, pair(1), divisor, 1);
    codes = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(codes, pair(2), divisor, 2);
    return __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(codes, pair(3), divisor, 3);
  }
  DEVICE Vector<__bf16, 2> pair(u32 i) const { return bit_cast<Vector<__bf16, 2>>(pairs[i]); }
};

template <>
struct InputVector<Type::kMxfp4> : QuantizedVector {
  static constexpr u32 kBytes = sizeof(u32);
};

// All four lanes of a block must call this together.
//
// AMD does not say what the convert makes of NaN or of subnormals, so neither reaches a result.
template <Type kType>
DEVICE QuantizedVector quantize_vector(const InputVector<kType>& vector, u32 rule_carry) {
  // From this scale up, a subnormal rounds to zero whether or not it is flushed first.
  constexpr u32 kLeastSafeScale = 3;
  constexpr u32 kLift = 32;

  const u32 largest = quad_max(vector.largest());
  const u32 scale = scale_for(largest, rule_carry);
  QuantizedVector result = {vector.codes(max(scale, kLeastSafeScale)), scale};
  const bool tiny = kType != Type::kFp16 && scale < kLeastSafeScale && largest != 0;
  if (__builtin_expect(tiny, false)) {
    result.codes = convert(vector.floats() * float(1ull << kLift), scale + kLift);
  }
  return largest < kInfinityBits ? result : QuantizedVector{0, kNanScale};
}

DEVICE QuantizedVector quantize_vector(const InputVector<Type::kMxfp4>& vector, u32) {
  return vector;
}

// Reads vectors of up to kTokens tokens. What lies past the last token or `end_block` is zeros.
template <Type kType, u32 kTokens>
class VectorReader {
 public:
  DEVICE VectorReader(const Activations& x, u32 first_token, u32 end_block)
      : x_(x),
        first_token_(first_token),
        tokens_(min(kTokens, x.tokens - first_token)),
        end_block_(end_block) {}

  DEVICE InputVector<kType> load(u32 token, u32 vector_in_row) const {
    constexpr u32 kBytes = InputVector<kType>::kBytes;
    const u32 block = vector_in_row / kVectorsPerBlock;
    const bool exists = token < tokens_ && block < end_block_;
    const Buffer values(x_.values + u64(first_token_) * x_.row_bytes, Buffer::kNowhere);
    const u32 at = exists ? token * x_.row_bytes + vector_in_row * kBytes : Buffer::kNowhere;
    InputVector<kType> vector;
    if constexpr (kType == Type::kMxfp4) {
      const Buffer scales(x_.scales + u64(first_token_) * x_.blocks, Buffer::kNowhere);
      vector.codes = values.word(at);
      vector.scale = scales.byte(exists ? token * x_.blocks + block : Buffer::kNowhere);
    } else {
      vector.load(values, at);
    }
    return vector;
  }

 private:
  const Activations& x_;
  u32 first_token_, tokens_, end_block_;
};
