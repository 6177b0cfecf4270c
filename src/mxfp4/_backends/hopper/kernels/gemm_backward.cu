// A staged gradient [rows, N] times the weight's values [N, K], dense or for experts, in bf16.
//
// There is a CTA for each SM. A tile is a group's rows by a *column* of eight MX blocks, over one
// split of N. One warp copies, running ahead into the next tile, and eight multiply, a block each.
//
//     stage:   | gradient: up to 128 rows | codes of 4 warp tiles | 2 scale tiles |
#include "backward/backward.cuh"
#include "backward/transposed_weights.cuh"
#include "format/rotation.cuh"

constexpr int kStages = STAGES;
constexpr int kStepChunks = kStepFeatures / kChunkFeatures;
constexpr int kStepWarpTiles = kStepFeatures / kWarpTileFeatures;
constexpr int kCodesOffset = subtile_bytes(kMostGroupRows);
constexpr int kScalesOffset = kCodesOffset + kStepWarpTiles * kWarpTileCodeBytes;
constexpr int kStageBytes =
    round_up(kScalesOffset + kStepChunks * kScaleTileBytes, kSwizzleAtomBytes);
static_assert(kStepChunks == 2);
static_assert(kStages * (kStageBytes + kBarrierBytes) <= SHARED_BYTES && kStages < kNamedBarriers);

constexpr int kConsumerWarps = kScaleTileBlocks;
constexpr int kThreads = (kWarpgroupWarps + kConsumerWarps) * kWarpSize;
constexpr int kProducerRegisters = 56, kConsumerRegisters = 224;
// A group takes the narrowest main loop that holds it. Narrower ones would wait for the weights.
constexpr int kLeastWidth = 32, kWidthStep = 16;

struct Tile {
  Group group;
  u32 first_block, split, first_step, end_step;

  Tile(const BackwardOperands& call, u32 index) {
    const u32 columns = ceil_div(call.blocks, kScaleTileBlocks);
    first_block = index % columns * kScaleTileBlocks;
    split = index / columns % call.splits;
    group = call.group(index / columns / call.splits);
    first_step = split * call.steps() / call.splits;
    end_step = (split + 1) * call.steps() / call.splits;
  }
};

// An mbarrier says that a stage is full, and a named barrier that it is free again.
class Ring {
 public:
  explicit Ring(Shared base) : base_(base) {}

  Shared stage() const { return base_ + index() * kStageBytes; }
  Shared full_barrier() const { return base_ + kStages * kStageBytes + index() * kBarrierBytes; }
  void advance() { ++count_; }

  void await_full() const { await_phase(full_barrier(), count_ / kStages % 2); }
  void release_last() const { arrive_threads(free_barrier(count_ - 1), kUsers); }
  void await_free() const {
    if (count_ >= kStages) sync_threads(free_barrier(count_), kUsers);
  }

 private:
  static constexpr int kUsers = (kConsumerWarps + 1) * kWarpSize;
  static int free_barrier(u32 count) { return 1 + count % kStages; }
  u32 index() const { return count_ % kStages; }

  Shared base_;
  u32 count_ = 0;
};

inline void produce(const BackwardOperands& call, Ring& ring, const Tile& tile) {
  const u32 warp_tiles = ceil_div(call.features, kWarpTileFeatures);
  const u32 row_bytes = subtile_bytes(tile.group.rows());
  const u32 code_bytes =
      min(call.blocks - tile.first_block, kScaleTileBlocks) * kWarpTileBlockBytes;
  const u8* codes = call.weights.codes + tile.first_block * kWarpTileBlockBytes;
  const u8* scales = call.weights.scales + tile.first_block / kScaleTileBlocks * kScaleTileBytes;
#pragma unroll 1
  for (u32 step = tile.first_step; step < tile.end_step; ++step, ring.advance()) {
    const u32 count = min(warp_tiles - step * kStepWarpTiles, kStepWarpTiles);
    const u32 first = tile.group.expert() * warp_tiles + step * kStepWarpTiles;
    const Shared stage = ring.stage(), full = ring.full_barrier();
    ring.await_free();
    fence_async_proxy();
    if (elect_one()) {
      arrive_expecting(full, row_bytes + count * code_bytes + ceil_div(count, 2) * kScaleTileBytes);
      copy_bulk(stage, call.staged_row(step, tile.group.first_row), row_bytes, full);
#pragma unroll
      for (int i = 0; i < kStepWarpTiles; ++i) {
        if (i >= count) break;
        copy_bulk(stage + kCodesOffset + i * kWarpTileCodeBytes,
                  codes + warp_tile_codes_offset(call.blocks, first + i), code_bytes, full);
        if (i % 2) continue;
        copy_bulk(stage + kScalesOffset + i / 2 * kScaleTileBytes,
                  scales + warp_tile_scales_offset(call.blocks, first + i), kScaleTileBytes, full);
      }
    }
    __syncwarp();
  }
}

constexpr int kFragments = kMostGroupRows / kFragmentTokens;
using Sums = float4[kLaneOutputs / 2][kFragments];

// With the narrowest main loop from kWidth up that holds the rows. Each chunk is dequantised while
// the last one's wgmmas run.
template <int kWidth = kLeastWidth>
__forceinline__ void multiply(const BackwardOperands& call, Ring& ring, const Tile& tile, u32 warp,
                              Sums& sums) {
  if constexpr (kWidth < kMostGroupRows) {
    if (uniform(tile.group.rows()) > kWidth) {
      return multiply<kWidth + kWidthStep>(call, ring, tile, warp, sums);
    }
  }
  using Used = float4[kWidth / kFragmentTokens];
  Used &low = reinterpret_cast<Used&>(sums[0]), &high = reinterpret_cast<Used&>(sums[1]);
  const TransposedWeights weights(warp);
  ChunkFragments fragments[kStepChunks];
  auto dequantize = [&](u32 step, int chunk) {
    weights.dequantize<IS_RAGGED>(ring.stage() + kCodesOffset + 2 * chunk * kWarpTileCodeBytes,
                                  ring.stage() + kScalesOffset + chunk * kScaleTileBytes,
                                  call.features - step * kStepFeatures - chunk * kChunkFeatures,
                                  fragments[chunk]);
  };
  auto issue = [&](int chunk) {
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u64 rows = swizzled_tile_descriptor(ring.stage(), (2 * chunk + i) * 2 * kSlotBytes);
      wgmma<Cores::kBf16>(low, fragments[chunk][i][0], rows, true);
      wgmma<Cores::kBf16>(high, fragments[chunk][i][1], rows, true);
    }
    wgmma_commit();
  };
  ring.await_full();
  dequantize(tile.first_step, 0);
#pragma unroll 1
  for (u32 step = tile.first_step; step < tile.end_step; ++step) {
    issue(0);
    dequantize(step, 1);
    issue(1);
    ring.advance();
    wgmma_await_all_but_one();
    if (step + 1 < tile.end_step) {
      ring.await_full();
      dequantize(step + 1, 0);
    }
    // With any in flight from one trip to the next, ptxas serialises them all.
    wgmma_await(low), wgmma_await(high);
    ring.release_last();
  }
}

__forceinline__ void consume(const BackwardOperands& call, Ring& ring, const Tile& tile, u32 warp) {
  // A lane looks up a few rows of the output, and the others ask it.
  u32 own_rows[kMostGroupRows / kWarpSize];
#pragma unroll
  for (int i = 0; i < kMostGroupRows / kWarpSize; ++i) {
    const u32 row = min(i * kWarpSize + lane_index(), tile.group.rows() - 1);
    own_rows[i] = call.unsorted(tile.group.first_row + row);
  }
  Sums sums = {};
  multiply(call, ring, tile, warp, sums);

  const u32 block = tile.first_block + warp, k = call.blocks * kBlockValues;
  const u64 first =
      u64(tile.split) * call.rows * k + block * kBlockValues + quad_index() * kLaneOutputs;
  const u32 rows = uniform(block < call.blocks ? tile.group.rows() : 0);
#pragma unroll
  for (int i = 0; i < 2 * kFragments; ++i) {
    const u32 first_row = i / 2 * kFragmentTokens, row = first_row + 2 * index_in_quad() + i % 2;
    if (first_row % kLeastWidth == 0 && first_row >= rows) break;
    const float4 low = sums[0][i / 2], high = sums[1][i / 2];
    float values[] = {i % 2 ? low.y : low.x, i % 2 ? low.w : low.z, i % 2 ? high.y : high.x,
                      i % 2 ? high.w : high.z};
    if (ROTATE) unrotate_block<4>(values);
    const u64 out_row = __shfl_sync(kAllLanes, own_rows[first_row / kWarpSize], row);
    if (row < rows) store_floats<Type::OUTPUT>(call.out, first + out_row * k, values);
  }
}

template <typename Work>
__forceinline__ void for_own_tiles(const BackwardOperands& call, Work work) {
#pragma unroll 1
  for (u32 index = blockIdx.x;; index += gridDim.x) {
    const Tile tile(call, index);
    if (uniform(tile.group.rows()) == 0) return;
    work(tile);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    gemm_backward(const __grid_constant__ BackwardOperands call) {
  extern __shared__ __align__(kSwizzleAtomBytes) u8 memory[];
  Ring ring(shared_address(memory));
  if (threadIdx.x == 0) {
    Ring each = ring;
    for (int i = 0; i < kStages; ++i, each.advance()) init_barrier(each.full_barrier(), 1);
    fence_barrier_init();
  }
  __syncthreads();
  await_predecessor();
  release_successor();
  const u32 warp = warp_index();
  if (warp < kWarpgroupWarps) {
    give_up_registers<kProducerRegisters>();
    if (warp > 0) return;
    for_own_tiles(call, [&](const Tile& tile) { produce(call, ring, tile); });
    // No barrier may be left with arrivals.
    for (int i = 0; i < kStages; ++i, ring.advance()) ring.await_free();
  } else {
    take_registers<kConsumerRegisters>();
    for_own_tiles(call,
                  [&](const Tile& tile) { consume(call, ring, tile, warp - kWarpgroupWarps); });
  }
}
