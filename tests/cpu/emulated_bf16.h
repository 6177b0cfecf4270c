// The portable kernel, with avx512_bf16.h's two instructions as Intel's manual defines them.
#pragma once

#include <initializer_list>

#include "portable.h"

#define HAS_BF16_PRODUCT

inline Words bf16_elements(Words codes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    codes[lane] = kBf16Elements[codes[lane] & 0xF] | u32(kBf16Elements[codes[lane] >> 16 & 0xF])
                                                         << 16;
  }
  return codes;
}

INLINE Floats flushed(Floats values) {
  const Words bits = Words(values);
  return Floats((bits & kInfinity) == 0 ? bits & kSignBit : bits);
}

[[gnu::noinline]] inline void add_bf16_products(Floats& sum, Words weights, Words activations) {
  for (const int shift : {16, 0}) {
    const Floats w = flushed(Floats(weights >> shift << 16));
    const Floats x = flushed(Floats(activations >> shift << 16));
    // Within bf16_product.h's range the product is exact, so this rounds as a fused one would.
    sum = flushed(flushed(sum) + w * x);
  }
}
