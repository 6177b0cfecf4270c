// One warp zeroes hand_over.cuh's counts, for the gemm_persistent that follows.
#include "persistent/hand_over.cuh"

extern "C" __global__ void clear_counts(const __grid_constant__ Operands operands) {
  // The GEMM may so start as early as it would have with no kernel in between.
  release_successor();
  const HandOver hand_over(operands, operands.staging.tile_tokens, STREAM_CTAS);
  await_predecessor();
  for (u32 cta = lane_index(); cta < STREAM_CTAS; cta += kWarpSize) *hand_over.count(cta) = 0;
}
