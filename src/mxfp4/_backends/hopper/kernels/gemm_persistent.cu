// The product for many tokens: a persistent, warp-specialised GEMM with one CTA on each SM.
//
//     warp 0         copies activations into the ring of stages (see stage_ring.cuh)
//     warps 1, 2     copy weights into it
//     warp 3         prefetches the first weights into L2, and exits
//     warps 4 to 11  consumers: each multiplies a warp tile (16 weight rows) by the tile's tokens
//
// The copies run ahead into the next output tile while the consumers store this one. The first
// warpgroup gives most of its registers to the other two. Operands that the FP8 rescale cannot hold
// leave non-finite outputs. A CTA recomputes those only after its last tile, so that the main loop
// keeps no registers for the fallback.
#include "consumer.cuh"
#include "epilogue.cuh"
#include "exchange.cuh"
#include "fallback.cuh"
#include "scheduler.cuh"
#include "scratch.cuh"

constexpr int kTokens = TOKENS;
constexpr int kFragments = kTokens / kFragmentTokens;
constexpr int kCtaWarpTiles = 2 * kWarpgroupWarps;
constexpr int kStages = STAGES;
constexpr int kClusterCtas = CLUSTER_BLOCKS;
constexpr int kConsumerThreads = kCtaWarpTiles * kWarpSize;
constexpr int kThreads = kWarpgroupWarps * kWarpSize + kConsumerThreads;
constexpr int kProducerRegisters = 24, kConsumerRegisters = 240;
static_assert(FEATURES == kCtaWarpTiles * kWarpTileFeatures);

using Scheduler = TileScheduler<kTokens, kCtaWarpTiles, kClusterCtas>;
using Consumer = TileConsumer<kTokens, kCtaWarpTiles, kStages, Scheduler::kSplitKBlocks>;
using Ring = Consumer::Ring;
using SplitSums = Exchange<kFragments, kCtaWarpTiles, kClusterCtas>;
using GemmEpilogue = Epilogue<Type::OUTPUT, Type::BIAS>;

// Shared memory holds the ring, the split-K receive barrier and the dequantisation tables. The
// planner mirrors this.
constexpr int kTablesOffset = round_up(Ring::kBytes + kBarrierBytes, sizeof(Table));
static_assert(kTablesOffset + kTablesBytes <= SHARED_BYTES, "plans.py has an outdated map");

// Only a CTA's last tile can be split along K, so the receive buffer can reuse the ring's memory.
inline SplitSums split_sums(Shared base) {
  static_assert(SplitSums::kReceiveBufferBytes <= Ring::kStagesBytes);
  return {base, base + Ring::kBytes, Scheduler::rank()};
}

inline bool owns(const Scheduler& tile, u32 fragment) {
  return !tile.is_split() || SplitSums::owner(fragment) == Scheduler::rank();
}

inline void prefetch_first_weights(const Operands& operands) {
  const Scheduler tile(operands);
  if (!operands.staging.prefetches_weights && tile.running() && lane_index() < kCtaWarpTiles) {
    const u32 k_blocks = min(tile.k_blocks(), PREFETCH_K_BLOCKS);
    WarpTile(operands.weights, tile.first_warp_tile() + lane_index())
        .prefetch(tile.first_k_block(), k_blocks, k_blocks);
  }
}

// A producer works its addresses out before it waits for the staging kernel.
inline void produce(const Operands& operands, Ring ring, u32 warp) {
#pragma unroll 1
  for (Scheduler tile(operands); tile.running(); tile.advance(), ring.finish_tile()) {
    if (warp == 0) {
      const u8* tiles = staged_tile(operands, kTokens, tile.token_tile(), tile.first_k_block());
      pin(tiles);
      await_predecessor();
      release_successor();
      ring.copy_activations(tiles, tile.k_blocks());
    } else {
      u32 warp_tile = tile.first_warp_tile();
      pin(warp_tile);
      // E4M3 activations come from stage_rows, which lets this kernel launch only once the weights
      // are safe to read. So there is no need to wait for it here.
      if (!kFp8Cores) await_predecessor();
      ring.copy_weights(operands.weights, warp_tile, warp - 1, tile.first_k_block(),
                        tile.k_blocks());
    }
  }
  ring.drain();
}

// A round is one of this CTA's output tiles. Rounds 32 apart share a bit of the mask, which costs
// only a needless check of a tile.
inline u32 round_bit(u32 round) { return 1 << round % 32; }

// Returns the mask of the rounds in which this warp stored a non-finite sum.
inline u32 consume(const Operands& operands, Shared base, u32 warp_tile_in_cta) {
  Ring ring(base);
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) ring.release(stage);
  const Ring::Reader reader = ring.reader(warp_tile_in_cta);
  Scheduler next(operands);
  auto load_max_scales = [&] {
    if (!kRescalesWeights || !next.running()) return uint4{};
    return *staged_max_scales(operands,
                              min(next.first_warp_tile() + warp_tile_in_cta, kNumWarpTiles - 1));
  };
  await_predecessor();
  uint4 max_scales = load_max_scales();
  u32 non_finite_rounds = 0;
#pragma unroll 1
  for (u32 round = 0; next.running(); ++round, ring.finish_tile()) {
    const Scheduler tile = next;
    const Dequantizer dequantizer(max_over_splits(max_scales), base + kTablesOffset);
    const u32 warp_tile = tile.first_warp_tile() + warp_tile_in_cta;
    float4 sums[kFragments];
    Consumer{ring, reader, WarpTile(operands.weights, warp_tile), dequantizer, tile.k_blocks()}
        .multiply(sums);

    GemmEpilogue epilogue(operands, warp_tile, tile.first_token());
    epilogue.load_bias();
    next.advance();
    max_scales = load_max_scales();
    if constexpr (kClusterCtas > 1) {
      if (tile.is_split()) split_sums(base).reduce(warp_tile_in_cta, sums);
    }
    float4 total = {};
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      if (!owns(tile, fragment)) continue;
      const float4 scaled = dequantizer.undo_rescale(sums[fragment]);
      epilogue.store(fragment, scaled);
      add_to(total, scaled);
    }
    if (needs_fallback(total)) non_finite_rounds |= round_bit(round);
  }
  return non_finite_rounds;
}

inline bool any_consumer(bool flag) {
  return sync_threads_or(Ring::kNextNamedBarrier, kConsumerThreads, flag);
}

inline void run_fallback(const Operands& operands, u32 warp, u32 non_finite_rounds) {
  Scheduler tile(operands);
#pragma unroll 1
  for (u32 round = 0; tile.running(); ++round, tile.advance()) {
    if (!any_consumer(non_finite_rounds & round_bit(round))) continue;
    recompute_tile<kFragments, kCtaWarpTiles, GemmEpilogue>(
        operands, tile.first_warp_tile(), tile.first_token(), warp,
        [&](u32 fragment) { return owns(tile, fragment); });
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    gemm_persistent(const __grid_constant__ Operands operands) {
  extern __shared__ __align__(kSwizzleAtomBytes) u8 shared_memory[];
  const Shared base = shared_address(shared_memory);
  const u32 warp = warp_index();
  if (kClusterCtas > 1 && threadIdx.x == 0) split_sums(base).init_barrier();
  if (warp == 0) Ring(base).init_barriers();
  fill_tables<kThreads>(base + kTablesOffset, warp);
  if (warp == kWarpgroupWarps - 1) prefetch_first_weights(operands);
  __syncthreads();

  if (warp < kWarpgroupWarps) {
    give_up_registers<kProducerRegisters>();
    if (warp <= Ring::kWeightWarps) produce(operands, Ring(base), warp);
  } else {
    take_registers<kConsumerRegisters>();
    const u32 non_finite_rounds = consume(operands, base, warp - kWarpgroupWarps);
    if (kRescalesWeights && __builtin_expect(any_consumer(non_finite_rounds), false)) {
      run_fallback(operands, warp - kWarpgroupWarps, non_finite_rounds);
    }
  }
}
