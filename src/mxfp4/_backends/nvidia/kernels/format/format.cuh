// MXFP4 arithmetic on pairs of bf16 values: choosing a scale, rounding to E2M1, and dequantising. A
// "block" is an MX block: 32 four-bit codes that share one scale byte.
#pragma once

#include "ptx/portable.cuh"

constexpr int kBlockValues = 32;
constexpr int kBlockBytes = 16;
// A vector is the 8 values of one 16-byte bf16 load, or of one 32-bit word of codes.
constexpr int kVectorValues = 8;
constexpr int kBlockVectors = kBlockValues / kVectorValues;
// A k-block is the main loop's step along K: four MX blocks, one for each lane of a quad.
constexpr int kBlocksPerKBlock = 4;
constexpr int kVectorsPerKBlock = kBlocksPerKBlock * kBlockVectors;
constexpr int kValuesPerKBlock = kBlocksPerKBlock * kBlockValues;

constexpr int kExponentBias = 127;
constexpr int kLargestE2m1Exponent = 2;
constexpr int kNanScale = 255;
constexpr int kBf16MantissaBits = 7, kFp32MantissaBits = 23;
constexpr u32 kBf16Infinity = 0x7F80;
constexpr u32 kFp32Nan = 0x7FFFFFFF;
constexpr u32 kBf16Magnitude = 0x7FFF;
constexpr u32 kByteSigns = 0x80808080;
constexpr u32 kCodeMagnitudes = 0x77777777;
constexpr u32 kHighBytes = 0x7531;  // permute() selector: the high byte of four 16-bit values

struct Vector {
  Pair pairs[kVectorValues / 2];
};

// A 16-bit number in both halves. Sums and differences of these work on both at once, as long as
// the result is not negative.
constexpr Pair twice(int value) { return u16(value) * 0x10001u; }
// `exponent` in the exponent field of both bf16 halves, which is also a pair of powers of two.
constexpr Pair fields(int exponent) { return twice(exponent * (1 << kBf16MantissaBits)); }

inline float fp32_power_of_two(int exponent_field) {
  return __int_as_float(exponent_field << kFp32MantissaBits);
}

// In both halves. NaN wins, and as an integer compares above infinity.
inline Pair larger_magnitude(Pair pair) {
  constexpr u32 kSwapHalves = 0x1032;
  return max_magnitude_bf16(pair, permute(pair, 0, kSwapHalves)) & twice(kBf16Magnitude);
}

template <int kVectors>
inline Pair largest_magnitude(const Vector (&vectors)[kVectors]) {
  Pair largest;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const Pair* p = vectors[i].pairs;
    Pair own = max_magnitude_bf16(max_magnitude_bf16(p[0], p[1]), max_magnitude_bf16(p[2], p[3]));
    largest = i == 0 ? own : max_magnitude_bf16(largest, own);
  }
  return larger_magnitude(largest);
}

// Extends a maximum that kFrom neighbouring lanes agree on to kTo lanes.
template <int kFrom, int kTo>
inline u32 max_across_lanes(u32 value) {
#pragma unroll
  for (int step = kFrom; step < kTo; step *= 2) {
    value = max(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

// The bf16 exponent fields of four times a block's scale, before clamping. `rule_carry` encodes the
// scale rule: added to the largest magnitude, it carries into the exponent exactly when the rule
// doubles the scale.
inline Pair ruled_exponent(Pair largest, Pair rule_carry) {
  return (largest + rule_carry) & fields(-1);
}

// The E8M0 scale byte of a block with this largest magnitude.
inline u32 scale_for(Pair largest, Pair rule_carry) {
  const int exponent = u16(ruled_exponent(largest, rule_carry)) >> kBf16MantissaBits;
  return largest < twice(kBf16Infinity) ? max(exponent - kLargestE2m1Exponent, 0) : kNanScale;
}

// Rounds values to the E2M1 grid of one scale, and multiplies them by a power of two on the way.
//
// This is magic-number rounding. Adding 1.5 * 2^6 times a value's own binade leaves it one mantissa
// bit, so the adder rounds to nearest even for us. For values below the scale, which are E2M1's
// subnormals, the scale stands in for the binade.
class Rounder {
 public:
  // Both are powers of two: `gain` multiplies the values, and `gained_scale` is the scale times
  // that.
  Rounder(Pair gain, Pair gained_scale)
      : gain_(gain),
        binade_to_magic_(twice(gain + kTimes96 - kExponentBias * kExponentStep)),
        least_magic_(gained_scale + twice(kTimes96)),
        limit_(gained_scale + twice(kTimes6)) {}

  // The results are E2M1 values themselves.
  static Rounder to_elements(u32 scale) {
    return {fields(2 * kExponentBias) - scale * fields(1), fields(kExponentBias)};
  }

  Pair operator()(Pair x) const {
    Pair magic = add_then_max_int16(x & twice(kBf16Infinity), binade_to_magic_, least_magic_);
    return min_magnitude_bf16(sub_bf16(fma_bf16(x, gain_, magic), magic), limit_);
  }

 private:
  static constexpr int kExponentStep = 1 << kBf16MantissaBits;
  // Added to the bits of a bf16 power of two, these multiply it by 96 and by 6.
  static constexpr int kTimes96 = 6 * kExponentStep + kExponentStep / 2;
  static constexpr int kTimes6 = 2 * kExponentStep + kExponentStep / 2;
  Pair gain_, binade_to_magic_, least_magic_, limit_;
};

// A scale byte as bf16, which holds every one: byte 0 is a subnormal.
inline Pair scale_as_bf16(u32 scale) {
  constexpr Pair kSmallest = 0x00400040, kNan = 0x7FC07FC0;
  return scale == 0 ? kSmallest : scale == kNanScale ? kNan : scale * fields(1);
}

// Looks eight codes up in a table of eight bytes, ignoring their signs.
inline uint2 look_up_magnitudes(u32 codes, uint2 table) {
  u32 magnitudes = codes & kCodeMagnitudes;
  return {permute(table.x, table.y, magnitudes), permute(table.x, table.y, high_half(magnitudes))};
}

// The same, with each code's sign in bit 7 of its byte.
inline uint2 look_up_signed(u32 codes, uint2 table) {
  // An odd code's sign is in bit 7 of its byte already, and a shift brings an even code's there.
  constexpr u32 kInterleaveLow = 0x5140, kInterleaveHigh = 0x7362;
  uint2 bytes = look_up_magnitudes(codes, table);
  return {bytes.x | (permute(codes << 4, codes, kInterleaveLow) & kByteSigns),
          bytes.y | (permute(codes << 4, codes, kInterleaveHigh) & kByteSigns)};
}

// With its sign in bit 15 and its other bits in 6 to 8, a code read as bf16 is its value over
// 2^126.
constexpr int kCodeExponent = 126;

// Eight codes read so, times `gain`. Pair i holds codes i and i + 4.
inline Vector codes_times(u32 codes, Pair gain) {
  // Two codes share each half: one in place, and the other four bits below.
  constexpr Pair kTwoMagnitudes = twice(0x01DC), kOneCode = twice(0x81C0);
  const Pair low = select_bits(codes << 2, codes << 8, kTwoMagnitudes);
  const Pair high = select_bits(codes >> 6, codes, kTwoMagnitudes);
  return {{mul_bf16(low << 4 & kOneCode, gain), mul_bf16(low & kOneCode, gain),
           mul_bf16(high << 4 & kOneCode, gain), mul_bf16(high & kOneCode, gain)}};
}

// Eight codes times their scale. bf16 holds each result exactly, up to its largest number.
inline Vector dequantize_to_bf16(u32 codes, Pair scale) {
  // The low and the high bytes of 0, 0.5, 1, 1.5, 2, 3, 4 and 6 in bf16.
  uint2 low = look_up_magnitudes(codes, {0xC0800000, 0xC0804000});
  uint2 high = look_up_signed(codes, {0x3F3F3F00, 0x40404040});
  constexpr u32 kFirstPair = 0x5140, kSecondPair = 0x7362;
  return {{mul_bf16(permute(low.x, high.x, kFirstPair), scale),
           mul_bf16(permute(low.x, high.x, kSecondPair), scale),
           mul_bf16(permute(low.y, high.y, kFirstPair), scale),
           mul_bf16(permute(low.y, high.y, kSecondPair), scale)}};
}
