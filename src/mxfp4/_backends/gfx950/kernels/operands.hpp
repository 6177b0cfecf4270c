// The arguments of every kernel. _runtime/structs.py packs them as one `Operands`.
#pragma once

#include "builtins.hpp"

enum class Type { kNone, kBf16, kFp16, kFp32, kMxfp4 };

template <Type kType>
struct ElementOf {
  using type = float;
};
template <>
struct ElementOf<Type::kBf16> {
  using type = __bf16;
};
template <>
struct ElementOf<Type::kFp16> {
  using type = _Float16;
};
template <Type kType>
using Element = typename ElementOf<kType>::type;

struct Activations {
  const u8* values;  // floats, or plain codes
  const u8* scales;  // dense, beside plain codes
  u32 row_bytes;
  u32 tokens;      // for experts, picks
  u32 blocks;      // in a row
  u32 rule_carry;  // see quantize_vector()
};

struct Matrix {
  u8* codes;
  u8* scales;
};

struct Buffers {
  Matrix staged_x;  // what quantize.hip writes, and gemm_tiled.hip reads
  const u8* bias;
  Floats4* partial_sums;  // from gemm_fused.hip to sum_splits.hip
};

// Pick j of token t is number t * top_k + j. sort_picks.hip draws the last three.
struct Picks {
  const u32* ids;
  const u8* routing_weights;
  u32 id_words;  // 1 or 2
  u32 experts, top_k;
  u32* tiles;
  u32* sorted_picks;
  u32* sorted_rows;  // of x
};

struct Gate {
  u32 alpha, limit, up_offset;  // the bits of floats
  Matrix staged_out;            // from gemm_tiled.hip to its next launch
  u32 gate_cap, up_cap;         // the bits of floats, or 0 for none
};

struct Operands {
  Activations x;
  Matrix weight;
  u8* out;
  Buffers buffers;
  Picks picks;
  Gate gate;
};

// Defines a kernel that calls `run(operands)`. Its parameters are the bytes of an `Operands`. The
// first 14 words arrive in registers, which saves a trip to memory, but only if they are scalars.
#define KERNEL(name, threads)                                                                  \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void name( \
      const u8* x, const u8* x_scales, u32 row_bytes, u32 tokens, u32 blocks, u32 rule_carry,  \
      u8* codes, u8* scales, u8* out, Buffers buffers, Picks picks, Gate gate) {               \
    const Activations activations = {x, x_scales, row_bytes, tokens, blocks, rule_carry};      \
    run({activations, {codes, scales}, out, buffers, picks, gate});                            \
  }
