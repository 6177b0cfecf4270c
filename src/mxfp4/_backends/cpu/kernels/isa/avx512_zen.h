// The instructions of the kernel for AMD's CPUs with AVX-512 VNNI, which also have VBMI and bf16.
#pragma once

#include "isa/avx512.h"
#include "isa/bf16_pairs.h"

// Four units add vectors, and only two of them multiply.
constexpr bool kAddersAreIdle = true;
constexpr int kIntegerBias = 2 * kLargestInteger;

INLINE Words biased_integers(Words codes) {
  // The look-up reads six bits, and the table repeats every four.
  const __m512i table = _mm512_broadcast_i32x4(__m128i(kIntegers + kIntegerBias));
  return Words(_mm512_permutexvar_epi8(__m512i(codes), table));
}
