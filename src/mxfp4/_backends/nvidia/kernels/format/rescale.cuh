// The rescale, which turns MXFP4 into E4M3 with no rounding.
//
// Divide some MX blocks by the largest of their scales, the max scale, and multiply them by 2^6. A
// block's scale gap is how many powers of two its scale lies below the max scale. Its non-zero
// magnitudes then lie in 2^-gap * [32, 384], which E4M3 holds exactly while the gap is small. A
// non-zero block whose gap is too large becomes NaN. The GEMM finds the NaN in its sums and
// recomputes them on the bf16 tensor cores, so no flag has to travel with the data.
#pragma once

#include "format/format.cuh"
#include "ptx/mma.cuh"
#include "ptx/sm89.cuh"

constexpr int kRescaleExponent = 6;
constexpr u32 kE4m3Nans = 0x7F7F7F7F;

// ---- Weights: one max scale for each row, over a whole split of K ----

// E5M2 takes the same rescale, with 2^13 for 2^6, and allows a larger scale gap.
enum class Fp8 { kE4m3, kE5m2 };

// A look-up table from E2M1 codes to rescaled FP8 bytes, for one scale gap.
//
// permute() (prmt) looks four codes up at once in a table of eight bytes. But where bit 3 of a
// code, its sign, is set, it returns the entry's top bit spread over the byte. So with the entries'
// top bits clear, it gives zero for negative codes. A second look-up with the signs flipped gives
// zero for the positive ones. Its entries are halved, to clear their top bit, and the multiply-add
// that joins the two doubles them again.
template <Fp8 kFp8>
struct alignas(16) WeightTable {
  static constexpr int kExponent = kFp8 == Fp8::kE4m3 ? kRescaleExponent : 13;
  // Clamping the max scale to at least this keeps dequant_scale() a normal number.
  static constexpr int kLeastMaxScale = kExponent + 1;

  uint2 positive, half_negative;

  // Multiplying by this undoes the rescale.
  static float dequant_scale(int max_scale) { return fp32_power_of_two(max_scale - kExponent); }

  // The table for too large a gap. With top bits set, both signs of a non-zero code give NaN.
  static WeightTable too_wide() { return {{0xFFFFFF00, 0xFFFFFFFF}, {0, 0}}; }

  static WeightTable for_scale_gap(int scale_gap) {
    // At this gap, 0.5 becomes the smallest subnormal whose byte can be halved without loss.
    constexpr int kLargestScaleGap = kFp8 == Fp8::kE4m3 ? 13 : 27;
    if (scale_gap > kLargestScaleGap) return too_wide();
    const float one = fp32_power_of_two(kExponentBias + kExponent - scale_gap);
    const uint2 sizes = {two_bytes(0, 0.5f * one) | two_bytes(one, 1.5f * one) << 16,
                         two_bytes(2 * one, 3 * one) | two_bytes(4 * one, 6 * one) << 16};
    return {sizes, {(sizes.x | kByteSigns) / 2, (sizes.y | kByteSigns) / 2}};
  }

  uint2 dequantize(u32 codes) const {
    const u32 flipped = codes ^ ~kCodeMagnitudes;
    return {look_up(codes, flipped), look_up(high_half(codes), high_half(flipped))};
  }

 private:
  static u32 two_bytes(float first, float second) {
    return kFp8 == Fp8::kE4m3 ? round_to_e4m3(first, second) : round_to_e5m2(first, second);
  }

  u32 look_up(u32 codes, u32 flipped) const {
    return permute(half_negative.x, half_negative.y, flipped) * 2 +
           permute(positive.x, positive.y, codes);
  }
};

// ---- Activations: one max scale for each token, over a k-block or over all of K ----

struct BlockScale {
  Pair largest;
  Pair exponent;  // from ruled_exponent(): the scale's, plus kLargestE2m1Exponent

  // kBlockVectors / kVectors neighbouring lanes share the MX block, and the whole warp must call.
  template <int kVectors>
  static BlockScale of(const Vector (&vectors)[kVectors], Pair rule_carry) {
    const Pair largest = max_across_lanes<1, kBlockVectors / kVectors>(largest_magnitude(vectors));
    return {largest, ruled_exponent(largest, rule_carry)};
  }
};

// The largest scale gap that activations may have. Reaching E4M3's subnormals costs a
// multiplication.
enum class GapLimit { kNormals = 11, kWithSubnormals = 14 };

template <GapLimit kGapLimit>
class ActivationRescale {
 public:
  // `max_scale` is the largest BlockScale::exponent of the blocks that are rescaled together.
  explicit ActivationRescale(Pair max_scale) : max_scale_(max(max_scale, kFloor)) {}

  // The token scale: multiplying by it undoes the rescale.
  float token_scale() const {
    return __uint_as_float((max_scale_ - fields(kLargestE2m1Exponent + kRescaleExponent)) << 16);
  }

  bool fits(BlockScale scale) const {
    return max_scale_ < kCeiling &&
           (max_scale_ - scale.exponent <= fields(kLargestScaleGap) || scale.largest == 0);
  }

  // Quantises vectors of one MX block to MXFP4, and writes them as rescaled E4M3, four to a word.
  template <int kVectors>
  void encode(const Vector (&vectors)[kVectors], BlockScale scale,
              u32 (&words)[2 * kVectors]) const {
    const Pair scale_gap = max_scale_ - scale.exponent;
    const Rounder round(kCeiling - max_scale_,
                        fields(kMaxScaleField) - min(scale_gap, fields(kLargestScaleGap)));
    auto rescaled = [&](Pair x) {
      // With kFieldOffset taken off the exponent, bf16's subnormals line up with E4M3's.
      return kGapLimit == GapLimit::kNormals
                 ? round(x)
                 : mul_bf16(round(x), fields(kExponentBias - kFieldOffset));
    };
#pragma unroll
    for (int i = 0; i < 2 * kVectors; ++i) {
      const Pair* pairs = vectors[i / 2].pairs + i % 2 * 2;
      const Pair first = rescaled(pairs[0]), second = rescaled(pairs[1]);
      words[i] = permute(first << kMantissaGap, second << kMantissaGap, kHighBytes) |
                 (permute(first, second, kHighBytes) & kByteSigns);
    }
    if (!fits(scale)) words[0] = kE4m3Nans;  // one NaN makes the whole sum NaN
  }

 private:
  static constexpr int kLargestScaleGap = int(kGapLimit);
  // The gain makes each bf16 exponent field 96 + E4M3's own, so that after a left shift by four
  // bits the high byte holds the E4M3 magnitude.
  static constexpr int kE4m3Bias = 7, kFieldOffset = 96, kMantissaGap = 4;
  static constexpr int kMaxScaleField = kFieldOffset + kE4m3Bias + kRescaleExponent;
  // With the max scale at least kFloor, a block so small that its scale byte would be clamped to 0
  // has too large a gap, so the clamp is never needed here. At kCeiling the gain underflows;
  // infinity and NaN are above it.
  static constexpr Pair kFloor = fields(kLargestE2m1Exponent + kLargestScaleGap);
  static constexpr Pair kCeiling = fields(kLargestE2m1Exponent + kMaxScaleField + kExponentBias);

  Pair max_scale_;
};
