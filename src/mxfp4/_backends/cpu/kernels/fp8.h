// W4A8's activations, bit for bit as `round_to_fp8` in _core/format.py defines them.
//
// A token is staged as for W4A16, and then rounded in place. It stays float32.
#pragma once

#include "float_product.h"
#include "staging.h"

constexpr int kE4m3MantissaBits = 3;
constexpr int kLargestE4m3Exponent = 8;
constexpr int kLeastNormalE4m3Exponent = -6;
constexpr u32 kFp8Carry = 0x1FFFFF;  // see FP8_CARRY in _core/format.py

// Rounds values of at most 448 to E4M3, with ties to even.
INLINE Floats round_to_e4m3(Floats values) {
  // Adding 2^20 times a size's own binade leaves room for three mantissa bits, so the adder rounds
  // for us. Subnormals are spaced as the least normal binade is.
  constexpr i32 kLeastBinade = power_of_two(kLeastNormalE4m3Exponent);
  const Ints binade = max(Ints(values) & i32(kInfinity), broadcast<Ints>(kLeastBinade));
  const Floats magic = Floats(binade + ((kMantissaBits - kE4m3MantissaBits) << kMantissaBits));
  const Floats size = Floats(Words(values) & ~kSignBit);
  return Floats(Words(size + magic - magic) | (Words(values) & kSignBit));
}

inline void round_row_to_fp8(const StagedSlab<FloatProduct>& x, i64 row) {
  const auto for_each_vector = [&](auto visit) {
    for (i64 block = 0; block < x.blocks(); block += FloatProduct::kBlocksPerKTile) {
      u8* values = reinterpret_cast<u8*>(x.at(row, block)->values);
      const int vectors = x.blocks_in_k_tile(block) * kBlockValues / kLanes;
      for (int i = 0; i < vectors; ++i) visit(values + i * sizeof(Floats));
    }
  };

  // As integers, sizes keep their order, and NaN comes after infinity.
  Ints sizes = {};
  for_each_vector([&](u8* at) { sizes = max(sizes, Ints(load<Words>(at) & ~kSignBit)); });
  u32 largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = max(largest, u32(sizes[lane]));
  if (largest >= kInfinity) {
    return for_each_vector([](u8* at) { store(at, broadcast<Words>(kQuietNan)); });
  }

  const int biased = max(int((largest + kFp8Carry) >> kMantissaBits) - kLargestE4m3Exponent, 1);
  const Floats scale = Floats(broadcast<Words>(power_of_two(biased - kExponentBias)));
  const Floats reciprocal = Floats(broadcast<Words>(power_of_two(kExponentBias - biased)));
  for_each_vector([&](u8* at) { store(at, round_to_e4m3(load<Floats>(at) * reciprocal) * scale); });
}
