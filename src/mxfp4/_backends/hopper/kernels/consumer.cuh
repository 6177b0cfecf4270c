// The main loops of gemm_persistent's consumer warps. Each multiplies its warp tile (16 weight
// rows) by a tile of tokens, over all of K or over its CTA's split of K.
#pragma once

#include "stage_ring.cuh"

// The largest tiles fill the register file, and only this compiler is known not to spill them.
constexpr bool kTunedCompiler = __CUDACC_VER_MAJOR__ == 13 && __CUDACC_VER_MINOR__ == 0;

// An FP8 wgmma needs accumulators of its own beside the float32 totals, so a large tile's tokens
// are multiplied in parts, as few as the registers allow. Returns the tokens in a part. A shorter
// last part compiles well only if the main loop really loops, and a bias takes the last free
// registers.
constexpr int part_tokens(int tokens, bool loops) {
  if (tokens <= 144) return tokens;
  if (tokens <= (kTunedCompiler || !loops ? 224 : 192)) return tokens / 2;
  return kTunedCompiler && loops && Type::BIAS == Type::kNone ? 96 : 64;
}

template <int kTokens, int kCtaWarpTiles, int kStages, int kSplitKBlocks>
struct TileConsumer {
  using Ring = StageRing<kTokens, kCtaWarpTiles, kStages>;
  using Position = typename Ring::Position;
  static constexpr int kFragments = kTokens / kFragmentTokens;
  static constexpr bool kLoops = kNumKBlocks > kStages;
  static constexpr int kPartTokens = part_tokens(kTokens, kLoops);
  // Dequantising the next k-block only after this one's sums are promoted saves the registers of
  // one set of weight fragments. It is also faster for the largest parts.
  static constexpr bool kDequantizesLast = kPartTokens > 128 || (kTokens > 192 && !kTunedCompiler);
  static constexpr int kPartFragments = kPartTokens / kFragmentTokens;

  const Ring& ring;
  const typename Ring::Reader& reader;
  const WarpTile& warp_tile;
  const Dequantizer& dequantizer;
  const u32 k_blocks;  // kNumKBlocks or kSplitKBlocks

  // The token scales are applied here. The caller must still apply the weights' dequant scales.
  void multiply(float4 (&sums)[kFragments]) const {
    clear(sums);
    // Double-buffered: one set is dequantised while wgmma reads the other.
    WeightFragments weight_fragments[2];
    float4 all_part_sums[kPartFragments] = {};
    WeightKBlock weights = take({0, 0});
    weights.dequantize(0, weight_fragments[0]);
    for_each_k_block([&](Position at) {
      if constexpr (kFp8Cores) {
        multiply_e4m3(at, weight_fragments, all_part_sums, sums);
      } else {
        multiply_16_bit(at, weights, weight_fragments, sums);
      }
    });

    const u32 last_stage = (k_blocks - 1) % kStages;
    if constexpr (kFp8Cores) {
      TokenScales<kTokens>(ring.tile(last_stage) + subtile_bytes(kTokens)).apply(sums);
    } else {
      wgmma_await(sums);
    }
    ring.release(last_stage);
  }

 private:
  // Where K is too short for a loop, ptxas 13.0 treats every part's `0 + part_sums` as one common
  // subexpression, though wgmma has written those registers in between. So each part gets a zero of
  // its own that ptxas cannot see through: a multiple of blockIdx.y, which is always 0.
  static void clear(float4 (&sums)[kFragments]) {
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const u32 bits = kFp8Cores && !kLoops ? blockIdx.y * (1 + fragment / kPartFragments) : 0;
      const float zero = __uint_as_float(bits);
      sums[fragment] = {zero, zero, zero, zero};
    }
  }

  template <typename Step>
  void for_each_k_block(Step step) const {
#pragma unroll 1
    for (int round = 0; round < ceil_div(k_blocks, kStages); ++round) {
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) {
        if (stage > 0 && is_last({round, stage - 1})) return;
        step(Position{round, stage});
      }
    }
  }

  // Only two stages can hold the last k-block (of all K, or of a split), so for the others this
  // folds to false at compile time.
  bool is_last(Position at) const {
    return (at.stage == (kNumKBlocks - 1) % kStages || at.stage == (kSplitKBlocks - 1) % kStages) &&
           at.k_block() == k_blocks - 1;
  }

  WeightKBlock take(Position at) const {
    ring.await_full(at);
    return Ring::weights(reader, at, warp_tile, dequantizer);
  }

  // The FP8 tensor cores keep only 14 bits of a sum, so each k-block's sum is promoted: added to a
  // float32 total. Meanwhile, the other consumer warpgroup has the tensor cores.
  template <int kFirstFragment = 0>
  void multiply_e4m3(Position at, WeightFragments (&weight_fragments)[2],
                     float4 (&all_part_sums)[kPartFragments], float4 (&sums)[kFragments]) const {
    static_assert(!kFp8Cores || kStages % 2 == 0);
    constexpr bool kLastPart = kFirstFragment + kPartFragments >= kFragments;
    constexpr int kOwnFragments = kLastPart ? kFragments - kFirstFragment : kPartFragments;
    auto& part_sums = reinterpret_cast<float4(&)[kOwnFragments]>(all_part_sums);
    const Shared rows = ring.tile(at.stage) + subtile_bytes(kFirstFragment * kFragmentTokens);
    issue_subtile_wgmmas(part_sums, weight_fragments[at.stage % 2], rows, hidden_false());
    const bool takes_next = (kDequantizesLast ? kLastPart : kFirstFragment == 0) && !is_last(at);
    WeightKBlock next;
    if (takes_next) next = take(at.next());
    if (takes_next && !kDequantizesLast) next.dequantize(0, weight_fragments[1 - at.stage % 2]);
    wgmma_await(part_sums);
    if (kLastPart && !is_last(at)) ring.release(at.stage);
#pragma unroll
    for (int i = 0; i < kOwnFragments; ++i) add_at_once(sums[kFirstFragment + i], part_sums[i]);
    if (takes_next && kDequantizesLast) next.dequantize(0, weight_fragments[1 - at.stage % 2]);
    if constexpr (!kLastPart) {
      multiply_e4m3<kFirstFragment + kOwnFragments>(at, weight_fragments, all_part_sums, sums);
    }
  }

  // The 16-bit tensor cores accumulate in float32 and need no promotion, so one wgmma group is
  // always in flight.
  void multiply_16_bit(Position at, WeightKBlock& weights, WeightFragments (&weight_fragments)[2],
                       float4 (&sums)[kFragments]) const {
    issue_subtile_wgmmas(sums, weight_fragments[0], ring.tile(at.stage), true);
    wgmma_await_all_but_one();
    if (at.k_block() > 0) ring.release((at.stage + kStages - 1) % kStages);
    weights.dequantize(1, weight_fragments[1]);
    issue_subtile_wgmmas(sums, weight_fragments[1], ring.tile(at.stage) + subtile_bytes(kTokens),
                         true);
    if (!is_last(at)) weights = take(at.next());
    wgmma_await_all_but_one();
    weights.dequantize(0, weight_fragments[0]);
  }
};
