// The product for many tokens. One block stays on each SM, and works through tiles of the output.
//
//     warp 0         copies activations into the ring that stage_ring.cuh draws
//     warps 1, 2     copy weights into it
//     warp 3         sends for the first weights, and leaves
//     warps 4 to 11  consumers: each multiplies a strip of 16 features by all the tile's tokens
//
// The copies run ahead into the next tile while the consumers store this one. The first warpgroup
// gives most of its registers to the other two. After its last tile, a block repairs what a rebase
// has spoilt, so that the main loop keeps no registers for that.
#include "consumer.cuh"
#include "exchange.cuh"
#include "output.cuh"
#include "repair.cuh"
#include "schedule.cuh"
#include "scratch.cuh"

constexpr int kTokens = TOKENS;
constexpr int kPatches = kTokens / kPatchTokens;
constexpr int kTileStrips = 2 * kWarpgroupWarps;
constexpr int kStages = STAGES;
constexpr int kClusterBlocks = CLUSTER_BLOCKS;
constexpr int kConsumerThreads = kTileStrips * kWarpSize;
constexpr int kThreads = kWarpgroupWarps * kWarpSize + kConsumerThreads;
constexpr int kProducerRegisters = 24, kConsumerRegisters = 240;
static_assert(FEATURES == kTileStrips * kStripFeatures);

using Schedule = TileSchedule<kTokens, kTileStrips, kClusterBlocks>;
using Consumer = TileConsumer<kTokens, kTileStrips, kStages, Schedule::kSplitChunks>;
using Ring = Consumer::Ring;
using SplitSums = Exchange<kPatches, kTileStrips, kClusterBlocks>;
using Writer = PatchWriter<Type::OUTPUT, Type::BIAS>;

// Shared memory holds the ring, the inbox's barrier and the tables. The planner mirrors this.
constexpr int kTablesOffset = round_up(Ring::kBytes + kBarrierBytes, sizeof(Table));
static_assert(kTablesOffset + kTablesBytes <= SHARED_BYTES, "plans.py has an outdated map");

// A split tile is a block's last, so its inbox can take the ring's place.
inline SplitSums split_sums(Shared base) {
  static_assert(SplitSums::kInboxBytes <= Ring::kStagesBytes);
  return {base, base + Ring::kBytes, Schedule::rank()};
}

inline bool owns(const Schedule& tile, u32 patch) {
  return !tile.is_split() || SplitSums::owner(patch) == Schedule::rank();
}

inline void prefetch_first_weights(const Operands& operands) {
  const Schedule tile(operands);
  if (PREFETCH_CHUNKS > 0 && tile.running() && lane_index() < kTileStrips) {
    const u32 chunks = min(tile.chunks(), PREFETCH_CHUNKS);
    Strip(operands.weights, tile.first_strip() + lane_index())
        .prefetch(tile.first_chunk(), chunks, chunks);
  }
}

// A producer works its addresses out before it waits for the staging kernel.
inline void produce(const Operands& operands, Ring ring, u32 warp) {
#pragma unroll 1
  for (Schedule tile(operands); tile.running(); tile.advance(), ring.finish_tile()) {
    if (warp == 0) {
      const u8* tiles = staged_tile<kTokens>(operands, tile.token_tile(), tile.first_chunk());
      pin(tiles);
      await_predecessor();
      release_successor();
      ring.copy_activations(tiles, tile.chunks());
    } else {
      u32 strip = tile.first_strip();
      pin(strip);
      // E4M3 tiles come from stage_rows, which starts us only once the weights are safe to read.
      if (!kQuantizes) await_predecessor();
      ring.copy_weights(operands.weights, strip, warp - 1, tile.first_chunk(), tile.chunks());
    }
  }
  ring.drain();
}

// Rounds take the bits of a word in turn. A shared bit costs only a needless look at a tile.
inline u32 round_bit(u32 round) { return 1 << round % 32; }

// Returns the bits of the rounds in which this warp stored a sum that was not finite.
inline u32 consume(const Operands& operands, Shared base, u32 strip_in_tile) {
  Ring ring(base);
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) ring.release(stage);
  const Ring::Reader reader = ring.reader(strip_in_tile);
  Schedule next(operands);
  auto load_tops = [&] {
    if (!kRebasesWeights || !next.running()) return uint4{};
    return *staged_tops(operands, min(next.first_strip() + strip_in_tile, kStrips - 1));
  };
  await_predecessor();
  uint4 tops = load_tops();
  u32 spoilt_rounds = 0;
#pragma unroll 1
  for (u32 round = 0; next.running(); ++round, ring.finish_tile()) {
    const Schedule tile = next;
    const Widening widening(largest_tops(tops), base + kTablesOffset);
    const u32 strip = tile.first_strip() + strip_in_tile;
    float4 sums[kPatches];
    Consumer{ring, reader, Strip(operands.weights, strip), widening, tile.chunks()}.multiply(sums);

    Writer writer(operands, strip, tile.first_token());
    writer.load_bias();
    next.advance();
    tops = load_tops();
    if constexpr (kClusterBlocks > 1) {
      if (tile.is_split()) split_sums(base).add_up(strip_in_tile, sums);
    }
    float4 total = {};
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      if (!owns(tile, patch)) continue;
      const float4 restored = widening.restore(sums[patch]);
      writer.store(patch, restored);
      add_to(total, restored);
    }
    if (needs_repair(total)) spoilt_rounds |= round_bit(round);
  }
  return spoilt_rounds;
}

inline bool any_consumer(bool flag) {
  return sync_threads_or(Ring::kNextNamedBarrier, kConsumerThreads, flag);
}

inline void repair(const Operands& operands, u32 warp, u32 spoilt_rounds) {
  Schedule tile(operands);
#pragma unroll 1
  for (u32 round = 0; tile.running(); ++round, tile.advance()) {
    if (!any_consumer(spoilt_rounds & round_bit(round))) continue;
    repair_tile<Type::INPUT, kPatches, kTileStrips, Writer>(
        operands, tile.first_strip(), tile.first_token(), warp,
        [&](u32 patch) { return owns(tile, patch); });
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    gemm_persistent(const __grid_constant__ Operands operands) {
  extern __shared__ __align__(kSwizzleAtomBytes) u8 shared_memory[];
  const Shared base = shared_address(shared_memory);
  const u32 warp = warp_index();
  if (kClusterBlocks > 1 && threadIdx.x == 0) split_sums(base).init_barrier();
  if (warp == 0) Ring(base).init_barriers();
  fill_tables<kThreads>(base + kTablesOffset, warp);
  if (warp == kWarpgroupWarps - 1) prefetch_first_weights(operands);
  __syncthreads();

  if (warp < kWarpgroupWarps) {
    give_up_registers<kProducerRegisters>();
    if (warp <= Ring::kWeightWarps) produce(operands, Ring(base), warp);
  } else {
    take_registers<kConsumerRegisters>();
    const u32 spoilt_rounds = consume(operands, base, warp - kWarpgroupWarps);
    if (kRebasesWeights && __builtin_expect(any_consumer(spoilt_rounds), false)) {
      repair(operands, warp - kWarpgroupWarps, spoilt_rounds);
    }
  }
}
