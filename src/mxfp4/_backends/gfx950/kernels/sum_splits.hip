// Adds up the partial sums of gemm_fused.hip, in a fixed order. A lane has four outputs.
#include "output.hpp"

constexpr u32 kThreads = THREADS, kSplits = SPLITS;

DEVICE void run(const Operands operands) {
  const u32 index = workgroup_index() * kThreads + thread_index();
  const u32 token = index / kRowFloat4s, feature = index % kRowFloat4s * kLaneFeatures;
  if (token >= operands.x.tokens) return;

  Floats4 parts[kSplits];
#pragma unroll
  for (u32 split = 0; split < kSplits; ++split) {
    parts[split] = partial_sum(operands, split, token, feature);
  }
  const Floats4 bias = bias_at(operands, 0, feature);
  keep_order();
  Floats4 total = parts[0];
#pragma unroll
  for (u32 split = 1; split < kSplits; ++split) total += parts[split];
  store_output<true>(operands, token, feature, total + bias);
}

KERNEL(sum_splits, kThreads)
