// W4A16 and W4A8 on bf16 activations, by AMX. One instruction takes a block of 16 rows by 16
// columns, and the register tile is four of those:
//
//                       | weights 6 | weights 7 |      a tile register each
//     | activations 4 | | sums 0    | sums 1    |
//     | activations 5 | | sums 2    | sums 3    |
//
// Operands are staged and decoded in bf16_product.h's order. But the sums stay in the tile
// registers for a whole k-tile, so each scale is folded into its weights, which is exact. A weight
// tile with a scale that cannot be folded goes to bf16_product.h.
#pragma once

#include <array>

#include "bf16_product.h"
#include "tiles.h"

struct AmxProduct : Bf16Product {
  // The two share Bf16Product's limit, so that no product's last bit is subnormal.
  static constexpr int kLeastScaleExponent = -32;
  static constexpr int kLeastActivationExponent = kLeastExponent - kLeastScaleExponent;
  // Six times this scale is still finite.
  static constexpr int kMostScaleExponent = kExponentBias - kLargestE2m1Exponent;

  static bool stage(const Activations& x, i64 row, i64 first_block, int count,
                    StagedKTile& staged) {
    return stage_from<kLeastActivationExponent>(x, row, first_block, count, staged);
  }

  // Fills in the operands. A lane of the result is not zero if its column's are wrong.
  INLINE static Words decode_folded(const PackedBlock& packed, Decoded& decoded) {
    constexpr u32 kLeast = power_of_two(kLeastScaleExponent);
    constexpr u32 kMost = power_of_two(kMostScaleExponent);
    Words unfit = {};
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const Words exponents = Words(packed.scales[v]) & kInfinity;
      const Words drop = (kMost - exponents) | (kMost - exponents) >> 16;
      Words all_codes = {};
      UNROLL for (int word = 0; word < kBlockWords; ++word) {
        const Words codes = packed.words[v][word];
        all_codes |= codes;
        UNROLL for (int step = 0; step < kOperandsPerWord; ++step) {
          const Words largest = look_up_halves(kLargestValues.data(), codes >> step * kCodeBits);
          decoded.operands[word][step][v] = subtract_or_zero(largest, drop);
        }
      }
      // A block of zeros usually has the least scale of all, and that does no harm.
      unfit |= Words(exponents > kMost) | (Words(exponents < kLeast) & all_codes & kCodeSizes);
    }
    return unfit;
  }

 private:
  static constexpr u32 kCodeSizes = 0x77777777;

  // The elements under the largest scale, as bf16. Lowering their exponents gives any other scale.
  // Neither zero has a sign, so that both stay zero.
  static constexpr std::array<u16, 16> kLargestValues = [] {
    std::array<u16, 16> values = {};
    for (int code = 0; code < 16; ++code) {
      constexpr u16 kRise = kMostScaleExponent << (kMantissaBits - 16);
      if (code & kLargestCode) values[code] = kBf16Elements[code] + kRise;
    }
    return values;
  }();
};

// It holds its thread's tile registers while it lives.
template <>
class Microkernel<AmxProduct> {
 public:
  using StagedKTile = AmxProduct::StagedKTile;

  // A tile register is always filled. The sums of the rows that do not belong are never used.
  static constexpr int kRowsReadPastEnd = kTileRegisterRows - 1;

  Microkernel() { configure_tile_registers(); }
  Microkernel(const Microkernel&) = delete;
  ~Microkernel() { release_tile_registers(); }

  template <class AfterTile>
  static void multiply(const StagedKTile* x, int rows, const WeightTile& weight_tile,
                       const WeightTile& next, TileRow* totals, bool first,
                       const AfterTile& after_tile) {
    const int blocks = weight_tile.blocks(), tiles = int(ceil_div(rows, kRows));
    Prefetcher prefetcher(next, 1 + tiles);
    Decoded decoded[AmxProduct::kBlocksPerKTile];
    Words unfit = {};
    DO_NOT_UNROLL for (int block = 0; block < blocks; ++block) {
      prefetcher.step();
      unfit |= AmxProduct::decode_folded(weight_tile[block], decoded[block]);
    }
    if (any(unfit)) {
      return Microkernel<Bf16Product>::multiply(x, rows, weight_tile, next, totals, first,
                                                after_tile);
    }
    for (int row = 0; row < rows; row += kRows) {
      const int height = min(rows - row, kRows);
      TileRow sums[kRows];
      (height > kTileRegisterRows ? tile<true> : tile<false>)(x + row, decoded, blocks, prefetcher,
                                                              sums);
      // Not in the tile registers, which would flush a subnormal total.
      for (int i = 0; i < height; ++i) {
        UNROLL for (int v = 0; v < kTileVectors; ++v) {
          totals[row + i][v] = first ? sums[i][v] : totals[row + i][v] + sums[i][v];
        }
      }
      after_tile(row, height);
    }
  }

 private:
  using Decoded = AmxProduct::Decoded;

  static constexpr int kRows = 2 * kTileRegisterRows;
  // The first register of each kind.
  static constexpr int kTopSums = 0, kBottomSums = 2, kActivations = 4, kWeights = 6;

  template <bool kBothHalves>
  static void tile(const StagedKTile* x, const Decoded* weights, int blocks, Prefetcher& prefetcher,
                   TileRow* sums) {
    zero_sums<kTopSums>();
    if constexpr (kBothHalves) zero_sums<kBottomSums>();
    DO_NOT_UNROLL for (int block = 0; block < blocks; ++block) {
      prefetcher.step();
      const auto& first_pairs = weights[block].operands[0][0];
      load_tile<kWeights>(&first_pairs[0], sizeof first_pairs);
      load_tile<kWeights + 1>(&first_pairs[1], sizeof first_pairs);
      accumulate<kTopSums, kActivations>(x, block);
      if constexpr (kBothHalves) {
        accumulate<kBottomSums, kActivations + 1>(x + kTileRegisterRows, block);
      }
    }
    store_sums<kTopSums>(sums);
    if constexpr (kBothHalves) store_sums<kBottomSums>(sums + kTileRegisterRows);
  }

  template <int kSums>
  INLINE static void zero_sums() {
    zero_tile<kSums>();
    zero_tile<kSums + 1>();
  }

  template <int kSums, int kX>
  INLINE static void accumulate(const StagedKTile* x, int block) {
    load_tile<kX>(x->values[block], sizeof *x);
    add_tile_products<kSums, kX, kWeights>();
    add_tile_products<kSums + 1, kX, kWeights + 1>();
  }

  template <int kSums>
  INLINE static void store_sums(TileRow* sums) {
    store_tile<kSums>(&sums[0][0], sizeof *sums);
    store_tile<kSums + 1>(&sums[0][1], sizeof *sums);
  }
};
