// The instructions of the portable kernel, as 128-bit vectors that the compiler maps to its target.
//
// This is all that differs between kernels: a new instruction set defines these names.
#pragma once

#include "format/format.h"

// A lane is 32 bits. In a product, each lane works for one row of the weight.
constexpr int kLanes = 4;
// The most rows of activations in a register tile.
constexpr int kTileRows = 4;
// Whether to trade multiplies for twice as many additions, as paired_product.h does.
constexpr bool kAddersAreIdle = false;
constexpr int kIntegerBias = kLargestInteger;

using Words = Vector<u32, kLanes>;
using Floats = Vector<float, kLanes>;

// kIntegers of the low nibble of each byte, plus kIntegerBias.
INLINE Words biased_integers(Words codes) {
  const auto bytes = Vector<i8, sizeof codes>(codes);
  const auto code = bytes & kLargestCode;
  // Steps between codes are 1 up to code 4, then 2, 2 and 4.
  const auto size = code + ((code - 4) & (code > 4)) + (2 & (code == kLargestCode));
  const auto negative = (bytes & kCodeSign) != 0;
  return Words((size ^ negative) - negative + kIntegerBias);
}

// kElements of one nibble of each lane.
INLINE Floats elements(Words codes, int nibble) {
  codes >>= nibble * kCodeBits;
  // From code 2 up, the code's bits are the float's. 0 and 1 are E2M1's subnormals.
  using Ints = Vector<i32, kLanes>;
  const Ints code = Ints(codes & kLargestCode);
  const Words normal = Words(code & (code > 1)) << (kMantissaBits - 1);
  const Words size = normal + (Words(code > 0) & power_of_two(-1));
  return Floats(size | (codes << (32 - kCodeBits) & kSignBit));
}

// Narrows lanes whose values fit in a byte.
INLINE Vector<u8, kBlockBytes> low_bytes(const Words (&words)[kBlockBytes / kLanes]) {
  using Bytes = Vector<u8, kBlockBytes>;
  return shuffle<even_lane>(shuffle<even_lane>(Bytes(words[0]), Bytes(words[1])),
                            shuffle<even_lane>(Bytes(words[2]), Bytes(words[3])));
}

// In each lane, a seed plus a block's 32 products of unsigned weight bytes and signed activation
// bytes, given four at a time. The seed is passed twice, to be added where that is cheaper.
class BlockSum {
 public:
  INLINE void start(Words, Words weights, Words activations) {
    halves_ = Halves{};
    add(weights, activations);
  }

  INLINE void add(Words weights, Words activations) {
    const Halves w = Halves(weights), x = Halves(activations);
    halves_ += (w & 0xFF) * (Halves(Words(x) << 8) >> 8) + (w >> 8) * (x >> 8);
  }

  INLINE Words finish(Words seed) const {
    using Ints = Vector<i32, kLanes>;
    return Words((Ints(Words(halves_) << 16) >> 16) + (Ints(halves_) >> 16)) + seed;
  }

 private:
  using Halves = Vector<i16, 2 * kLanes>;
  Halves halves_;
};
