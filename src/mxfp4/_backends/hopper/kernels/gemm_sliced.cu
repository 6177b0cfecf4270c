// The product for few tokens, where K must be cut up to keep every SM busy.
//
// A cluster owns one tile of the output, and cuts K into a slice for each team:
//
//                  | block 0 of the cluster  | block 1                 |
//                  | team 0     | team 1     | team 0     | team 1     |  K ->
//     strip 0      | warp 0     | warp 4     | warp 0     | warp 4     |
//     ...          | ...        | ...        | ...        | ...        |
//     strip 3      | warp 3     | warp 7     | warp 3     | warp 7     |
//
// A team has kTeamWarps warps, each with a strip of 16 features, and shares activation tiles.
// Partial sums meet in shared memory, first within a block and then across the cluster.
#include "output.cuh"
#include "repair.cuh"
#include "tile_sources.cuh"
#include "weight_stream.cuh"

constexpr Type kInput = Type::INPUT;
constexpr bool kFused = FUSED;
constexpr bool kSharedFactors = SHARED_FACTORS;  // whether stage_rows wrote the tiles
constexpr int kTokens = TOKENS;
// A fused kernel for the smallest batches quantises fewer tokens than its tiles have room for.
constexpr int kLiveTokens = LIVE_TOKENS;
constexpr int kTeamWarps = FEATURES / kStripFeatures;
constexpr int kTeams = TEAMS;
constexpr int kClusterBlocks = CLUSTER_BLOCKS;
constexpr int kStages = STAGES;
constexpr int kWeightDepth = WEIGHT_DEPTH;
static_assert(kTeamWarps % kWarpgroupWarps == 0);
static_assert(kLiveTokens == kTokens || (kFused && kTokens == kPatchTokens));

constexpr int kPatches = kTokens / kPatchTokens;
constexpr int kTeamThreads = kTeamWarps * kWarpSize;
constexpr int kWarps = kTeams * kTeamWarps;
constexpr int kThreads = kWarps * kWarpSize;

using TeamSlice = Slice<kClusterBlocks * kTeams>;
// The main loop is unrolled over a round of stages, so that both rings have constant addresses.
constexpr int kRounds = ceil_div(TeamSlice::kLongest, kStages);
static_assert(TeamSlice::kShortest > 0);
static_assert(kRounds == 1 || (kStages > 1 && kStages % kWeightDepth == 0));

using Fused = FusedTiles<kInput, TeamSlice, kTokens, kLiveTokens, kTeamThreads>;
using Staged = StagedTiles<TeamSlice, kTokens, kStages, kTeamThreads>;
using Stream = WeightStream<TeamSlice, kWeightDepth>;
using Writer = PatchWriter<Type::OUTPUT, Type::BIAS>;

// Byte offsets into shared memory. The planner mirrors this map.
namespace memory {
constexpr int kTeamStagesBytes = kFused ? Fused::kBytes : Staged::kBytes;
// A warp's own room holds its weight ring, and afterwards its partial sums.
constexpr int kRoomBytes = round_up(kPatches * kPatchBytes > kWeightDepth * kStripChunkBytes
                                        ? kPatches * kPatchBytes
                                        : kWeightDepth * kStripChunkBytes,
                                    kStripChunkBytes);
constexpr int kInboxPatches =
    kClusterBlocks > 1 ? round_up(kTeamWarps * kPatches, kClusterBlocks) : 0;

constexpr int kRooms = kTeams * kTeamStagesBytes;
constexpr int kInbox = kRooms + kWarps * kRoomBytes;
constexpr int kTables = kInbox + kInboxPatches * kPatchBytes;
constexpr int kScales = kTables + kTablesBytes;
constexpr int kTileBarriers = kScales + kWarps * Stream::kScalesBytes;
constexpr int kInboxBarrier = kTileBarriers + kTeams * Staged::kBarriersBytes;
static_assert(kInboxBarrier + kBarrierBytes <= SHARED_BYTES, "plans.py has an outdated map");
}  // namespace memory

// A warp's share of the work.
struct Place {
  u32 warp, team, warp_in_team, rank, token_tile, first_token, strip;
  TeamSlice slice;

  // The grid is (band of token tiles * cluster, feature tiles, bands): blocks that run together
  // share a few tiles of each operand in L2.
  Place()
      : warp(warp_index()),
        team(kTeams > 1 ? warp / kTeamWarps : 0),
        warp_in_team(warp - team * kTeamWarps),
        rank(blockIdx.x % kClusterBlocks),
        token_tile((blockIdx.z * gridDim.x + blockIdx.x) / kClusterBlocks),
        first_token(token_tile * kLiveTokens),
        strip(blockIdx.y * kTeamWarps + warp_in_team),
        slice(rank * kTeams + team) {}
};

// The FP8 tensor cores keep only 14 bits of a sum, so every chunk's is promoted to float32.
inline void promote(Shared factors, float4 (&chunk_sums)[kPatches], float4 (&sums)[kPatches]) {
  wgmma_await(chunk_sums);
  if constexpr (kSharedFactors) {
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) add_at_once(sums[patch], chunk_sums[patch]);
  } else {
    Factors<kTokens>(factors).promote(chunk_sums, sums);
  }
}

// `ready` runs once the first weights are widened, just before the first tile is needed.
template <typename Tiles, typename Ready>
inline void multiply(const Tiles& tiles, Stream& weights, const Place& place, Ready ready,
                     float4 (&sums)[kPatches]) {
  float4 chunk_sums[kPatches];
  Fragments fragments[kPanels];
  WeightChunk chunk = weights.take(0, 0);
  chunk.widen(0, fragments[0]);
  ready();
#pragma unroll 1
  for (int round = 0; round < kRounds; ++round) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      const int index = round * kStages + stage;
      if (!place.slice.has(index)) break;
      const bool more = place.slice.has(index + 1);
      auto take_next = [&] {
        if (more) chunk = weights.take(index + 1, (stage + 1) % kWeightDepth);
      };
      if (kQuantizes) take_next();
      const Shared tile = tiles.acquire(index, round, stage);
      if constexpr (kQuantizes) {
        start_panel(chunk_sums, fragments[0], tile, false);
        promote(tiles.factors(index, stage), chunk_sums, sums);
      } else {
        start_panel(sums, fragments[0], tile, true);
        chunk.widen(1, fragments[kPanels - 1]);
        start_panel(sums, fragments[kPanels - 1], tile + panel_bytes(kTokens), true);
        take_next();
        wgmma_await(sums);
      }
      tiles.release(round, stage);
      // Not before the product is done: the compiler would overwrite fragments still in use.
      if (more) chunk.widen(0, fragments[0]);
    }
  }
}

__noinline__ void repair(const Operands& operands, u32 strip, u32 first_token, TeamSlice slice,
                         Shared partials) {
#pragma unroll 1
  for (int patch = 0; patch < kPatches; ++patch) {
    float4& stored = shared_at<float4>(partials + patch * kPatchBytes);
    if (!needs_repair(stored)) continue;
    repair_sums<kInput>(operands, strip, first_token + patch * kPatchTokens, slice.first,
                        slice.end(), stored);
  }
}

// The tile's patches are dealt to the cluster's blocks in turn.
inline int inbox_bytes(int rank) {
  return ceil_div(kTeamWarps * kPatches - rank, kClusterBlocks) * kClusterBlocks * kPatchBytes;
}

// Sums the slices and stores the tile. A strip's patches are dealt to the teams in turn.
inline void reduce_and_store(const Place& place, Shared base, const Writer& writer) {
  if (kTeams > 1) __syncthreads();
  if (kClusterBlocks > 1) cluster_wait();
  const Shared lane_base = base + lane_index() * sizeof(float4);
  const Shared partials = lane_base + memory::kRooms + place.warp_in_team * memory::kRoomBytes;
  const Shared barrier = base + memory::kInboxBarrier;
  auto for_own_patches = [&](auto action) {
#pragma unroll
    for (int i = 0; i < ceil_div(kPatches, kTeams); ++i) {
      const int patch = i * kTeams + place.team;
      const u32 number = patch * kTeamWarps + place.warp_in_team;
      const Shared inbox =
          lane_base + memory::kInbox + number / kClusterBlocks * kClusterBlocks * kPatchBytes;
      if (kPatches % kTeams == 0 || patch < kPatches) action(patch, number % kClusterBlocks, inbox);
    }
  };
  for_own_patches([&](int patch, int owner, Shared inbox) {
    const float4 sum =
        sum_patches<kTeams>(partials + patch * kPatchBytes, kTeamWarps * memory::kRoomBytes);
    if (kClusterBlocks > 1) {
      send_to_block(owner, inbox + place.rank * kPatchBytes, sum, barrier);
    } else {
      writer.store(patch, sum);
    }
  });
  if (kClusterBlocks == 1) return;
  for_own_patches([&](int patch, int owner, Shared inbox) {
    if (owner != place.rank) return;
    await_phase(barrier, 0);
    writer.store(patch, sum_patches<kClusterBlocks>(inbox, kPatchBytes));
  });
}

extern "C" __global__ void __maxnreg__(MAX_REGISTERS)
    gemm_sliced(const __grid_constant__ Operands operands) {
  extern __shared__ __align__(kSwizzleAtomBytes) u8 shared_memory[];
  const Shared base = shared_address(shared_memory);
  const Place place;
  if (place.first_token >= operands.x.tokens) return;  // the last band may be short

  const Strip strip(operands.weights, place.strip);
  const Shared stages = base + place.team * memory::kTeamStagesBytes;
  const Shared room = base + memory::kRooms + place.warp * memory::kRoomBytes;
  if (PREFETCH_CHUNKS > 0 && place.token_tile == 0 && elect_one()) {
    const u32 chunks = min(place.slice.size, PREFETCH_CHUNKS);
    strip.prefetch(place.slice.first, chunks, kFused && kRounds == 1 ? chunks : place.slice.size);
  }
  Stream weights(strip, place.slice, room,
                 base + memory::kScales + place.warp * Stream::kScalesBytes);
  u32 end_token = operands.x.tokens;
  if (kLiveTokens < kTokens) end_token = min(end_token, place.first_token + kLiveTokens);
  Writer writer(operands, place.strip, place.first_token, end_token);

  auto set_up = [&] {
    const Shared inbox_barrier = base + memory::kInboxBarrier;
    fill_tables<kThreads>(base + memory::kTables, place.warp);
    if (kClusterBlocks > 1) {
      if (threadIdx.x == 0) {
        init_barrier(inbox_barrier, 1);
        fence_barrier_init();
      }
      __syncwarp();
      cluster_arrive();
    }
    __syncthreads();
    if (kClusterBlocks > 1 && threadIdx.x == 0) {
      arrive_expecting(inbox_barrier, inbox_bytes(place.rank));
    }
  };

  float4 sums[kPatches] = {};
  if constexpr (kFused) {
    Fused tiles(operands, place.first_token, place.slice, stages);
    tiles.prefetch();
    set_up();
    await_predecessor();
    release_successor();
    tiles.load();
    weights.start();
    writer.load_bias();
    tiles.write();
    weights.find_tops(base + memory::kTables);
    auto publish_tiles = [&] {
      fence_async_proxy();
      sync_threads(1 + place.team, kTeamThreads);
    };
    multiply(tiles, weights, place, publish_tiles, sums);
    if constexpr (kLiveTokens < kTokens) keep_tokens(sums[0], end_token - place.first_token);
  } else {
    const Staged tiles(operands, place.token_tile, place.slice, stages,
                       base + memory::kTileBarriers + place.team * Staged::kBarriersBytes,
                       place.warp_in_team == 0);
    tiles.init_barriers();
    set_up();
    // stage_rows releases us after its own wait, which makes the weights safe to read already.
    // stage_tiles does so before.
    constexpr bool kEarlyWeights = kSharedFactors;
    if (kEarlyWeights) weights.start(), weights.find_tops(base + memory::kTables);
    await_predecessor();
    release_successor();
    if (!kEarlyWeights) weights.start();
    tiles.start();
    writer.load_bias();
    if (!kEarlyWeights) weights.find_tops(base + memory::kTables);
    multiply(tiles, weights, place, [] {}, sums);
    // Once all chunks have been acquired, no copy is under way.
    if constexpr (kSharedFactors) Factors<kTokens>(tiles.factors(0, 0)).apply(sums);
  }

  const Shared partials = room + lane_index() * sizeof(float4);
  const bool is_spoilt = restore(sums, weights.widening());
#pragma unroll
  for (int i = 0; i < kPatches; ++i) shared_at<float4>(partials + i * kPatchBytes) = sums[i];
  if (__builtin_expect(is_spoilt, false)) {
    repair(operands, place.strip, place.first_token, place.slice, partials);
  }
  reduce_and_store(place, base, writer);
}
