// The body of the kernels for few tokens, where K must be split to keep every SM busy.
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
#pragma once

#include "epilogue/epilogue.cuh"
#include "exact/fallback.cuh"
#include "sm90/wgmma.cuh"
#include "split_k/tile_sources.cuh"
#include "weights/weight_stream.cuh"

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
// A cluster may add up several products, each of which has an equal share of its splits.
constexpr int kSummedProducts = SUMMED_PRODUCTS;
constexpr int kProductSplits = kClusterCtas * kCtaSplits / kSummedProducts;
static_assert(kProductSplits * kSummedProducts == kClusterCtas * kCtaSplits);
static_assert(kSplitWarps % kWarpgroupWarps == 0);
static_assert(kLiveTokens == kTokens || (kFused && kTokens == kFragmentTokens));

constexpr int kFragments = kTokens / kFragmentTokens;
constexpr int kSplitThreads = kSplitWarps * kWarpSize;
constexpr int kWarps = kCtaSplits * kSplitWarps;
constexpr int kThreads = kWarps * kWarpSize;

using KSplit = Split<kProductSplits>;
// The main loop is unrolled over kStages k-blocks (a round), so that addresses in the activation
// ring and the weight ring are constants.
constexpr int kRounds = ceil_div(KSplit::kLongest, kStages);
static_assert(KSplit::kShortest > 0);
static_assert(kRounds == 1 || (kStages > 1 && kStages % kWeightDepth == 0));

using Fused = FusedTiles<KSplit, kTokens, kLiveTokens, kSplitThreads>;
using Staged = StagedTiles<KSplit, kTokens, kStages, kSplitThreads, kFp8Cores && !kPerTokenScales>;
using Squares = SharedSquares<kLiveTokens, kClusterCtas>;
using Stream = WeightStream<KSplit, kWeightDepth>;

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
constexpr int kSquares = kReceiveBarrier + kBarrierBytes;
static_assert(kSquares + kFused * Squares::kBytes <= SHARED_BYTES, "plans.py has an outdated map");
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
        split(split_in_cluster() - product() * kProductSplits) {}

  u32 split_in_cluster() const { return rank * kCtaSplits + split_in_cta; }
  u32 product() const { return kSummedProducts > 1 ? split_in_cluster() / kProductSplits : 0; }

  Shared stages(Shared base) const { return base + split_in_cta * memory::kSplitStagesBytes; }
  Shared buffer(Shared base) const {
    return base + memory::kWarpBuffers + warp * memory::kWarpBufferBytes;
  }
  Shared partials(Shared base) const { return buffer(base) + lane_index() * sizeof(float4); }
  Shared scales(Shared base) const { return base + memory::kScales + warp * Stream::kScalesBytes; }

  // Makes the tiles that the split's warps have written visible to each other's wgmmas.
  void publish_tiles() const {
    fence_async_proxy();
    sync_threads(1 + split_in_cta, kSplitThreads);
  }
};

// The FP8 tensor cores keep only 14 bits of a sum, so after each run of k-blocks it is added to a
// float32 total. A run needs one token scale, and consumer.cuh says how long it may be.
constexpr int kRun = HAS_LONG_RUNS && kPerTokenScales && (kRounds == 1 || kStages % 4 == 0) ? 4 : 1;

inline void promote(Shared token_scales, float4 (&run_sums)[kFragments],
                    float4 (&sums)[kFragments]) {
  if constexpr (kPerTokenScales) {
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      add_at_once(sums[fragment], run_sums[fragment]);
    }
  } else {
    TokenScales<kTokens>(token_scales).promote(run_sums, sums);
  }
}

// The main loop. `ready` runs once the first weights are dequantised, just before the first
// activation tile is needed.
template <typename Tiles, typename Ready>
inline void multiply(const Tiles& tiles, Stream& weights, const WarpWork& work, Ready ready,
                     float4 (&sums)[kFragments]) {
  float4 run_sums[kFragments];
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
        issue_subtile_wgmmas(run_sums, weight_fragments[0], tile, 0, stage % kRun);
        wgmma_await(run_sums);
        if ((stage + 1) % kRun == 0) promote(tiles.token_scales(index, stage), run_sums, sums);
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
  if (work.split.size % kRun) promote(0, run_sums, sums);
}

__noinline__ void run_fallback(const Operands& operands, u32 warp_tile, u32 first_token,
                               KSplit split, Shared partials) {
#pragma unroll 1
  for (int fragment = 0; fragment < kFragments; ++fragment) {
    float4& stored = shared_at<float4>(partials + fragment * kFragmentBytes);
    if (__all_sync(kAllLanes, all_finite(stored))) continue;
    recompute_sums(operands, warp_tile, first_token + fragment * kFragmentTokens, split.first,
                   split.end(), &stored);
  }
}

// Undoes the rescale, recomputes any non-finite sums, and leaves the result in the warp's buffer.
inline void write_partials(const Operands& operands, const WarpWork& work, u32 first_token,
                           Shared base, const Stream& weights, float4 (&sums)[kFragments]) {
  const Shared partials = work.partials(base);
  const bool has_non_finite = __any_sync(kAllLanes, undo_rescale(sums, weights.dequantizer()));
#pragma unroll
  for (int i = 0; i < kFragments; ++i) shared_at<float4>(partials + i * kFragmentBytes) = sums[i];
  if (kRescalesWeights && __builtin_expect(has_non_finite, false) &&
      needs_fallback(operands, first_token, sums)) {
    run_fallback(operands, work.warp_tile, first_token, work.split, partials);
  }
}

// The bytes that a CTA receives. The tile's fragments go round-robin to the cluster's CTAs.
inline int received_bytes(int rank) {
  return ceil_div(kSplitWarps * kFragments - rank, kClusterCtas) * kClusterCtas * kFragmentBytes;
}

// Whether a CTA first hears from the others before its main loop, and not after it.
constexpr bool kSharesSquares = kFused && kNormalizes && kClusterCtas > 1;

// The whole CTA must call.
inline void set_up(const WarpWork& work, Shared base) {
  const Shared receive_barrier = base + memory::kReceiveBarrier;
  fill_tables<kThreads>(base + memory::kTables, work.warp);
  if (kClusterCtas > 1) {
    if (threadIdx.x == 0) {
      if (kSharesSquares) Squares{base + memory::kSquares}.init_barrier();
      init_barrier(receive_barrier, 1);
      fence_barrier_init();
    }
    __syncwarp();
    cluster_arrive();
  }
  __syncthreads();
  if (kClusterCtas > 1 && threadIdx.x == 0) {
    if (kSharesSquares) Squares{base + memory::kSquares}.expect_table();
    arrive_expecting(receive_barrier, received_bytes(work.rank));
  }
  if (kSharesSquares) cluster_wait();
}

// Within a CTA, a warp tile's fragments go round-robin to the warps that computed its splits.
constexpr int kOwnFragments = ceil_div(kFragments, kCtaSplits);

// Calls `action(i, fragment, number)` for this warp's. The number is within the tile.
template <typename Action>
inline void for_own_fragments(const WarpWork& work, Action action) {
#pragma unroll
  for (int i = 0; i < kOwnFragments; ++i) {
    const int fragment = i * kCtaSplits + work.split_in_cta;
    if (kFragments % kCtaSplits == 0 || fragment < kFragments) {
      action(i, fragment, fragment * kSplitWarps + work.warp_in_split);
    }
  }
}

// For the fragments that this warp will store.
struct Residuals {
  Residual of[kOwnFragments];

  template <typename SomeEpilogue>
  void load(const WarpWork& work, const SomeEpilogue& epilogue) {
    for_own_fragments(work, [&](int i, int fragment, u32 number) {
      if (number % kClusterCtas == work.rank) of[i] = epilogue.load_residual(fragment);
    });
  }
};

// Sums the splits and stores the tile.
template <typename SomeEpilogue>
inline void reduce_and_store(const WarpWork& work, Shared base, const SomeEpilogue& epilogue,
                             const Residuals& residuals = {}) {
  if (kCtaSplits > 1) __syncthreads();
  if (kClusterCtas > 1 && !kSharesSquares) cluster_wait();
  const Shared lane_base = base + lane_index() * sizeof(float4);
  const Shared partials =
      lane_base + memory::kWarpBuffers + work.warp_in_split * memory::kWarpBufferBytes;
  const Shared barrier = base + memory::kReceiveBarrier;
  auto receive_buffer = [&](u32 number) {
    return lane_base + memory::kReceiveBuffer +
           number / kClusterCtas * kClusterCtas * kFragmentBytes;
  };
  for_own_fragments(work, [&](int i, int fragment, u32 number) {
    const float4 sum = sum_fragments<kCtaSplits>(partials + fragment * kFragmentBytes,
                                                 kSplitWarps * memory::kWarpBufferBytes);
    if (kClusterCtas > 1) {
      send_to_cta(number % kClusterCtas, receive_buffer(number) + work.rank * kFragmentBytes, sum,
                  barrier);
    } else {
      epilogue.store(fragment, sum, residuals.of[i]);
    }
  });
  if (kClusterCtas == 1) return;
  for_own_fragments(work, [&](int i, int fragment, u32 number) {
    if (number % kClusterCtas != work.rank) return;
    await_phase(barrier, 0);
    const float4 sum = sum_fragments<kClusterCtas>(receive_buffer(number), kFragmentBytes);
    epilogue.store(fragment, sum, residuals.of[i]);
  });
}
