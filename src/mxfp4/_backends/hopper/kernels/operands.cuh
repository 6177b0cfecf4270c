// The one argument that the GEMM kernels take, and the element types that they are compiled for.
#pragma once

#include "format.cuh"

enum class Type { kNone, kBf16, kFp16, kFp32, kMxfp4 };

// Rows start on 16-byte boundaries.
struct Activations {
  const u8* values;
  const u8* scales;  // dense [tokens, blocks]; for Type::kMxfp4 alone
  u32 row_bytes;
  u32 tokens;
  Pair rule_carry;
};

// In the shuffled layouts: see shuffled.cuh.
struct Weights {
  const u8* codes;
  const u8* scales;
};

struct Output {
  u8* values;
  const u8* bias;
};

// operands.py packs this field by field.
struct Operands {
  Activations x;
  Weights weights;
  Output out;
  u8* staged;  // a staging kernel's output, if one runs first: see scratch.cuh
};
