// The product for many tokens: a persistent, warp-specialised GEMM with one CTA on each SM.
//
//     warp 0         copies activations into the ring of stages (see stage_ring.cuh)
//     warps 1, 2     copy weights into it
//     warp 3         prefetches the first weights into L2 if their copies must wait, and exits
//     warps 4 to 11  consumers: each multiplies a warp tile (16 weight rows) by the tile's tokens
//
// The copies run ahead into the next output tile while the consumers store this one. The first
// warpgroup gives most of its registers to the other two. Operands that the FP8 rescale cannot hold
// leave non-finite sums, which repair.cuh mends before the epilogue.
#include "epilogue/dense.cuh"
#include "epilogue/hand_over.cuh"
#include "persistent/consumer.cuh"
#include "persistent/exchange.cuh"
#include "persistent/repair.cuh"

constexpr int kTokens = TOKENS;
constexpr int kFragments = kTokens / kFragmentTokens;
constexpr int kCtaWarpTiles = 2 * kWarpgroupWarps;
constexpr int kStages = STAGES;
constexpr int kConsumerThreads = kCtaWarpTiles * kWarpSize;
constexpr int kThreads = kWarpgroupWarps * kWarpSize + kConsumerThreads;
constexpr int kProducerRegisters = 24, kConsumerRegisters = 240;
static_assert(FEATURES == kCtaWarpTiles * kWarpTileFeatures);

using Scheduler = TileScheduler<kTokens, kCtaWarpTiles>;
using Ring = StageRing<kTokens, kCtaWarpTiles, kStages>;
using Consumer = TileConsumer<Ring>;
using SplitSums = Exchange<kFragments, kCtaWarpTiles>;
using Repair = TileRepair<kTokens, kCtaWarpTiles>;

// Shared memory holds the ring, the split-K receive barrier and the dequantisation tables. The
// planner mirrors this.
constexpr int kTablesOffset = round_up(Ring::kBytes + kBarrierBytes, sizeof(Table));
static_assert(kTablesOffset + kTablesBytes <= SHARED_BYTES, "plans.py has an outdated map");

// Only a CTA's last tile can be split along K, so the receive buffer can reuse the ring's memory.
inline SplitSums split_sums(Shared base) {
  static_assert(SplitSums::kReceiveBufferBytes <= Ring::kStagesBytes);
  return {base, base + Ring::kBytes};
}

// Of a split tile, a CTA stores only its own run of fragments.
inline DenseEpilogue epilogue_of(const Operands& operands, const Tile& tile, u32 warp_tile) {
  u32 first = tile.token_tile * kTokens, end = operands.x.tokens;
  if (tile.is_split_in_cluster()) {
    const SplitSums::Run run;
    first += run.first * kFragmentTokens;
    end = min(end, first + run.size * kFragmentTokens);
  }
  return DenseEpilogue(operands, warp_tile, first, end);
}

// Each consumer asks for one token's cache lines. A request for each sector would hold up the tile.
inline void prefetch_residual_lines(const Operands& operands, const Tile& tile, u32 warp) {
  constexpr int kLineWarpTiles = 128 / (kWarpTileFeatures * value_bytes(kResidual));
#pragma unroll
  for (int i = 0; i < kCtaWarpTiles && warp * kWarpSize < kTokens; i += kLineWarpTiles) {
    prefetch_residual<kWarpSize>(operands, tile.token_tile * kTokens + warp * kWarpSize,
                                 tile.first_warp_tile + i);
  }
}

// The compiler moves no load past a store, so the residual is loaded well ahead by hand.
inline void store_tile(const DenseEpilogue& epilogue, const float4 (&sums)[kFragments]) {
  constexpr int kAhead = 32 / value_bytes(kResidual);
  Residual residuals[kFragments];
#pragma unroll
  for (int i = -kAhead; i < kFragments; ++i) {
    if (i + kAhead < kFragments) residuals[i + kAhead] = epilogue.load_residual(i + kAhead);
    if (i >= 0) epilogue.store(i, sums[i], residuals[i]);
  }
}

// Returns whether the sums are now the tile's totals. If not, a later CTA will finish the tile.
// They pass through scratch memory, after scratch.cuh's:
//
//     | parked sums of CTA 0, 1, ... | handed sums of CTA 0, 1, ... | flags of CTA 0, 1, ...
inline bool join_stream(const Operands& operands, const Tile& tile, u32 warp,
                        float4 (&sums)[kFragments]) {
  constexpr int kAllSums = STREAM_CTAS * kConsumerThreads * kFragments;
  float4* handed =
      reinterpret_cast<float4*>(parking_space(operands, kTokens)) + kRescalesWeights * kAllSums;
  const HandOver hand_over{reinterpret_cast<u64*>(handed + kAllSums), handed};
  if (!tile.ends_k()) return hand_over.give<kCtaWarpTiles>(blockIdx.x, warp, sums), false;
  hand_over.take<kCtaWarpTiles>(Scheduler(operands).first_cta_of(tile), blockIdx.x, warp, sums);
  return true;
}

inline void prefetch_first_weights(const Operands& operands) {
  const Tile tile = Scheduler(operands).next();
  if (tile.exists && lane_index() < kCtaWarpTiles) {
    const u32 k_blocks = min(tile.k_blocks, PREFETCH_K_BLOCKS);
    WarpTile(operands.weights, tile.first_warp_tile + lane_index())
        .prefetch(tile.first_k_block, k_blocks, k_blocks);
  }
}

// Bit h says that half h of the tile's tokens takes a further pass (see repair.cuh).
inline u32 wide_halves(const Operands& operands, const Tile& tile) {
  return kStagesWideTokens ? halves_with_marks<kTokens>(operands, tile.token_tile) : 0;
}

inline void produce_activations(const Operands& operands, const Ring& ring, const Tile& tile) {
  const u8* tiles = staged_tile(operands, kTokens, tile.token_tile, tile.first_k_block);
  pin(tiles);  // worked out before the wait for the staging kernel
  await_predecessor();
  release_successor();
  ring.copy_activations(tiles, tile.k_blocks);
#pragma unroll 1
  for (u32 halves = wide_halves(operands, tile); halves; halves &= halves - 1) {
    const u32 rows = halves & 1 ? 0 : subtile_bytes(kTokens / 2);
    const u32 token_tile = tile.token_tile, k_block = tile.first_k_block;
    ring.copy_wide_activations(staged_tile(operands, kTokens, token_tile, k_block) + rows,
                               second_subtile(operands, kTokens, token_tile, k_block) + rows,
                               tile.k_blocks);
  }
}

inline void produce_weights(const Operands& operands, const Ring& ring, const Tile& tile,
                            u32 weight_warp) {
  u32 passes = 1;
#pragma unroll 1
  for (u32 pass = 0; pass < passes; ++pass) {
    u32 warp_tile = tile.first_warp_tile;
    pin(warp_tile);
    // E4M3 activations come from stage_rows, which lets this kernel launch only once the weights
    // are safe to read. So there is no need to wait for it here.
    if (!kFp8Cores) await_predecessor();
    ring.copy_weights(operands.weights, warp_tile, weight_warp, tile.first_k_block, tile.k_blocks);
    if (kStagesWideTokens) await_predecessor();
    passes = 1 + __popc(wide_halves(operands, tile));
  }
}

inline void produce(const Operands& operands, const Ring& ring, u32 warp) {
  Scheduler scheduler(operands);
#pragma unroll 1
  for (Tile tile = scheduler.next(); tile.exists; tile = scheduler.next()) {
    if (warp == 0) {
      produce_activations(operands, ring, tile);
    } else {
      produce_weights(operands, ring, tile, warp - 1);
    }
  }
  ring.drain();
}

inline void consume(const Operands& operands, Shared base, u32 warp_tile_in_cta) {
  Ring ring(base);
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) ring.release(stage);
  const Ring::Reader reader = ring.reader(warp_tile_in_cta);
  const Repair repair(operands, warp_tile_in_cta, Ring::kNextNamedBarrier);
  Scheduler scheduler(operands);
  Tile tile = scheduler.next();
  auto load_max_scales = [&](const Tile& of) {
    if (!kRescalesWeights) return uint4{};
    return *staged_max_scales(operands,
                              min(of.first_warp_tile + warp_tile_in_cta, kNumWarpTiles - 1));
  };
  await_predecessor();
  uint4 max_scales = load_max_scales(tile);
#pragma unroll 1
  while (tile.exists) {
    const Dequantizer dequantizer(max_over_splits(max_scales), base + kTablesOffset);
    const u32 warp_tile = tile.first_warp_tile + warp_tile_in_cta;
    const WarpTile weights(operands.weights, warp_tile);
    const Consumer consumer{ring, reader, weights, dequantizer, tile.first_k_block, tile.k_blocks};
    prefetch_residual_lines(operands, tile, warp_tile_in_cta);
    float4 sums[kFragments];
    consumer.multiply(sums);

    DenseEpilogue epilogue = epilogue_of(operands, tile, warp_tile);
    epilogue.load_bias();
    const Tile next = scheduler.next();
    max_scales = load_max_scales(next);
    const bool needs_repair =
        kRescalesWeights && repair.is_needed(tile, sums, undo_rescale(sums, dequantizer));
    consumer.release_last_stage();
    if constexpr (kRescalesWeights) {
      if (__builtin_expect(needs_repair, false)) repair.run(tile, consumer, sums);
    }
    if (tile.is_split_in_cluster()) split_sums(base).reduce(warp_tile_in_cta, sums);
    const bool has_totals = !kStreams || join_stream(operands, tile, warp_tile_in_cta, sums);
    if (has_totals) store_tile(epilogue, sums);
    tile = next;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    gemm_persistent(const __grid_constant__ Operands operands) {
  extern __shared__ __align__(kSwizzleAtomBytes) u8 shared_memory[];
  const Shared base = shared_address(shared_memory);
  const u32 warp = warp_index();
  if (kMaySplit && cluster_ctas() > 1 && threadIdx.x == 0) split_sums(base).init_barrier();
  if (warp == 0) Ring(base).init_barriers();
  fill_tables<kThreads>(base + kTablesOffset, warp);
  __syncthreads();

  if (warp < kWarpgroupWarps) {
    give_up_registers<kProducerRegisters>();
    if (warp <= Ring::kWeightWarps) {
      produce(operands, Ring(base), warp);
    } else if (!kFp8Cores) {
      prefetch_first_weights(operands);
    }
  } else {
    take_registers<kConsumerRegisters>();
    consume(operands, base, warp - kWarpgroupWarps);
  }
}
