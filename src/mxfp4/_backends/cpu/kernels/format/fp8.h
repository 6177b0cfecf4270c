// W4A8's activations, bit for bit as `round_to_fp8` in _core/format.py defines them.
//
// A token is staged as for W4A16, and then rounded in place. It keeps its type.
#pragma once

#include "format/floats.h"
#include "products/staging.h"

constexpr int kE4m3MantissaBits = 3;
constexpr int kLargestE4m3Exponent = 8;
constexpr int kLeastNormalE4m3Exponent = -6;
constexpr u32 kFp8Carry = 0x1FFFFF;  // see FP8_CARRY in _core/format.py

// Rounds values of at most 448 to E4M3, with ties to even.
INLINE Floats round_to_e4m3(Floats values) {
  // Adding 2^20 times a magnitude's own binade leaves room for three mantissa bits, so the adder
  // rounds for us. Subnormals are spaced as the least normal binade is.
  constexpr i32 kLeastBinade = power_of_two(kLeastNormalE4m3Exponent);
  const Ints binade = max(Ints(values) & i32(kInfinity), broadcast<Ints>(kLeastBinade));
  const Floats magic = Floats(binade + ((kMantissaBits - kE4m3MantissaBits) << kMantissaBits));
  const Floats size = Floats(Words(values) & ~kSignBit);
  return Floats(Words(size + magic - magic) | (Words(values) & kSignBit));
}

template <class Product>
void round_row_to_fp8(const StagedSlab<Product>& x, i64 row) {
  const auto change_row = [&](auto change) {
    for (i64 first = 0; first < x.blocks(); first += Product::kBlocksPerKTile) {
      for (int block = 0; block < x.blocks_in_k_tile(first); ++block) {
        Product::change_block(*x.at(row, first), block, change);
      }
    }
  };

  // As integers, magnitudes keep their order, and NaN comes after infinity.
  Ints sizes = {};
  change_row([&](Floats values) {
    sizes = max(sizes, Ints(Words(values) & ~kSignBit));
    return values;
  });
  u32 largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = max(largest, u32(sizes[lane]));
  if (largest >= kInfinity) {
    return change_row([](Floats) { return Floats(broadcast<Words>(kQuietNan)); });
  }

  const int biased = max(int((largest + kFp8Carry) >> kMantissaBits) - kLargestE4m3Exponent, 1);
  const Floats scale = Floats(broadcast<Words>(power_of_two(biased - kExponentBias)));
  const Floats reciprocal = Floats(broadcast<Words>(power_of_two(kExponentBias - biased)));
  change_row([&](Floats values) { return round_to_e4m3(values * reciprocal) * scale; });
}
