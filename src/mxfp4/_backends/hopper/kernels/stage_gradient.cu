// Writes a gradient as backward.cuh draws it. A CTA takes four steps of one group, and a warp some
// of its rows.
#include "activations/activations.cuh"
#include "backward/backward.cuh"

constexpr int kWarps = THREADS / kWarpSize;
constexpr int kWarpRows = kMostGroupRows / kWarps;

inline Vector read_vector(const u8* row, u32 first, u32 features) {
  float values[kVectorValues] = {};
  if (HAS_WHOLE_VECTORS) {
    if (first < features) load_floats<Type::INPUT>(row + first * value_bytes(Type::INPUT), values);
  } else {
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) {
      if (first + i < features) values[i] = load_float<Type::INPUT>(row, first + i);
    }
  }
  Vector vector;
#pragma unroll
  for (int i = 0; i < kVectorValues; i += 2) {
    vector.pairs[i / 2] = round_to_bf16(values[i], values[i + 1]);
  }
  return vector;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    stage_gradient(const __grid_constant__ BackwardOperands call) {
  const u32 first_feature = (blockIdx.y * kWarpSize + lane_index()) * kVectorValues;
  const u32 step = first_feature / kStepFeatures, warp = threadIdx.x / kWarpSize;
  await_predecessor();
  release_successor();
  const Group group = call.group(blockIdx.x);
  if (warp >= group.rows() || step >= call.steps()) return;

  // With no branch between them, all the loads are in flight at once.
  Vector vectors[kWarpRows];
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) {
    const u32 row = warp + i * kWarps;
    const u64 source = call.unsorted(group.first_row + (row < group.rows() ? row : warp));
    vectors[i] = read_vector(call.gradient + source * call.features * value_bytes(Type::INPUT),
                             first_feature, call.features);
  }
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) {
    const u32 row = warp + i * kWarps;
    if (row >= group.rows()) break;
    const Pair* pairs = vectors[i].pairs;
    uint4* slots = reinterpret_cast<uint4*>(call.staged_row(step, group.first_row + row));
    slots[(lane_index() ^ row) % kSubtileSlots] = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
}
