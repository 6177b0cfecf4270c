// The product for few tokens, where K must be split to keep every SM busy.
//
// A cluster owns one tile of the output, and each of its CTAs takes kCtaSplits splits of K:
//
//                  | CTA 0 of the cluster    | CTA 1                   |
//                  | split 0    | split 1    | split 2    | split 3    |  K ->
//     warp tile 0  | warp 0     | warp 4     | warp 0     | warp 4     |
//     ...          | ...        | ...        | ...        | ...        |
//     warp tile 3  | warp 3     | warp 7     | warp 3     | warp 7     |
//
// The kSplitWarps warps of a split share its activation tiles, and each multiplies them by its own
// warp tile of 16 weight rows. Partial sums are reduced in shared memory, first within a CTA and
// then across the cluster. A "fused" kernel makes its own activation tiles; otherwise a staging
// kernel has written them.
#include "epilogue.cuh"
#include "fallback.cuh"
#include "tile_sources.cuh"
#include "weight_stream.cuh"

constexpr bool kFused = FUSED;
constexpr bool kPerTokenScales = PER_TOKEN_SCALES;  // from stage_rows; else one for each k-block
constexpr int kTokens = TOKENS;
// A fused kernel for the smallest batches quantises fewer tokens than its tiles can hold.
constexpr int kLiveTokens = LIVE_TOKENS;
constexpr int kSplitWarps = FEATURES / kWarpTileFeatures;
constexpr int kCtaSplits = CTA_SPLITS;
constexpr int kClusterCtas = CLUSTER_BLOCKS;
constexpr int kStages = STAGES;
constexpr int kWeightDepth = WEIGHT_DEPTH;
static_assert(kSplitWarps % kWarpgroupWarps == 0);
static_assert(kLiveTokens == kTokens || (kFused && kTokens == kFragmentTokens));

constexpr int kFragments = kTokens / kFragmentTokens;
constexpr int kSplitThreads = kSplitWarps * kWarpSize;
constexpr int kWarps = kCtaSplits * kSplitWarps;
constexpr int kThreads = kWarps * kWarpSize;

using KSplit = Split<kClusterCtas * kCtaSplits>;
// The main loop is unrolled over kStages k-blocks (a round), so that addresses in the activation
// ring and the weight ring are constants.
constexpr int kRounds = ceil_div(KSplit::kLongest, kStages);
static_assert(KSplit::kShortest > 0);
static_assert(kRounds == 1 || (kStages > 1 && kStages % kWeightDepth == 0));

using Fused = FusedTiles<KSplit, kTokens, kLiveTokens, kSplitThreads>;
using Staged = StagedTiles<KSplit, kTokens, kStages, kSplitThreads, kFp8Cores && !kPerTokenScales>;
using Stream = WeightStream<KSplit, kWeightDepth>;
using GemmEpilogue = Epilogue<Type::OUTPUT, Type::BIAS>;

// Byte offsets into shared memory. The planner mirrors this map.
namespace memory {
constexpr int kSplitStagesBytes = kFused ? Fused::kBytes : Staged::kBytes;
// A warp's private buffer holds its weight ring, and afterwards its partial sums.
constexpr int kWarpBufferBytes =
    round_up(kFragments * kFragmentBytes > kWeightDepth * kWarpTileKBlockBytes
                 ? kFragments * kFragmentBytes
                 : kWeightDepth * kWarpTileKBlockBytes,
             kWarpTileKBlockBytes);
constexpr int kReceiveBufferFragments =
    kClusterCtas > 1 ? round_up(kSplitWarps * kFragments, kClusterCtas) : 0;

constexpr int kWarpBuffers = kCtaSplits * kSplitStagesBytes;
constexpr int kReceiveBuffer = kWarpBuffers + kWarps * kWarpBufferBytes;
constexpr int kTables = kReceiveBuffer + kReceiveBufferFragments * kFragmentBytes;
constexpr int kScales = kTables + kTablesBytes;
constexpr int kTileBarriers = kScales + kWarps * Stream::kScalesBytes;
constexpr int kReceiveBarrier = kTileBarriers + kCtaSplits * Staged::kBarriersBytes;
static_assert(kReceiveBarrier + kBarrierBytes <= SHARED_BYTES, "plans.py has an outdated map");
}  // namespace memory

// A warp's share of the work.
struct WarpWork {
  u32 warp, split_in_cta, warp_in_split, rank, token_tile, first_token, warp_tile;
  KSplit split;

  // The grid is (token tiles in a raster group * cluster size, feature tiles, raster groups), so
  // that CTAs that run together share a few tiles of each operand in L2.
  WarpWork()
      : warp(warp_index()),
        split_in_cta(kCtaSplits > 1 ? warp / kSplitWarps : 0),
        warp_in_split(warp - split_in_cta * kSplitWarps),
        rank(blockIdx.x % kClusterCtas),
        token_tile((blockIdx.z * gridDim.x + blockIdx.x) / kClusterCtas),
        first_token(token_tile * kLiveTokens),
        warp_tile(blockIdx.y * kSplitWarps + warp_in_split),
        split(rank * kCtaSplits + split_in_cta) {}
};

// The FP8 tensor cores keep only 14 bits of a sum, so each k-block's is added to a float32 total.
inline void promote(Shared token_scales, float4 (&k_block_sums)[kFragments],
                    float4 (&sums)[kFragments]) {
  wgmma_await(k_block_sums);
  if constexpr (kPerTokenScales) {
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      add_at_once(sums[fragment], k_block_sums[fragment]);
    }
  } else {
    TokenScales<kTokens>(token_scales).promote(k_block_sums, sums);
  }
}

// The main loop. `ready` runs once the first weights are dequantised, just before the first
// activation tile is needed.
template <typename Tiles, typename Ready>
inline void multiply(const Tiles& tiles, Stream& weights, const WarpWork& work, Ready ready,
                     float4 (&sums)[kFragments]) {
  float4 k_block_sums[kFragments];
  WeightFragments weight_fragments[kSubtiles];
  WeightKBlock k_block_weights = weights.take(0, 0);
  k_block_weights.dequantize(0, weight_fragments[0]);
  ready();
#pragma unroll 1
  for (int round = 0; round < kRounds; ++round) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      const int index = round * kStages + stage;
      if (!work.split.has(index)) break;
      const bool more = work.split.has(index + 1);
      auto take_next = [&] {
        if (more) k_block_weights = weights.take(index + 1, (stage + 1) % kWeightDepth);
      };
      if (kFp8Cores) take_next();
      const Shared tile = tiles.acquire(index, round, stage);
      if constexpr (kFp8Cores) {
        issue_subtile_wgmmas(k_block_sums, weight_fragments[0], tile, 0, false);
        promote(tiles.token_scales(index, stage), k_block_sums, sums);
      } else {
        issue_subtile_wgmmas(sums, weight_fragments[0], tile, 0, true);
        k_block_weights.dequantize(1, weight_fragments[kSubtiles - 1]);
        issue_subtile_wgmmas(sums, weight_fragments[kSubtiles - 1], tile, subtile_bytes(kTokens),
                             true);
        take_next();
        wgmma_await(sums);
      }
      tiles.release(round, stage);
      // Only after the wgmma wait: the compiler would overwrite registers that wgmma still reads.
      if (more) k_block_weights.dequantize(0, weight_fragments[0]);
    }
  }
}

__noinline__ void run_fallback(const Operands& operands, u32 warp_tile, u32 first_token,
                               KSplit split, Shared partials) {
#pragma unroll 1
  for (int fragment = 0; fragment < kFragments; ++fragment) {
    float4& stored = shared_at<float4>(partials + fragment * kFragmentBytes);
    if (!needs_fallback(stored)) continue;
    recompute_sums(operands, warp_tile, first_token + fragment * kFragmentTokens, split.first,
                   split.end(), &stored);
  }
}

// The bytes that a CTA receives. The tile's fragments go round-robin to the cluster's CTAs.
inline int received_bytes(int rank) {
  return ceil_div(kSplitWarps * kFragments - rank, kClusterCtas) * kClusterCtas * kFragmentBytes;
}

// Sums the splits and stores the tile. Within a CTA, a warp tile's fragments go round-robin to the
// warps that computed its splits.
inline void reduce_and_store(const WarpWork& work, Shared base, const GemmEpilogue& epilogue) {
  if (kCtaSplits > 1) __syncthreads();
  if (kClusterCtas > 1) cluster_wait();
  const Shared lane_base = base + lane_index() * sizeof(float4);
  const Shared partials =
      lane_base + memory::kWarpBuffers + work.warp_in_split * memory::kWarpBufferBytes;
  const Shared barrier = base + memory::kReceiveBarrier;
  auto for_own_fragments = [&](auto action) {
#pragma unroll
    for (int i = 0; i < ceil_div(kFragments, kCtaSplits); ++i) {
      const int fragment = i * kCtaSplits + work.split_in_cta;
      const u32 number = fragment * kSplitWarps + work.warp_in_split;
      const Shared receive_buffer = lane_base + memory::kReceiveBuffer +
                                    number / kClusterCtas * kClusterCtas * kFragmentBytes;
      if (kFragments % kCtaSplits == 0 || fragment < kFragments) {
        action(fragment, number % kClusterCtas, receive_buffer);
      }
    }
  };
  for_own_fragments([&](int fragment, int owner, Shared receive_buffer) {
    const float4 sum = sum_fragments<kCtaSplits>(partials + fragment * kFragmentBytes,
                                                 kSplitWarps * memory::kWarpBufferBytes);
    if (kClusterCtas > 1) {
      send_to_cta(owner, receive_buffer + work.rank * kFragmentBytes, sum, barrier);
    } else {
      epilogue.store(fragment, sum);
    }
  });
  if (kClusterCtas == 1) return;
  for_own_fragments([&](int fragment, int owner, Shared receive_buffer) {
    if (owner != work.rank) return;
    await_phase(barrier, 0);
    epilogue.store(fragment, sum_fragments<kClusterCtas>(receive_buffer, kFragmentBytes));
  });
}

extern "C" __global__ void __maxnreg__(MAX_REGISTERS)
    gemm_split_k(const __grid_constant__ Operands operands) {
  extern __shared__ __align__(kSwizzleAtomBytes) u8 shared_memory[];
  const Shared base = shared_address(shared_memory);
  const WarpWork work;
  if (work.first_token >= operands.x.tokens) return;  // the last raster group may be short

  const WarpTile warp_tile(operands.weights, work.warp_tile);
  const Shared stages = base + work.split_in_cta * memory::kSplitStagesBytes;
  const Shared warp_buffer = base + memory::kWarpBuffers + work.warp * memory::kWarpBufferBytes;
  const bool prefetches = PREFETCH_K_BLOCKS > 0 && (kFused || !operands.staging.prefetches_weights);
  if (prefetches && work.token_tile == 0 && elect_one()) {
    const u32 k_blocks = min(work.split.size, PREFETCH_K_BLOCKS);
    warp_tile.prefetch(work.split.first, k_blocks,
                       kFused && kRounds == 1 ? k_blocks : work.split.size);
  }
  Stream weights(warp_tile, work.split, warp_buffer,
                 base + memory::kScales + work.warp * Stream::kScalesBytes);
  u32 end_token = operands.x.tokens;
  if (kLiveTokens < kTokens) end_token = min(end_token, work.first_token + kLiveTokens);
  GemmEpilogue epilogue(operands, work.warp_tile, work.first_token, end_token);

  auto set_up = [&] {
    const Shared receive_barrier = base + memory::kReceiveBarrier;
    fill_tables<kThreads>(base + memory::kTables, work.warp);
    if (kClusterCtas > 1) {
      if (threadIdx.x == 0) {
        init_barrier(receive_barrier, 1);
        fence_barrier_init();
      }
      __syncwarp();
      cluster_arrive();
    }
    __syncthreads();
    if (kClusterCtas > 1 && threadIdx.x == 0) {
      arrive_expecting(receive_barrier, received_bytes(work.rank));
    }
  };

  float4 sums[kFragments] = {};
  if constexpr (kFused) {
    Fused tiles(operands, work.first_token, work.split, stages);
    tiles.prefetch();
    set_up();
    await_predecessor();
    release_successor();
    tiles.load();
    weights.start();
    epilogue.load_bias();
    tiles.write();
    weights.find_max_scales(base + memory::kTables);
    auto publish_tiles = [&] {
      fence_async_proxy();
      sync_threads(1 + work.split_in_cta, kSplitThreads);
    };
    multiply(tiles, weights, work, publish_tiles, sums);
    if constexpr (kLiveTokens < kTokens) keep_tokens(sums[0], end_token - work.first_token);
  } else {
    const Staged tiles(operands, work.token_tile, work.split, stages,
                       base + memory::kTileBarriers + work.split_in_cta * Staged::kBarriersBytes,
                       work.warp_in_split == 0);
    tiles.init_barriers();
    set_up();
    // stage_rows lets this kernel launch only after its own wait, so the weights are safe to read
    // already. stage_tiles lets it launch before that wait.
    constexpr bool kEarlyWeights = kPerTokenScales;
    if (kEarlyWeights) weights.start(), weights.find_max_scales(base + memory::kTables);
    await_predecessor();
    release_successor();
    // ptxas would hold these copies back until the weights' scales had arrived. Only the first goes
    // ahead of the weights, which would otherwise queue behind them all.
    tiles.start(0, 1);
    if (!kEarlyWeights) weights.start();
    tiles.start(1, kStages);
    epilogue.load_bias();
    if (!kEarlyWeights) weights.find_max_scales(base + memory::kTables);
    multiply(tiles, weights, work, [] {}, sums);
    // Every stage holds the same token scales, and by now no copy into stage 0 is in flight.
    if constexpr (kPerTokenScales) TokenScales<kTokens>(tiles.token_scales(0, 0)).apply(sums);
  }

  const Shared partials = warp_buffer + lane_index() * sizeof(float4);
  const bool has_non_finite = __any_sync(kAllLanes, undo_rescale(sums, weights.dequantizer()));
#pragma unroll
  for (int i = 0; i < kFragments; ++i) shared_at<float4>(partials + i * kFragmentBytes) = sums[i];
  if (__builtin_expect(has_non_finite, false)) {
    run_fallback(operands, work.warp_tile, work.first_token, work.split, partials);
  }
  reduce_and_store(work, base, epilogue);
}
