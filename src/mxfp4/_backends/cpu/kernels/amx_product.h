// Any activations that bf16 holds, by AMX. One instruction takes a block of 16 rows by 16 columns,
// and the register tile is four of those:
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
#include "quantize.h"
#include "tiles.h"

struct AmxProduct : Bf16Product {
  // The two share Bf16Product's limit, so that no product's last bit is subnormal.
  static constexpr int kLeastScaleExponent = -32;
  static constexpr int kLeastActivationExponent = kLeastExponent - kLeastScaleExponent;
  // Six times this scale is still finite.
  static constexpr int kMostScaleExponent = kExponentBias - kLargestE2m1Exponent;
  // For fewer rows of W4A4, integers are faster, since their weights take less decoding.
  static constexpr int kLeastQuantizedRows = 16;

  static bool stage(const Activations& x, i64 row, i64 first_block, int count,
                    StagedKTile& staged) {
    return stage_from<kLeastActivationExponent>(x, row, first_block, count, staged);
  }

  // For W4A4. False if a block's scale is out of range, or NaN.
  static bool stage_quantized(const Activations& x, i64 row, i64 first_block, int count,
                              StagedKTile& staged) {
    u32 codes[kBlocksPerKTile][kBlockWords];
    u8 scales[kBlocksPerKTile];
    read_quantized(x, row, first_block, count, reinterpret_cast<u8*>(codes), scales);
    for (int i = 0; i < count; ++i) {
      const int exponent = scales[i] - kExponentBias;
      const bool is_zero = !((codes[i][0] | codes[i][1] | codes[i][2] | codes[i][3]) & kCodeSizes);
      if (exponent + kLargestE2m1Exponent >= kLimitExponent) return false;
      if (exponent <= kLeastActivationExponent && !is_zero) return false;
      const u32 drop = (kMostScaleExponent - exponent) << kMantissaBits;
      UNROLL for (int first = 0; first < kBlockWords * kOperandsPerWord; first += kLanes) {
        Words nibbles = {};
        UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          nibbles[lane] = codes[i][(first + lane) / kOperandsPerWord];
        }
        const Words largest = look_up_halves(kLargestValues.data(), nibbles >> step_shifts());
        store(staged.values[i] + first,
              subtract_or_zero(largest, broadcast<Words>(drop | drop >> 16)));
      }
    }
    return true;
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

  INLINE static Words step_shifts() {
    Words shifts = {};
    UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      shifts[lane] = lane % kOperandsPerWord * kCodeBits;
    }
    return shifts;
  }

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
    Prefetcher prefetcher(next, tiles);
    Decoded decoded[AmxProduct::kBlocksPerKTile];
    TileRow sums[kRows];

    // While AMX multiplies the first register tile, the vector units decode the weights.
    Words unfit = {};
    int next_block = 0;
    tile(rows, x, decoded, blocks, prefetcher, sums, [&](int block) {
      DO_NOT_UNROLL for (; next_block < min(block + 1 + kBlocksAhead, blocks); ++next_block) {
        unfit |= AmxProduct::decode_folded(weight_tile[next_block], decoded[next_block]);
      }
    });
    if (any(unfit)) {
      return Microkernel<Bf16Product>::multiply(x, rows, weight_tile, next, totals, first,
                                                after_tile);
    }
    // During each later one, they add the one before to the totals. In the tile registers, a
    // subnormal total would be flushed.
    for (int row = 0; row < rows; row += kRows) {
      const int height = min(rows - row, kRows), rows_left = rows - row - height;
      int added = 0;
      const auto add_up_to = [&](int end) {
        for (; added < end; ++added) {
          TileRow& total = totals[row + added];
          UNROLL for (int v = 0; v < kTileVectors; ++v) {
            total[v] = first ? sums[added][v] : total[v] + sums[added][v];
          }
        }
      };
      if (rows_left) {
        tile(rows_left, x + row + kRows, decoded, blocks, prefetcher, sums,
             [&](int block) { add_up_to(block + 1 == blocks ? kRows : block * kRowsPerBlock); });
      }
      add_up_to(height);
      after_tile(row, height);
    }
  }

 private:
  using Decoded = AmxProduct::Decoded;

  static constexpr int kRows = 2 * kTileRegisterRows;
  static constexpr int kRowsPerBlock = kRows / AmxProduct::kBlocksPerKTile;
  // A tile register cannot load what has been stored until the stores have reached the cache.
  static constexpr int kBlocksAhead = 2;
  // The first register of each kind.
  static constexpr int kTopSums = 0, kBottomSums = 2, kActivations = 4, kWeights = 6;

  // Takes at most kRows of the rows, and writes `sums` only at the end.
  template <class BeforeBlock>
  INLINE static void tile(int rows, const StagedKTile* x, const Decoded* weights, int blocks,
                          Prefetcher& prefetcher, TileRow* sums, const BeforeBlock& before_block) {
    const bool has_bottom = rows > kTileRegisterRows;
    zero_sums<kTopSums>();
    if (has_bottom) zero_sums<kBottomSums>();
    DO_NOT_UNROLL for (int block = 0; block < blocks; ++block) {
      prefetcher.step();
      before_block(block);
      const auto& first_pairs = weights[block].operands[0][0];
      load_tile<kWeights>(&first_pairs[0], sizeof first_pairs);
      load_tile<kWeights + 1>(&first_pairs[1], sizeof first_pairs);
      accumulate<kTopSums, kActivations>(x, block);
      if (has_bottom) accumulate<kBottomSums, kActivations + 1>(x + kTileRegisterRows, block);
    }
    store_sums<kTopSums>(sums);
    if (has_bottom) store_sums<kBottomSums>(sums + kTileRegisterRows);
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
