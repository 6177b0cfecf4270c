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
//
// For a single row, decoding is nearly all the work. There the operands change sides, which gives
// the same bits. A vector then holds one block of one column, so the weights need no transposing,
// and the scale only chooses a table:
//
//                     | activations 4 |      a pair in each row
//     | weights 6 |   | sums 0        |
//     | weights 7 |   | sums 1        |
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
  static constexpr int kBlockPairs = kBlockValues / 2;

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
      decode_row(codes[i], scales[i], staged.values[i]);
    }
    return true;
  }

  // Decodes one row's block as activations are staged, if no value is subnormal or infinite.
  INLINE static void decode_row(const void* codes, u8 scale, u32* pairs) {
    UNROLL for (int first = 0; first < kBlockPairs; first += kLanes) {
      Words shifts = {};
      UNROLL for (int lane = 0; lane < kLanes; ++lane) shifts[lane] =
          (first + lane) / kBlockWords * kCodeBits;
      store(pairs + first,
            look_up_halves(kScaledValues[scale].data(), repeat_quad(codes) >> shifts));
    }
  }

  // Fills in the operands, in the order of the staged pairs.
  INLINE static void decode_folded(const PackedBlock& packed, Decoded& decoded) {
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const Words exponents = Words(packed.scales[v]) & kInfinity;
      const Words drop = (kMostScale - exponents) | (kMostScale - exponents) >> 16;
      UNROLL for (int word = 0; word < kBlockWords; ++word) {
        UNROLL for (int step = 0; step < kOperandsPerWord; ++step) {
          const Words largest =
              look_up_halves(kLargestValues.data(), packed.words[v][word] >> step * kCodeBits);
          decoded.operands[step][word][v] = subtract_or_zero(largest, drop);
        }
      }
    }
  }

  // A lane is not zero if one of its columns has a scale that cannot be folded.
  INLINE static Words unfit_lanes(const PackedBlock& packed) {
    Words unfit = {};
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const Words exponents = Words(packed.scales[v]) & kInfinity;
      Words all_codes = {};
      UNROLL for (const Words codes : packed.words[v]) all_codes |= codes;
      // A block of zeros usually has the least scale of all, and that does no harm.
      unfit |=
          Words(exponents > kMostScale) | (Words(exponents < kLeastScale) & all_codes & kCodeSizes);
    }
    return unfit;
  }

  // The same for a whole weight tile. It looks at the codes only if it has to.
  INLINE static bool can_fold(const WeightTile& weight_tile) {
    if (weight_tile.has_scales_within(kLeastScale >> kMantissaBits, kMostScale >> kMantissaBits))
      return true;
    Words unfit = {};
    DO_NOT_UNROLL for (int block = 0; block < weight_tile.blocks(); ++block) unfit |=
        unfit_lanes(weight_tile[block]);
    return !any(unfit);
  }

 private:
  static constexpr u32 kCodeSizes = 0x77777777;
  static constexpr u32 kLeastScale = power_of_two(kLeastScaleExponent);
  static constexpr u32 kMostScale = power_of_two(kMostScaleExponent);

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

  // The same for each scale byte.
  alignas(kCacheLineBytes) static constexpr std::array<std::array<u16, 16>, 256> kScaledValues =
      [] {
        std::array<std::array<u16, 16>, 256> values = {};
        for (int exponent = 2 - kExponentBias; exponent <= kMostScaleExponent; ++exponent) {
          const int drop = (kMostScaleExponent - exponent) << (kMantissaBits - 16);
          for (int code = 0; code < 16; ++code) {
            values[exponent + kExponentBias][code] = max(kLargestValues[code] - drop, 0);
          }
        }
        return values;
      }();
};

// It holds its thread's tile registers while it lives.
template <>
class Microkernel<AmxProduct> {
 public:
  using StagedKTile = AmxProduct::StagedKTile;

  // A short register tile is filled up. The sums of the rows that do not belong are never used.
  static constexpr int kRowsReadPastEnd = kTileRegisterRows - 1;

  explicit Microkernel(i64 most_rows) : is_for_one_row_(most_rows == 1) {
    constexpr int kBlockRowBytes = AmxProduct::kBlockPairs * sizeof(u32);
    // The right operand's rows are a block's pairs, and the sums are as wide as it is.
    const int rows = is_for_one_row_ ? kLanes : int(min<i64>(most_rows, kTileRegisterRows));
    const int row_bytes = is_for_one_row_ ? sizeof(float) : sizeof(Floats);
    const TileShape sums = {rows, row_bytes}, left = {rows, kBlockRowBytes},
                    right = {AmxProduct::kBlockPairs, row_bytes};
    const TileShape x = is_for_one_row_ ? right : left, weights = is_for_one_row_ ? left : right;
    configure_tile_registers({sums, sums, sums, sums, x, x, weights, weights});
  }
  Microkernel(const Microkernel&) = delete;
  ~Microkernel() { release_tile_registers(); }

  template <class AfterTile>
  void multiply(const StagedKTile* x, int rows, const WeightTile& weight_tile,
                const WeightTile& next, TileRow* totals, bool first,
                const AfterTile& after_tile) const {
    const auto multiply_unfolded = [&] {
      Microkernel<Bf16Product>::multiply(x, rows, weight_tile, next, totals, first, after_tile);
    };
    if (is_for_one_row_) {
      if (!AmxProduct::can_fold(weight_tile)) return multiply_unfolded();
      multiply_one_row(*x, weight_tile, next, *totals, first);
      return after_tile(0, 1);
    }
    const int blocks = weight_tile.blocks(), tiles = int(ceil_div(rows, kRows));
    Prefetcher prefetcher(next, tiles);
    Decoded decoded[AmxProduct::kBlocksPerKTile];
    TileRow sums[kRows];

    // While AMX multiplies the first register tile, the vector units decode the weights.
    Words unfit = {};
    int next_block = 0;
    tile(rows, x, decoded, blocks, prefetcher, sums, [&](int block) {
      DO_NOT_UNROLL for (; next_block < min(block + 1 + kBlocksAhead, blocks); ++next_block) {
        const PackedBlock packed = weight_tile[next_block];
        AmxProduct::decode_folded(packed, decoded[next_block]);
        unfit |= AmxProduct::unfit_lanes(packed);
      }
    });
    if (any(unfit)) return multiply_unfolded();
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

  static void multiply_one_row(const StagedKTile& x, const WeightTile& weight_tile,
                               const WeightTile& next, TileRow& total, bool first) {
    const int blocks = weight_tile.blocks();
    Prefetcher prefetcher(next, 1);
    alignas(kCacheLineBytes)
        u32 decoded[AmxProduct::kBlocksPerKTile][kTileColumns][AmxProduct::kBlockPairs];
    zero_sums<kTopSums>();
    DO_NOT_UNROLL for (int ahead = 0; ahead < blocks + kBlocksAhead; ++ahead) {
      if (ahead < blocks) {
        prefetcher.step();
        UNROLL for (int v = 0; v < kTileVectors; ++v) {
          UNROLL for (int lane = 0; lane < kLanes; ++lane) {
            const int row = v * kLanes + lane;
            AmxProduct::decode_row(weight_tile.codes_of(row, ahead),
                                   weight_tile.scale_of(row, ahead), decoded[ahead][row]);
          }
        }
      }
      if (const int block = ahead - kBlocksAhead; block >= 0) {
        load_tile<kActivations>(x.values[block], sizeof(u32));
        load_tile<kWeights>(decoded[block][0], sizeof decoded[0][0]);
        add_tile_products<kTopSums, kWeights, kActivations>();
        load_tile<kWeights + 1>(decoded[block][kLanes], sizeof decoded[0][0]);
        add_tile_products<kTopSums + 1, kWeights + 1, kActivations>();
      }
    }
    TileRow sums;
    store_tile<kTopSums>(&sums[0], sizeof(float));
    store_tile<kTopSums + 1>(&sums[1], sizeof(float));
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const Floats sum = Floats(shuffle<row_of_lane>(Words(sums[v])));
      total[v] = first ? sum : total[v] + sum;
    }
  }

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

  bool is_for_one_row_;
};
