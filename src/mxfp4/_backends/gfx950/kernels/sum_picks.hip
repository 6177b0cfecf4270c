// Adds up each token's picks, weighted, in a fixed order. x has a float32 row for each pick.
#include "output.hpp"
#include "picks.hpp"

constexpr u32 kThreads = THREADS, kColumns = ceil_div(kRowFloat4s, kThreads);
constexpr u32 kPicksInFlight = 4;

DEVICE void run(const Operands operands) {
  const Picks& picks = operands.picks;
  const auto* weights = reinterpret_cast<const Element<Type::ROUTING>*>(picks.routing_weights);
  const u32 token = workgroup_index() / kColumns;
  const u32 float4 = workgroup_index() % kColumns * kThreads + thread_index();

  Floats4 total = {};
  for (u32 first = 0; first < picks.top_k; first += kPicksInFlight) {
    Floats4 parts[kPicksInFlight];
    float shares[kPicksInFlight];
    bool is_kept[kPicksInFlight];
#pragma unroll
    for (u32 i = 0; i < kPicksInFlight; ++i) {
      const u32 pick = token * picks.top_k + min(first + i, picks.top_k - 1);
      const u32 bytes = first + i < picks.top_k ? operands.x.row_bytes : 0;
      const Buffer row(operands.x.values + u64(pick) * operands.x.row_bytes, bytes);
      parts[i] = bit_cast<Floats4>(row.words4(float4 * sizeof(Floats4)));
      shares[i] = weights[pick];
      is_kept[i] = (uniform_expert_of(picks, pick) != kSkipped) & (bytes != 0);
    }
    keep_order();
    // A skipped pick's row was never written, and its weight may be NaN.
#pragma unroll
    for (u32 i = 0; i < kPicksInFlight; ++i) {
      total += (is_kept[i] ? parts[i] : Floats4{}) * (is_kept[i] ? shares[i] : 0);
    }
  }
  store_output(operands, token, float4 * kLaneFeatures, total);
}

KERNEL(sum_picks, kThreads)
