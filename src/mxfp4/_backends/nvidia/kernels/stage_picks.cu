// Prepares the input of a grouped product. The first CTAs sort the picks (the tokens' choices of
// expert), unless an earlier launch has. The others quantise or rearrange rows of x into staged
// rows (see gather.cuh and code_rows.cuh), with kRowWarps warps to a row. With no CTA that sorts,
// it serves a dense product too.
#include "activations/code_rows.cuh"
#include "activations/row_quantizer.cuh"
#include "activations/token_share.cuh"
#include "experts/gather.cuh"
#include "experts/sort.cuh"

constexpr int kThreads = THREADS;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kRowWarps = ROW_WARPS, kRowThreads = kRowWarps * kWarpSize;
using Share = TokenShare<kRowThreads>;
constexpr int kIterations = Share::kIterations;
static_assert(kWarps % kRowWarps == 0);

using Sort = PickSort<EXPERTS, kThreads>;

struct StagingOperands {
  Activations x;
  StagedRows staged;
  Routing routing;
  SortedPicks sorted;
  SparsePicks sparse;
  u32 sort_ctas;
};

__shared__ union {
  Sort::Memory sort;
  struct {
    alignas(kSwizzleAtomBytes) u8 buffers[kThreads / kRowLanes * kRowBytes];  // for store_rows()
    u32 of_warp[kWarps];
    float squares_of_warp[kWarps];
  };
} memory;

// The whole CTA must call.
inline u32 max_across_row(u32 value) {
  value = __reduce_max_sync(kAllLanes, value);
  if (kRowWarps == 1) return value;
  const u32 warp = threadIdx.x / kWarpSize;
  if (lane_index() == 0) memory.of_warp[warp] = value;
  __syncthreads();
  const u32 other = warp / kRowWarps * kRowWarps + lane_index() % kRowWarps;
  return __reduce_max_sync(kAllLanes, memory.of_warp[other]);
}

// `encode(iteration, slots)` fills in the words that a lane stores.
template <typename Encode>
inline void store_row(const StagingOperands& call, u32 row, Encode encode) {
  u8* staged = call.staged.values + u64(row) * kStagedRowBytes;
#pragma unroll
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    const u32 k_block = Share::first_vector(iteration) / kVectorsPerKBlock;
    const bool is_inside = row < call.x.tokens && k_block < kNumKBlocks;
    if (!__any_sync(kAllLanes, is_inside)) break;
    u32 slots[kStagedLaneSlots];
    encode(iteration, slots);
    store_rows(staged + k_block * kRowBytes, 1, 0, slots, shared_address(memory.buffers),
               is_inside);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    stage_picks(const __grid_constant__ StagingOperands call) {
  if (blockIdx.x < call.sort_ctas) {
    const Sort sort(call.routing, call.sorted, call.sparse, memory.sort);
    await_predecessor();
    release_successor();
    return sort.run();
  }
  const u32 row = (blockIdx.x - call.sort_ctas) * (kWarps / kRowWarps) + threadIdx.x / kRowThreads;
  Share share(call.x, row);
  await_predecessor();
  release_successor();

  Share::Pieces vectors;
  share.read(vectors, memory.squares_of_warp);
  const Pair rule_carry = call.x.rule_carry;
  if constexpr (kFp8Cores) {
    const RowQuantizer<kIterations> quantizer(vectors, rule_carry, max_across_row);
    store_row(call, row, [&](int i, auto& slots) { quantizer.encode(i, vectors[i], slots); });
    if (row < call.x.tokens && threadIdx.x % kRowThreads == 0) {
      call.staged.token_scales[row] = quantizer.token_scale();
    }
  } else if constexpr (kCores == Cores::kE2m1) {
    u8* staged = call.staged.values + u64(row) * kCodeRowBytes;
#pragma unroll
    for (int i = 0; i < kIterations; ++i) {
      const HalfBlock half(vectors[i], rule_carry);
      if (row < call.x.tokens) store_in_code_row(staged, Share::first_vector(i), half);
    }
  } else {
    store_row(call, row, [&](int i, auto& slots) { to_slots(vectors[i], rule_carry, slots); });
  }
}
