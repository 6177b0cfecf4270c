// The portable kernel, with bf16_pairs.h's two instructions as Intel's manual defines them.
#pragma once

#include <initializer_list>

#include "isa/portable.h"

#define HAS_BF16_PRODUCT

inline Words look_up_halves(const u16* entries, Words codes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    codes[lane] = entries[codes[lane] & 0xF] | u32(entries[codes[lane] >> 16 & 0xF]) << 16;
  }
  return codes;
}

INLINE Floats flushed(Floats values) {
  const Words bits = Words(values);
  return Floats((bits & kInfinity) == 0 ? bits & kSignBit : bits);
}

// Of the low half of each lane. Within the kernels' ranges the product is exact, so this rounds as
// a fused one would.
INLINE void add_flushed_product(Floats& sum, Words weights, Words activations) {
  sum = flushed(flushed(sum) + flushed(Floats(weights << 16)) * flushed(Floats(activations << 16)));
}

[[gnu::noinline]] inline void add_bf16_products(Floats& sum, Words weights, Words activations) {
  for (const int shift : {16, 0}) add_flushed_product(sum, weights >> shift, activations >> shift);
}
