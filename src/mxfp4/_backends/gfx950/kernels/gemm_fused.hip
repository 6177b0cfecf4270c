// Quantises and multiplies in one kernel, for small M. shuffled.hpp defines the units.
//
// A workgroup computes kTokens tokens by kFeatureWaves * 32 features, over one of kSplits ranges of
// K. Each iteration of its main loop is a round: all waves quantise activations into one of two LDS
// stages, and then each multiplies them by weights that it has loaded straight into its registers.
//
//                     |<------------------ one round ------------------>|
//                     |<---- kWaveKTiles ----->|
//     features 0-31   | wave 0                 | wave 2                 |    kFeatureWaves = 2
//     features 32-63  | wave 1                 | wave 3                 |    kKWaves = 2
//
// Any further waves only quantise. Waves that share features add their sums through LDS, and splits
// through sum_splits.hip. Both go in a fixed order, so a call gives the same bits every time.
#include "output.hpp"
#include "quantizer.hpp"
#include "tile_order.hpp"

constexpr u32 kTokens = TOKENS, kWaves = WAVES, kFeatureWaves = FEATURE_WAVES, kKWaves = K_WAVES;
constexpr u32 kWaveKTiles = WAVE_K_TILES, kSplits = SPLITS;

constexpr u32 kThreads = kWaves * kLanes, kMultiplyingWaves = kFeatureWaves * kKWaves;
constexpr u32 kTokenMfmas = ceil_div(kTokens, kMfmaRows);
constexpr u32 kFeatureTiles = ceil_div(kFeatures, kFeatureWaves* kPairRows);
constexpr u32 kBlocks = SHAPE_K / kBlockValues, kNumKTiles = ceil_div(kBlocks, kBlocksPerKTile);
constexpr u32 kSplitKTiles = ceil_div(kNumKTiles, kSplits);
constexpr u32 kRoundKTiles = kKWaves * kWaveKTiles, kRounds = ceil_div(kSplitKTiles, kRoundKTiles);
constexpr u32 kVectorsPerRound = kRoundKTiles * kVectorsPerKTile;
constexpr u32 kLaneVectors = ceil_div(kTokens * kVectorsPerRound, kThreads);
static_assert(kMultiplyingWaves <= kWaves);

// One round of quantised activations, row-major. The padding puts the tokens that a wave reads
// together into different banks.
struct SharedStage {
  alignas(Words4) u32 codes[kTokens][kVectorsPerRound + 2 * kVectorsPerBlock];
  u8 scales[kTokens][kRoundKTiles * kBlocksPerKTile + sizeof(u32)];
};

// One lane's share of one k-tile of one tile pair.
struct WeightKTile {
  Words4 codes[kTilesPerPair][kKBlocksPerKTile];
  u32 scales;
};

// What a lane loads for one round.
struct Prefetched {
  InputVector<Type::INPUT> vectors[kLaneVectors];
  WeightKTile weights[kWaveKTiles];
};

using Sums = Floats4[kTokenMfmas][kTilesPerPair];

// The part of the product that a workgroup does, and this wave's place in it.
struct Work {
  u32 first_token, first_pair, split;
  u32 feature_wave, k_wave;

  DEVICE explicit Work(u32 tokens) {
    const Tile tile =
        tile_of_workgroup<kSplits * kFeatureTiles, RASTER_GROUP>(ceil_div(tokens, kTokens));
    first_token = tile.row * kTokens;
    first_pair = tile.column % kFeatureTiles * kFeatureWaves;
    split = kSplits == 1 ? 0 : tile.column / kFeatureTiles;
    feature_wave = wave_index() % kFeatureWaves;
    k_wave = wave_index() / kFeatureWaves;
  }

  DEVICE bool multiplies() const { return kMultiplyingWaves == kWaves || k_wave < kKWaves; }
  DEVICE u32 round_first_k_tile(u32 round) const {
    return split * kSplitKTiles + round * kRoundKTiles;
  }
  DEVICE u32 wave_first_k_tile(u32 round) const {
    return round_first_k_tile(round) + k_wave * kWaveKTiles;
  }
  DEVICE u32 end_k_tile() const { return min(kNumKTiles, (split + 1) * kSplitKTiles); }
  DEVICE u32 end_block() const { return min(kBlocks, end_k_tile() * kBlocksPerKTile); }
};

// Where a lane's i-th vector lies in a round. The last may be past kTokens.
struct VectorPlace {
  u32 token, vector;
  DEVICE explicit VectorPlace(u32 i) {
    const u32 index = i * kThreads + thread_index();
    token = index / kVectorsPerRound, vector = index % kVectorsPerRound;
  }
};

// Loads return in order, and the activations are needed first. Loads past the split give zeros.
DEVICE void start_loading(const Operands& operands, const Work& work, u32 round,
                          Prefetched& loaded) {
  const VectorReader<Type::INPUT, kTokens> reader(operands.x, work.first_token, work.end_block());
#pragma unroll
  for (u32 i = 0; i < kLaneVectors; ++i) {
    const VectorPlace place(i);
    loaded.vectors[i] =
        reader.load(place.token, work.round_first_k_tile(round) * kVectorsPerKTile + place.vector);
  }
  keep_order();

  const ShuffledMatrix weight = {operands.weight, work.multiplies() ? kFeatures : 0, kBlocks};
  const u32 pair = work.first_pair + work.feature_wave;
  const Buffer scales = weight.scales(pair, work.end_k_tile());
#pragma unroll
  for (u32 i = 0; i < kWaveKTiles; ++i) {
    const u32 k_tile = work.wave_first_k_tile(round) + i;
    loaded.weights[i].scales = scales.word(scales_offset(k_tile) + lane_index() * sizeof(u32));
#pragma unroll
    for (u32 k_block = 0; k_block < kKBlocksPerKTile; ++k_block) {
      const u32 at = codes_offset(k_tile, k_block) + lane_index() * kBlockBytes;
#pragma unroll
      for (u32 mfma_tile = 0; mfma_tile < kTilesPerPair; ++mfma_tile) {
        const Buffer codes = weight.codes(pair * kTilesPerPair + mfma_tile, work.end_block());
        loaded.weights[i].codes[mfma_tile][k_block] = codes.words4(at);
      }
    }
  }
  keep_order();
}

DEVICE void quantize_round(const Prefetched& loaded, u32 rule_carry, SharedStage& shared) {
#pragma unroll
  for (u32 i = 0; i < kLaneVectors; ++i) {
    const VectorPlace place(i);
    if ((i + 1) * kThreads > kTokens * kVectorsPerRound && place.token >= kTokens) return;
    const QuantizedVector quantized = quantize_vector(loaded.vectors[i], rule_carry);
    shared.codes[place.token][place.vector] = quantized.codes;
    shared.scales[place.token][place.vector / kVectorsPerBlock] = quantized.scale;
  }
}

DEVICE void multiply_round(const Work& work, u32 round, const Prefetched& loaded,
                           const SharedStage& shared, Sums& sums) {
#pragma unroll
  for (u32 k_tile = 0; k_tile < kWaveKTiles; ++k_tile) {
    const WeightKTile& weights = loaded.weights[k_tile];
    const u32 scales =
        without_padding<kBlocks>(weights.scales, work.wave_first_k_tile(round) + k_tile);
#pragma unroll
    for (u32 k_block = 0; k_block < kKBlocksPerKTile; ++k_block) {
      const u32 block = (work.k_wave * kWaveKTiles + k_tile) * kBlocksPerKTile +
                        k_block * kBlocksPerKBlock + lane_block();
#pragma unroll
      for (u32 t = 0; t < kTokenMfmas; ++t) {
        // With fewer than 16 tokens the spare columns repeat some, and are never stored.
        const u32 token = (t * kMfmaRows + lane_row()) % kTokens;
        const Fragment x = {reinterpret_cast<const Words4*>(shared.codes[token])[block],
                            shared.scales[token][block]};
#pragma unroll
        for (u32 mfma_tile = 0; mfma_tile < kTilesPerPair; ++mfma_tile) {
          const Fragment weight = {weights.codes[mfma_tile][k_block],
                                   scale_of(scales, mfma_tile, k_block)};
          multiply_add(weight, x, sums[t][mfma_tile]);
        }
      }
    }
  }
}

// Stores one MFMA's 16 by 16 results. Its place is counted in MFMAs from the workgroup's corner.
DEVICE void store_fragment(const Operands& operands, const Work& work, u32 token_mfma,
                           u32 feature_mfma, Floats4 sums) {
  if (kTokens < kMfmaRows && lane_token() >= kTokens) return;
  const u32 token = work.first_token + token_mfma * kMfmaRows + lane_token();
  const u32 feature = work.first_pair * kPairRows + feature_mfma * kMfmaRows + lane_feature();
  if constexpr (kSplits == 1) {
    store_output(operands, token, feature, sums + bias_at(operands, feature));
  } else if (in_output(operands, token, feature)) {
    partial_sum(operands, work.split, token, feature) = sums;
  }
}

DEVICE void add_and_store(const Operands& operands, const Work& work, const Sums& sums) {
  constexpr u32 kFeatureMfmas = kFeatureWaves * kTilesPerPair;
  constexpr u32 kFragments = kTokenMfmas * kFeatureMfmas;
  LDS Floats4 fragments[kKWaves][kFragments][kLanes];

  if (work.multiplies()) {
#pragma unroll
    for (u32 t = 0; t < kTokenMfmas; ++t) {
#pragma unroll
      for (u32 mfma_tile = 0; mfma_tile < kTilesPerPair; ++mfma_tile) {
        const u32 feature_mfma = work.feature_wave * kTilesPerPair + mfma_tile;
        if constexpr (kKWaves == 1) {
          store_fragment(operands, work, t, feature_mfma, sums[t][mfma_tile]);
        } else {
          fragments[work.k_wave][t * kFeatureMfmas + feature_mfma][lane_index()] =
              sums[t][mfma_tile];
        }
      }
    }
  }
  if constexpr (kKWaves > 1) {
    barrier();
    for (u32 fragment = wave_index(); fragment < kFragments; fragment += kWaves) {
      Floats4 total = fragments[0][fragment][lane_index()];
#pragma unroll
      for (u32 k_wave = 1; k_wave < kKWaves; ++k_wave) {
        total += fragments[k_wave][fragment][lane_index()];
      }
      store_fragment(operands, work, fragment / kFeatureMfmas, fragment % kFeatureMfmas, total);
    }
  }
}

KERNEL(kThreads) void gemm_fused(const Operands operands) {
  fetch_together(operands);
  // Both are double-buffered, so a round needs one barrier, and the next loads while it runs.
  LDS SharedStage shared[min(kRounds, 2)];
  Prefetched loaded[2];
  Sums sums = {};
  const Work work(operands.x.tokens);

  const auto run_round = [&](u32 round, u32 stage, bool is_last) __attribute__((always_inline)) {
    if (!is_last) start_loading(operands, work, round + 1, loaded[1 - stage]);
    quantize_round(loaded[stage], operands.x.rule_carry, shared[stage]);
    barrier();
    if (work.multiplies()) multiply_round(work, round, loaded[stage], shared[stage], sums);
    // multiply_add() in mfma.hpp says why the sums must be ready before lanes diverge. It also
    // frees the registers that the next round loads into.
    need_now(sums);
  };

  start_loading(operands, work, 0, loaded[0]);
  u32 round = 0;
#pragma nounroll
  for (; round + 2 < kRounds; round += 2) {
    run_round(round, 0, false);
    run_round(round + 1, 1, false);
  }
  run_round(round, 0, kRounds % 2 == 1);
  if constexpr (kRounds % 2 == 0) run_round(round + 1, 1, true);
  add_and_store(operands, work, sums);
}
