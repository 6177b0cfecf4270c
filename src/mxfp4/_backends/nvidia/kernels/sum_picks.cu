// Sums each token's picks in float32 with their routing weights, in the picks' order. It reads some
// columns of the last product's output, 16 bytes to a lane.
#include "epilogue/columns.cuh"
#include "experts/routing.cuh"

constexpr int kLaneValues = sizeof(uint4) / value_bytes(Type::INPUT);
constexpr int kTokenLanes = FEATURES / kLaneValues;
constexpr int kInFlight = 4;
static_assert(kWarpSize % kTokenLanes == 0);

struct SumOperands {
  Routing routing;  // with no weights, each is 1
  const u32* row_of_pick;
  const uint4* columns;
  u8* out;
  u32 tokens, rows, first_column;
};

inline void add_weighted(float (&sums)[kLaneValues], uint4 term, u32 scale, float weight) {
  constexpr u32 kHighHalf = 0xFFFF0000;
  const u32 words[] = {term.x, term.y, term.z, term.w};
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    float value;
    if constexpr (Type::INPUT == Type::kFp32) {
      value = __uint_as_float(words[i]);
    } else if constexpr (Type::INPUT == Type::kBf16) {
      value = __uint_as_float(i % 2 ? words[i / 2] & kHighHalf : words[i / 2] << 16);
    } else {
      value = fp16_to_float(words[i / 2] >> i % 2 * 16) * fp32_power_of_two(scale);
    }
    sums[i] = fmaf(value, weight, sums[i]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    sum_picks(const __grid_constant__ SumOperands call) {
  const Routing& routing = call.routing;
  const u32 token = blockIdx.x * (THREADS / kTokenLanes) + threadIdx.x / kTokenLanes;
  const u32 lane = threadIdx.x % kTokenLanes;
  const u32 feature = (call.first_column + blockIdx.y) * FEATURES + lane * kLaneValues;
  const u64 rows_before = u64(blockIdx.y) * call.rows;
  const uint4* column = call.columns + rows_before * kTokenLanes + lane;
  const u8* column_scales = reinterpret_cast<const u8*>(call.columns) +
                            column_scales_offset(u64(gridDim.y) * call.rows) +
                            rows_before * kColumnRowScales + lane * kLaneValues / kWarpTileFeatures;

  float sums[kLaneValues] = {};
#pragma unroll 1
  for (u32 first = 0; first < routing.top_k; first += kTokenLanes) {
    // The product lets this kernel launch only once the routing is safe to read.
    const u32 count = min(routing.top_k - first, kTokenLanes);
    const u32 pick = token * routing.top_k + first + lane;
    const bool has_pick = token < call.tokens && lane < count;
    const u32 own_row = has_pick ? __ldcg(call.row_of_pick + pick) : kSkipped;
    const float own_weight = has_pick && routing.weights ? routing.weight(pick) : 1;
    await_predecessor();
    release_successor();
    // In expert parallelism most picks are skipped, so it goes from one kept pick to the next.
    u32 kept = __ballot_sync(kAllLanes, own_row != kSkipped) >> (lane_index() - lane);
    kept &= kAllLanes >> (kWarpSize - kTokenLanes);
#pragma unroll 1
    while (__any_sync(kAllLanes, kept)) {
      uint4 terms[kInFlight];
      u32 scales[kInFlight];
      float weights[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const u32 row = __shfl_sync(kAllLanes, own_row, __ffs(kept) - 1, kTokenLanes);
        const float weight = __shfl_sync(kAllLanes, own_weight, __ffs(kept) - 1, kTokenLanes);
        const bool counts = kept && feature < kFeatures;
        kept &= kept - 1;
        terms[i] = counts ? __ldcg(column + u64(row) * kTokenLanes) : uint4{};
        scales[i] = counts && Type::INPUT == Type::kFp16
                        ? __ldcg(column_scales + u64(row) * kColumnRowScales)
                        : 0;
        weights[i] = counts ? weight : 0;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) add_weighted(sums, terms[i], scales[i], weights[i]);
    }
  }
  if (token < call.tokens && feature < kFeatures) {
    store_floats<Type::OUTPUT>(call.out, u64(token) * kFeatures + feature, sums);
  }
}
