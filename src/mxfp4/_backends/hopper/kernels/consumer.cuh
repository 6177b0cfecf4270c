// gemm_persistent's main loops: one warp's product over all of K, or over its share of a split.
#pragma once

#include "stage_ring.cuh"

// The largest tiles fill the register file, and only this compiler is known not to spill them.
constexpr bool kTunedCompiler = __CUDACC_VER_MAJOR__ == 13 && __CUDACC_VER_MINOR__ == 0;

// A chunk's E4M3 sums need registers of their own, so a large tile is multiplied in parts: as few
// as fit. A shorter last part builds well only in a loop, and a bias takes the last free registers.
constexpr int part_tokens(int tokens, bool loops) {
  if (tokens <= 144) return tokens;
  if (tokens <= (kTunedCompiler || !loops ? 224 : 192)) return tokens / 2;
  return kTunedCompiler && loops && Type::BIAS == Type::kNone ? 96 : 64;
}

template <int kTokens, int kTileStrips, int kStages, int kSplitChunks>
struct TileConsumer {
  using Ring = StageRing<kTokens, kTileStrips, kStages>;
  using Position = typename Ring::Position;
  static constexpr int kPatches = kTokens / kPatchTokens;
  static constexpr bool kLoops = kChunks > kStages;
  static constexpr int kPartTokens = part_tokens(kTokens, kLoops);
  // Widening the next chunk only after the promotion saves a set of fragments. It is also faster
  // for the largest parts.
  static constexpr bool kWidensLast = kPartTokens > 128 || (kTokens > 192 && !kTunedCompiler);
  static constexpr int kPartPatches = kPartTokens / kPatchTokens;

  const Ring& ring;
  const typename Ring::Reader& reader;
  const Strip& strip;
  const Widening& widening;
  const u32 chunks;  // kChunks or kSplitChunks

  // The sums come out in true units but for the weights' rebase.
  void multiply(float4 (&sums)[kPatches]) const {
    clear(sums);
    // One is widened while the product of the other runs.
    Fragments fragments[2];
    float4 all_part_sums[kPartPatches] = {};
    WeightChunk weights = take({0, 0});
    weights.widen(0, fragments[0]);
    for_each_chunk([&](Position at) {
      if constexpr (kQuantizes) {
        multiply_e4m3(at, fragments, all_part_sums, sums);
      } else {
        multiply_16_bit(at, weights, fragments, sums);
      }
    });

    const u32 last_stage = (chunks - 1) % kStages;
    if constexpr (kQuantizes) {
      Factors<kTokens>(ring.tile(last_stage) + panel_bytes(kTokens)).apply(sums);
    } else {
      wgmma_await(sums);
    }
    ring.release(last_stage);
  }

 private:
  // Where K is too short for a loop, ptxas 13.0 takes every part's `0 + part_sums` for one value,
  // though wgmma has written those registers in between. So each part gets a zero of its own that
  // ptxas cannot see through.
  static void clear(float4 (&sums)[kPatches]) {
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      const u32 bits = kQuantizes && !kLoops ? blockIdx.y * (1 + patch / kPartPatches) : 0;
      const float zero = __uint_as_float(bits);
      sums[patch] = {zero, zero, zero, zero};
    }
  }

  template <typename Step>
  void for_each_chunk(Step step) const {
#pragma unroll 1
    for (int round = 0; round < ceil_div(chunks, kStages); ++round) {
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) {
        if (stage > 0 && is_last({round, stage - 1})) return;
        step(Position{round, stage});
      }
    }
  }

  // At most two stages can hold a last chunk, so for the others this is a constant.
  bool is_last(Position at) const {
    return (at.stage == (kChunks - 1) % kStages || at.stage == (kSplitChunks - 1) % kStages) &&
           at.chunk() == chunks - 1;
  }

  WeightChunk take(Position at) const {
    ring.await_full(at);
    return Ring::weights(reader, at, strip, widening);
  }

  // These cores keep only 14 bits of a sum, so every chunk's is promoted to float32. Meanwhile, the
  // other warpgroup has the cores.
  template <int kFirstPatch = 0>
  void multiply_e4m3(Position at, Fragments (&fragments)[2], float4 (&all_part_sums)[kPartPatches],
                     float4 (&sums)[kPatches]) const {
    static_assert(!kQuantizes || kStages % 2 == 0);
    constexpr bool kLastPart = kFirstPatch + kPartPatches >= kPatches;
    constexpr int kOwnPatches = kLastPart ? kPatches - kFirstPatch : kPartPatches;
    auto& part_sums = reinterpret_cast<float4(&)[kOwnPatches]>(all_part_sums);
    const Shared rows = ring.tile(at.stage) + panel_bytes(kFirstPatch * kPatchTokens);
    start_panel(part_sums, fragments[at.stage % 2], rows, hidden_false());
    const bool takes_next = (kWidensLast ? kLastPart : kFirstPatch == 0) && !is_last(at);
    WeightChunk next;
    if (takes_next) next = take(at.next());
    if (takes_next && !kWidensLast) next.widen(0, fragments[1 - at.stage % 2]);
    wgmma_await(part_sums);
    if (kLastPart && !is_last(at)) ring.release(at.stage);
#pragma unroll
    for (int i = 0; i < kOwnPatches; ++i) add_at_once(sums[kFirstPatch + i], part_sums[i]);
    if (takes_next && kWidensLast) next.widen(0, fragments[1 - at.stage % 2]);
    if constexpr (!kLastPart)
      multiply_e4m3<kFirstPatch + kOwnPatches>(at, fragments, all_part_sums, sums);
  }

  // These cores sum in float32, so a product is always running.
  void multiply_16_bit(Position at, WeightChunk& weights, Fragments (&fragments)[2],
                       float4 (&sums)[kPatches]) const {
    start_panel(sums, fragments[0], ring.tile(at.stage), true);
    wgmma_await_all_but_one();
    if (at.chunk() > 0) ring.release((at.stage + kStages - 1) % kStages);
    weights.widen(1, fragments[1]);
    start_panel(sums, fragments[1], ring.tile(at.stage) + panel_bytes(kTokens), true);
    if (!is_last(at)) weights = take(at.next());
    wgmma_await_all_but_one();
    weights.widen(0, fragments[0]);
  }
};
