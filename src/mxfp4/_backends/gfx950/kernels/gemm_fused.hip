// Stages and multiplies in one kernel, for small M. shuffled.hpp defines the units.
//
// A workgroup computes kTokens tokens by kFeatureWaves * 32 features, over one of kSplits ranges of
// K. Each iteration of its main loop is a round: all waves rotate and convert activations into one
// of two LDS stages, and then each multiplies them by weights that it has loaded into its
// registers.
//
//                     |<------------------ one round ------------------>|
//                     |<---- kWaveKTiles ----->|
//     features 0-31   | wave 0                 | wave 2                 |    kFeatureWaves = 2
//     features 32-63  | wave 1                 | wave 3                 |    kKWaves = 2
//
// Any further waves only stage. Waves that share features add their sums through LDS, and splits
// through sum_splits.hip. Both go in a fixed order, so a call gives the same bits every time.
#include "output.hpp"
#include "row_tile.hpp"

using Format = FORMAT;
constexpr u32 kTokens = TOKENS, kWaves = WAVES, kFeatureWaves = FEATURE_WAVES, kKWaves = K_WAVES;
constexpr u32 kWaveKTiles = WAVE_K_TILES, kSplits = SPLITS;
constexpr int kWeightPolicy = READS_ONCE ? kNonTemporal : kCached;
constexpr bool kSumsPicks = kRows == Rows::kTokensPicks;

constexpr u32 kThreads = kWaves * kLanes, kMultiplyingWaves = kFeatureWaves * kKWaves;
constexpr u32 kTokenMfmas = ceil_div(kTokens, kMfmaRows);
constexpr u32 kFeatureTiles = ceil_div(kFeatures, kFeatureWaves* kPairRows);
constexpr u32 kBlocks = SHAPE_K / kBlockValues, kNumKTiles = ceil_div(kBlocks, kBlocksPerKTile);
constexpr u32 kSplitKTiles = ceil_div(kNumKTiles, kSplits);
constexpr u32 kRoundKTiles = kKWaves * kWaveKTiles, kRounds = ceil_div(kSplitKTiles, kRoundKTiles);
constexpr u32 kVectorsPerRound = kRoundKTiles * kVectorsPerKTile;
constexpr u32 kLaneVectors = ceil_div(kTokens * kVectorsPerRound, kThreads);
constexpr u32 kKBlockPieces = Format::kPieces * kBlocksPerKBlock;
static_assert(kMultiplyingWaves <= kWaves && (kSplits == 1 || kRows == Rows::kDense));

// One round of staged activations, row-major. The padding puts the tokens that a wave reads
// together into different banks.
struct SharedStage {
  Words4 pieces[kTokens][kRoundKTiles * kKBlocksPerKTile * kKBlockPieces + 2];
  u8 scales[Format::kHasScales ? kTokens : 1][kRoundKTiles * kBlocksPerKTile + sizeof(u32)];
};

// One lane's share of one k-tile of one tile pair.
struct WeightKTile {
  Words4 codes[kTilesPerPair][kKBlocksPerKTile];
  u32 scales;
  u32 routing_weight;  // its bits, if kSumsPicks
};

// What a lane loads for one round.
struct Prefetched {
  InputVector<Type::INPUT> vectors[kLaneVectors];
  WeightKTile weights[kWaveKTiles];
};

using Sums = Floats4[kTokenMfmas][kTilesPerPair];
using Routing = Element<Type::ROUTING>;

// Where a lane's i-th vector lies in a round. The last may be past kTokens.
struct VectorPlace {
  u32 token, vector;
  DEVICE explicit VectorPlace(u32 i) {
    const u32 index = i * kThreads + thread_index();
    token = index / kVectorsPerRound, vector = index % kVectorsPerRound;
  }
};

// The part of the product that a workgroup does, and this wave's place in it.
struct Work : RowTile<kTokens, kSplits * kFeatureTiles> {
  u32 first_pair, split;
  u32 feature_wave, k_wave;
  u32 first_x_row, x_rows[kLaneVectors];  // their sum is the row of each vector

  DEVICE explicit Work(const Operands& operands) : RowTile(operands) {
    first_pair = column % kFeatureTiles * kFeatureWaves;
    split = kSplits == 1 ? 0 : column / kFeatureTiles;
    feature_wave = wave_index() % kFeatureWaves;
    k_wave = wave_index() / kFeatureWaves;

    const Picks& picks = operands.picks;
    first_x_row = kRows == Rows::kDense     ? first
                  : kRows == Rows::kSorted  ? 0
                  : kRows == Rows::kOnePick ? first / picks.top_k
                                            : first * picks.top_k;
#pragma unroll
    for (u32 i = 0; i < kLaneVectors; ++i) {
      const u32 token = VectorPlace(i).token;
      x_rows[i] = kRows == Rows::kSorted ? picks.sorted_rows[first + token % kTokens] : token;
    }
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

// Where picks are summed, k-tiles are counted on through all of a token's picks.
constexpr u32 k_tile_in_row(u32 k_tile) { return kSumsPicks ? k_tile % kNumKTiles : k_tile; }

DEVICE void load_weights(const Operands& operands, const Work& work, u32 k_tile, WeightKTile& to) {
  u32 expert = work.expert;
  bool exists = work.multiplies();
  if constexpr (kSumsPicks) {
    const Picks& picks = operands.picks;
    const u32 choice = k_tile / kNumKTiles, pick = work.first_x_row + min(choice, picks.top_k - 1);
    expert = uniform_expert_of(picks, pick);
    exists &= (choice < picks.top_k) & (expert != kSkipped);
    const Buffer routing(picks.routing_weights + pick * sizeof(Routing), exists * sizeof(Routing));
    to.routing_weight = sizeof(Routing) == sizeof(u32) ? routing.word(0) : routing.half(0);
  }
  ShuffledMatrix weight = ShuffledMatrix{operands.weight, kFeatures, kBlocks}.expert(expert);
  weight.rows = exists ? kFeatures : 0;
  const u32 pair = work.first_pair + work.feature_wave, own = k_tile_in_row(k_tile);
  const Buffer scales = weight.scales(pair, work.end_k_tile());
  to.scales = scales.word<kWeightPolicy>(scales_offset(own) + lane_index() * sizeof(u32));
#pragma unroll
  for (u32 k_block = 0; k_block < kKBlocksPerKTile; ++k_block) {
    const u32 at = codes_offset(own, k_block) + lane_index() * kBlockBytes;
#pragma unroll
    for (u32 mfma_tile = 0; mfma_tile < kTilesPerPair; ++mfma_tile) {
      const Buffer codes = weight.codes(pair * kTilesPerPair + mfma_tile, work.end_block());
      to.codes[mfma_tile][k_block] = codes.words4<kWeightPolicy>(at);
    }
  }
}

// Loads return in order, and the activations are needed first. Loads past the split give zeros.
DEVICE void start_loading(const Operands& operands, const Work& work, u32 round,
                          Prefetched& loaded) {
#pragma unroll
  for (u32 i = 0; i < kLaneVectors; ++i) {
    const VectorPlace place(i);
    u32 row = work.x_rows[i];
    u32 vector = work.round_first_k_tile(round) * kVectorsPerKTile + place.vector;
    bool exists = place.token < work.count;
    if constexpr (kSumsPicks) {
      constexpr u32 kRowVectors = kNumKTiles * kVectorsPerKTile;
      row = vector / kRowVectors, vector %= kRowVectors;
      exists &= row < operands.picks.top_k;
    }
    loaded.vectors[i] = load_vector<Type::INPUT>(operands.x, work.first_x_row, work.end_block(),
                                                 row, exists, vector);
  }
  keep_order();
#pragma unroll
  for (u32 i = 0; i < kWaveKTiles; ++i) {
    load_weights(operands, work, work.wave_first_k_tile(round) + i, loaded.weights[i]);
  }
  keep_order();
}

DEVICE void stage_round(const Prefetched& loaded, u32 rule_carry, SharedStage& shared) {
#pragma unroll
  for (u32 i = 0; i < kLaneVectors; ++i) {
    const VectorPlace place(i);
    if ((i + 1) * kThreads > kTokens * kVectorsPerRound && place.token >= kTokens) return;
    Words4* k_block = shared.pieces[place.token] + place.vector / kVectorsPerKBlock * kKBlockPieces;
    const u32 scale = Format::stage(rotated_if<ROTATES>(loaded.vectors[i]), rule_carry,
                                    {k_block, 1}, place.vector % kVectorsPerKBlock);
    if (Format::kHasScales) shared.scales[place.token][place.vector / kVectorsPerBlock] = scale;
  }
}

// `k_tile` counts within the round.
DEVICE void multiply_k_tile(const WeightKTile& weights, u32 scales, const SharedStage& shared,
                            u32 k_tile, Sums& sums) {
  unrolled<kKBlocksPerKTile * Format::kSlices>([&](auto step) INLINE {
    constexpr u32 kKBlock = step / Format::kSlices, kSlice = step % Format::kSlices;
    constexpr u32 kFirst = scale_byte_in_word(0, kKBlock), kSecond = scale_byte_in_word(1, kKBlock);
    const auto first = Format::decode<kFirst>(weights.codes[0][kKBlock], scales, kSlice);
    const auto second = Format::decode<kSecond>(weights.codes[1][kKBlock], scales, kSlice);
    const u32 k_block = k_tile * kKBlocksPerKTile + kKBlock;
#pragma unroll
    for (u32 t = 0; t < kTokenMfmas; ++t) {
      // With fewer than 16 tokens the spare columns repeat some, and are never stored.
      const u32 token = (t * kMfmaRows + lane_row()) % kTokens;
      const Words4* pieces = shared.pieces[token] + k_block * kKBlockPieces + lane_block();
      Words4 x[Format::kSlicePieces];
#pragma unroll
      for (u32 i = 0; i < Format::kSlicePieces; ++i) {
        x[i] = pieces[(kSlice * Format::kSlicePieces + i) * kBlocksPerKBlock];
      }
      const u32 block = k_block * kBlocksPerKBlock + lane_block();
      const u32 x_scale = Format::kHasScales ? shared.scales[token][block] : 0;
      Format::multiply_add<kFirst, 0>(first, x, x_scale, sums[t][0]);
      Format::multiply_add<kSecond, 0>(second, x, x_scale, sums[t][1]);
    }
  });
}

DEVICE void multiply_round(const Work& work, u32 round, const Prefetched& loaded,
                           const SharedStage& shared, Sums& sums) {
#pragma unroll
  for (u32 i = 0; i < kWaveKTiles; ++i) {
    const WeightKTile& weights = loaded.weights[i];
    const u32 k_tile = k_tile_in_row(work.wave_first_k_tile(round) + i);
    const u32 scales = without_padding<kBlocks>(weights.scales, k_tile);
    Sums unweighted = {};
    multiply_k_tile(weights, scales, shared, work.k_wave * kWaveKTiles + i,
                    kSumsPicks ? unweighted : sums);
    if constexpr (kSumsPicks) {
      const float share = bit_cast<Vector<Routing, 4 / sizeof(Routing)>>(weights.routing_weight)[0];
      sums[0][0] += share * unweighted[0][0], sums[0][1] += share * unweighted[0][1];
    }
  }
}

// The weighted biases of a token's picks, which the waves along K take in turn.
DEVICE void add_picks_biases(const Operands& operands, const Work& work, Sums& sums) {
  const Picks& picks = operands.picks;
  const u32 feature = (work.first_pair + work.feature_wave) * kPairRows + lane_feature();
#pragma nounroll
  for (u32 choice = work.k_wave; choice < picks.top_k; choice += kKWaves) {
    const u32 pick = work.first_x_row + choice, expert = uniform_expert_of(picks, pick);
    if (expert == kSkipped) continue;
    const float share = reinterpret_cast<const Routing*>(picks.routing_weights)[pick];
    sums[0][0] += share * bias_at(operands, expert, feature);
    sums[0][1] += share * bias_at(operands, expert, feature + kMfmaRows);
  }
}

// Stores one MFMA's 16 by 16 results. Its place is counted in MFMAs from the workgroup's corner.
DEVICE void store_fragment(const Operands& operands, const Work& work, u32 token_mfma,
                           u32 feature_mfma, Floats4 sums) {
  const u32 token = token_mfma * kMfmaRows + lane_token();
  const u32 feature = work.first_pair * kPairRows + feature_mfma * kMfmaRows + lane_feature();
  if (token >= work.count) return;
  const u32 row = work.out_row(operands.picks, token);
  if constexpr (kSplits == 1) {
    if (!kSumsPicks) sums += bias_at(operands, work.expert, feature);
    store_output<kRows == Rows::kDense>(operands, row, feature, sums);
  } else if (feature < kFeatures) {
    partial_sum(operands, work.split, row, feature) = sums;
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

DEVICE void run(const Operands operands) {
  // Both are double-buffered, so a round needs one barrier, and the next loads while it runs.
  LDS SharedStage shared[kSumsPicks ? 2 : min(kRounds, 2)];
  Prefetched loaded[2];
  Sums sums = {};
  const Work work(operands);
  if (kRows == Rows::kSorted && work.count == 0) return;
  if (kRows == Rows::kOnePick && work.expert == kSkipped) {
    // The next launch multiplies this row by zeros, so it must hold no NaN.
    if (kGated && thread_index() < kFeatureWaves * kPairRows / kLaneFeatures) {
      const u32 feature = work.first_pair * kPairRows + thread_index() * kLaneFeatures;
      store_output(operands, work.first, feature, Floats4{});
    }
    return;
  }

  const auto run_round = [&](u32 round, u32 stage, bool is_last) INLINE {
    if (!is_last) start_loading(operands, work, round + 1, loaded[1 - stage]);
    stage_round(loaded[stage], operands.x.rule_carry, shared[stage]);
    barrier();
    if (!work.multiplies()) return;
    multiply_round(work, round, loaded[stage], shared[stage], sums);
    // formats.hpp says why the sums must be ready before lanes diverge. It also frees the
    // registers that the next round loads into.
    need_now(sums);
    await_mfmas();
  };

  const u32 rounds =
      kSumsPicks ? ceil_div(operands.picks.top_k * kNumKTiles, kRoundKTiles) : kRounds;
  start_loading(operands, work, 0, loaded[0]);
  if (kSumsPicks && kBias != Type::kNone) add_picks_biases(operands, work, sums);
  u32 round = 0;
#pragma nounroll
  for (; round + 2 < rounds; round += 2) {
    run_round(round, 0, false);
    run_round(round + 1, 1, false);
  }
  if (rounds % 2 == 1) {
    run_round(round, 0, true);
  } else {
    run_round(round, 0, false);
    run_round(round + 1, 1, true);
  }
  add_and_store(operands, work, sums);
}

KERNEL(gemm_fused, kThreads)
