// The instructions of the kernel for any CPU with AVX-512 VNNI.
#pragma once

#include "isa/avx512.h"

constexpr bool kAddersAreIdle = false;
constexpr int kIntegerBias = kLargestInteger;

INLINE Words biased_integers(Words codes) {
  const __m512i table = _mm512_broadcast_i32x4(__m128i(kIntegers + kIntegerBias));
  return Words(_mm512_shuffle_epi8(table, __m512i(codes & kLowNibbles)));
}
