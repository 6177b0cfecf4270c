// The stand-alone quantiser: any float type to plain codes and scales.
#include "activations/activations.cuh"

struct QuantizeOperands {
  Activations x;
  uint2* codes;
  u8* scales;
  int blocks;
};

constexpr int kThreads = THREADS;
constexpr int kLaneVectors = 2;
constexpr int kBlockLanes = kBlockVectors / kLaneVectors;

inline u32 encode(const Vector& vector, const Rounder& round) {
  // Times 2^-126, an element's exponent field and first mantissa bit are its code, subnormal or
  // not.
  const Pair to_code_bits = fields(1);
  constexpr int kCodeShift = kBf16MantissaBits - 1, kSignShift = 12;
  constexpr Pair kSigns = 0x80008000, kMagnitudes = 0x00070007;
  u32 codes = 0;
#pragma unroll
  for (int i = 0; i < kVectorValues / 2; ++i) {
    const Pair x = vector.pairs[i];
    // The sign comes from the input, because rounding to zero loses it.
    const Pair nibbles =
        (mul_bf16(round(x), to_code_bits) >> kCodeShift & kMagnitudes) | (x & kSigns) >> kSignShift;
    codes |= u32(u8(nibbles | nibbles >> 12)) << 8 * i;
  }
  return codes;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    quantize(const __grid_constant__ QuantizeOperands operands) {
  const u64 index = u64(blockIdx.x) * kThreads + threadIdx.x;
  const u32 row_lanes = operands.blocks * kBlockLanes;
  const int token = index / row_lanes;
  const VectorReader<Type::INPUT> reader(operands.x, operands.blocks, token,
                                         index % row_lanes * kLaneVectors);
  await_predecessor();
  release_successor();

  Vector vectors[kLaneVectors];
  reader.read(vectors);
  const u32 largest = max_across_lanes<1, kBlockLanes>(largest_magnitude(vectors));
  if (token >= operands.x.tokens) return;
  const u32 scale = scale_for(largest, operands.x.rule_carry);
  const Rounder round = Rounder::to_elements(scale);
  operands.codes[index] =
      scale != kNanScale ? uint2{encode(vectors[0], round), encode(vectors[1], round)} : uint2{};
  if (index % kBlockLanes == 0) operands.scales[index / kBlockLanes] = scale;
}
