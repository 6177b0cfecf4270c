// The product for large M. It follows quantize.hip, so both operands are in the shuffled layout.
//
// A workgroup's waves form a grid over its output tile. Sizes count tile pairs, of 32 rows each:
//
//                                    kFeatureWaves * kWaveFeaturePairs
//                                    | wave 0 | wave 1 |
//     kTokenWaves * kWaveTokenPairs  | wave 2 | wave 3 |
//
// Each k-tile goes from global memory straight into one of two LDS stages, in the order in which
// lanes read it, which is free of bank conflicts. One stage fills while the other is multiplied.
#include "output.hpp"
#include "tile_order.hpp"

constexpr u32 kTokenWaves = TOKEN_WAVES, kFeatureWaves = FEATURE_WAVES;
constexpr u32 kWaveTokenPairs = WAVE_TOKEN_PAIRS, kWaveFeaturePairs = WAVE_FEATURE_PAIRS;

constexpr u32 kWaves = kTokenWaves * kFeatureWaves, kThreads = kWaves * kLanes;
constexpr u32 kTokenPairs = kTokenWaves * kWaveTokenPairs;
constexpr u32 kFeaturePairs = kFeatureWaves * kWaveFeaturePairs;
constexpr u32 kTokenMfmas = kWaveTokenPairs * kTilesPerPair;
constexpr u32 kFeatureMfmas = kWaveFeaturePairs * kTilesPerPair;
constexpr u32 kBlocks = SHAPE_K / kBlockValues, kNumKTiles = ceil_div(kBlocks, kBlocksPerKTile);

// One k-tile of one tile pair.
struct SharedKTile {
  Words4 codes[kTilesPerPair][kKBlocksPerKTile][kLanes];
  u32 scales[kLanes];

  DEVICE void start_copy(const ShuffledMatrix& from, u32 pair, u32 k_tile) {
    from.scales(pair, kNumKTiles).copy_to_lds(scales_offset(k_tile), scales);
#pragma unroll
    for (u32 mfma_tile = 0; mfma_tile < kTilesPerPair; ++mfma_tile) {
      const Buffer tile_codes = from.codes(pair * kTilesPerPair + mfma_tile, kBlocks);
#pragma unroll
      for (u32 k_block = 0; k_block < kKBlocksPerKTile; ++k_block) {
        tile_codes.copy_to_lds(codes_offset(k_tile, k_block), codes[mfma_tile][k_block]);
      }
    }
  }

  DEVICE Fragment fragment(u32 mfma_tile, u32 k_block, bool is_last_k_tile) const {
    u32 own_scales = scales[lane_index()];
    if (is_last_k_tile) own_scales = without_padding<kBlocks>(own_scales, kNumKTiles - 1);
    return {codes[mfma_tile][k_block][lane_index()], scale_of(own_scales, mfma_tile, k_block)};
  }
};

struct Stage {
  SharedKTile x[kTokenPairs], weight[kFeaturePairs];
};

using Sums = Floats4[kTokenMfmas][kFeatureMfmas];

// The waves take an operand's tile pairs in turn.
template <u32 kPairs>
DEVICE void start_copies(const ShuffledMatrix& from, u32 tile, u32 k_tile, u32 wave,
                         SharedKTile (&to)[kPairs]) {
  static_assert(kPairs % kWaves == 0);
#pragma unroll
  for (u32 i = 0; i < kPairs / kWaves; ++i) {
    const u32 pair = i * kWaves + wave;
    to[pair].start_copy(from, tile * kPairs + pair, k_tile);
  }
}

// A wave's first tile pairs within the tile.
constexpr u32 token_pair(u32 wave) { return wave / kFeatureWaves * kWaveTokenPairs; }
constexpr u32 feature_pair(u32 wave) { return wave % kFeatureWaves * kWaveFeaturePairs; }

template <u32 kCount>
DEVICE void read_fragments(const SharedKTile* pairs, bool is_last_k_tile, u32 k_block,
                           Fragment (&fragments)[kCount]) {
#pragma unroll
  for (u32 mfma_tile = 0; mfma_tile < kCount; ++mfma_tile) {
    fragments[mfma_tile] = pairs[mfma_tile / kTilesPerPair].fragment(mfma_tile % kTilesPerPair,
                                                                     k_block, is_last_k_tile);
  }
}

DEVICE void multiply_k_tile(const Stage& stage, bool is_last_k_tile, u32 wave, Sums& sums) {
#pragma unroll
  for (u32 k_block = 0; k_block < kKBlocksPerKTile; ++k_block) {
    Fragment x[kTokenMfmas], weights[kFeatureMfmas];
    read_fragments(stage.weight + feature_pair(wave), is_last_k_tile, k_block, weights);
    read_fragments(stage.x + token_pair(wave), is_last_k_tile, k_block, x);
    keep_order();
#pragma unroll
    for (u32 t = 0; t < kTokenMfmas; ++t) {
#pragma unroll
      for (u32 f = 0; f < kFeatureMfmas; ++f) multiply_add(weights[f], x[t], sums[t][f]);
    }
    // Reading the next k-block early leaves the largest tile no registers to clear padding with.
    if (is_last_k_tile && kBlocks % kBlocksPerKTile) keep_order();
  }
}

DEVICE void store_tile(const Operands& operands, Tile tile, u32 wave, const Sums& sums) {
  const u32 token = (tile.row * kTokenPairs + token_pair(wave)) * kPairRows + lane_token();
  const u32 feature =
      (tile.column * kFeaturePairs + feature_pair(wave)) * kPairRows + lane_feature();
  Floats4 biases[kFeatureMfmas];
#pragma unroll
  for (u32 f = 0; f < kFeatureMfmas; ++f) {
    biases[f] = bias_at(operands, feature + f * kMfmaRows);
  }
#pragma unroll
  for (u32 t = 0; t < kTokenMfmas; ++t) {
#pragma unroll
    for (u32 f = 0; f < kFeatureMfmas; ++f) {
      store_output(operands, token + t * kMfmaRows, feature + f * kMfmaRows,
                   sums[t][f] + biases[f]);
    }
  }
}

KERNEL(kThreads) void gemm_tiled(const Operands operands) {
  // Two variables, not an array: only so does the compiler see that reading one need not wait for
  // the copy into the other.
  LDS Stage even, odd;
  Sums sums = {};

  const u32 wave = wave_index();
  const ShuffledMatrix x = {operands.quantized_x, operands.x.tokens, kBlocks};
  const ShuffledMatrix weight = {operands.weight, kFeatures, kBlocks};
  const Tile tile = tile_of_workgroup<ceil_div(kFeatures, kFeaturePairs * kPairRows), RASTER_GROUP>(
      ceil_div(x.rows, kTokenPairs * kPairRows));

  const auto fill = [&](Stage& stage, u32 k_tile) __attribute__((always_inline)) {
    start_copies(x, tile.row, k_tile, wave, stage.x);
    start_copies(weight, tile.column, k_tile, wave, stage.weight);
    keep_order();
  };
  // The one barrier says both that `full` has arrived and that every wave is done with `empty`.
  const auto run_k_tile = [&](u32 k_tile, const Stage& full, Stage& empty, bool is_last)
                              __attribute__((always_inline)) {
                                await_copies();
                                barrier();
                                if (!is_last) fill(empty, k_tile + 1);
                                multiply_k_tile(full, is_last, wave, sums);
                                keep_order();
                              };

  fill(even, 0);
  u32 k_tile = 0;
#pragma nounroll
  for (; k_tile + 2 < kNumKTiles; k_tile += 2) {
    run_k_tile(k_tile, even, odd, false);
    run_k_tile(k_tile + 1, odd, even, false);
  }
  run_k_tile(k_tile, even, odd, kNumKTiles % 2 == 1);
  if constexpr (kNumKTiles % 2 == 0) run_k_tile(k_tile + 1, odd, even, true);
  need_now(sums);  // before lanes diverge: see multiply_add() in mfma.hpp
  store_tile(operands, tile, wave, sums);
}
