// Adds up the partial sums of gemm_fused.hip, in a fixed order. A lane has four outputs.
#include "output.hpp"

constexpr u32 kThreads = THREADS, kSplits = SPLITS;

KERNEL(kThreads) void sum_splits(const Operands operands) {
  fetch_together(operands);
  const u32 index = workgroup_index() * kThreads + thread_index();
  const u32 token = index / kRowFloat4s, feature = index % kRowFloat4s * kLaneFeatures;
  if (!in_output(operands, token, feature)) return;

  Floats4 parts[kSplits];
#pragma unroll
  for (u32 split = 0; split < kSplits; ++split) {
    parts[split] = partial_sum(operands, split, token, feature);
  }
  const Floats4 bias = bias_at(operands, feature);
  keep_order();
  Floats4 total = parts[0];
#pragma unroll
  for (u32 split = 1; split < kSplits; ++split) total += parts[split];
  store_output(operands, token, feature, total + bias);
}
