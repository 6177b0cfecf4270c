// The one argument that the GEMM kernels take, and the element types that they are compiled for.
#pragma once

#include "format/format.cuh"

enum class Type { kNone, kBf16, kFp16, kFp32, kMxfp4 };
// What activations are rounded to before they are multiplied.
enum class Format { kMxfp4, kFp8, kUnquantized };

// Only a dense product that has something fused into it defines these.
#ifndef GAIN
#define GAIN kNone
#define EPS 0
#endif
#ifndef RESIDUAL
#define RESIDUAL kNone
#endif
#ifndef WEIGHT_IS_HALVES
#define WEIGHT_IS_HALVES 0
#endif

constexpr int value_bytes(Type type) { return type == Type::kFp32 ? 4 : 2; }

template <Type kType>
inline Pair round_to(float first, float second) {
  return kType == Type::kBf16 ? round_to_bf16(first, second) : round_to_fp16(first, second);
}

template <Type kType>
inline float widen(u16 bits) {
  return kType == Type::kFp16 ? fp16_to_float(bits) : __uint_as_float(u32(bits) << 16);
}

// It reads past L1, which may be stale before a kernel's wait for its predecessor.
template <Type kType>
inline float load_float(const u8* values, int index) {
  if (kType == Type::kFp32) return __ldcg(reinterpret_cast<const float*>(values) + index);
  return widen<kType>(__ldcg(reinterpret_cast<const u16*>(values) + index));
}

// Rounds them, and stores them at once. `first` must be a multiple of their number.
template <Type kType, int kValues>
inline void store_floats(u8* to, u64 first, const float (&values)[kValues]) {
  constexpr int kBytes = kValues * value_bytes(kType);
  to += first * value_bytes(kType);
  if constexpr (kBytes == sizeof(u16)) {
    *reinterpret_cast<u16*>(to) = round_to<kType>(values[0], 0);
  } else {
    struct alignas(kBytes < 16 ? kBytes : 16) Words {
      u32 at[kBytes / sizeof(u32)];
    } words;
#pragma unroll
    for (int i = 0; i < kBytes / sizeof(u32); ++i) {
      words.at[i] = kType == Type::kFp32 ? __float_as_uint(values[i])
                                         : round_to<kType>(values[2 * i], values[2 * i + 1]);
    }
    *reinterpret_cast<Words*>(to) = words;
  }
}

// Rows start on 16-byte boundaries.
struct Activations {
  const u8* values;
  const u8* scales;  // dense [tokens, blocks]; for Type::kMxfp4 alone
  const u8* gain;    // of a norm
  u32 row_bytes;
  u32 tokens;
  Pair rule_carry;  // encodes the scale rule: see ruled_exponent() in format.cuh
};

// In the shuffled layouts: see shuffled.cuh.
struct Weights {
  const u8* codes;
  const u8* scales;
};

struct Output {
  u8* values;
  const u8* bias;
  const u8* residual;
  // Where a gate writes the next product's tiles: their tokens, and 2^34 / that, rounded up.
  u32 tile_tokens, tile_reciprocal;
};

// For a GEMM that follows a staging kernel: see scratch.cuh.
struct Staging {
  u8* scratch;
  u32 tile_tokens;
  u32 max_scale_ctas;      // none unless the GEMM is persistent and rescales its weights
  u32 prefetches_weights;  // whether the staging kernel brings all of them into L2
};

// For gemm_persistent's scheduler, which cannot afford to divide: see scheduler.cuh.
struct Schedule {
  u32 token_tiles;
  u32 whole_tiles;            // the output tiles before the first that is split along K
  u32 last_group_reciprocal;  // 2^31 / the token tiles in the last raster group, rounded up
};

struct Operands {
  Activations x;
  Weights weights;
  Output out;
  Staging staging;
  Schedule schedule;

  // The row of x that holds a token.
  u32 row_of(u32 token) const { return token; }
};
