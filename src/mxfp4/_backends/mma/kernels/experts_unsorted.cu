// The experts' products for a few tokens, with no sort. The grid is (feature tiles, rows of
// output).
//
// In the first product a CTA multiplies one token by one pick's expert. In the second, the sum over
// a token's picks is just a longer K: teams take different picks, and weight their sums before they
// are added.
#include "epilogue/gate.cuh"
#include "experts/routing.cuh"
#include "tile/totals.cuh"

static_assert(kTokens == 1 && !kIsStaged);

inline void multiply_pick(const PickOperands& call, Warp warp, u32 pick) {
  const u32 expert = uniform(call.routing.expert(pick));
  if (expert == kSkipped) return;
  const Operands operands = of_expert(call.all, expert);
  Sums sums = {};
  const u32 token = pick / call.routing.top_k, first_warp_tile = warp.first_warp_tile(blockIdx.x);
  multiply(warp, operands, {token, 1, first_warp_tile, warp.team(), kNumKBlocks}, sums);
  Totals(warp, sums).store([&](u32 i) {
    const u32 warp_tile = first_warp_tile + i;
    if constexpr (GATED) {
      return GateEpilogue<false>(operands, warp_tile, pick, pick + 1);
    } else {
      return Epilogue<Type::OUTPUT, Type::BIAS>(operands, warp_tile, pick, pick + 1);
    }
  });
}

// There are at least top_k slots.
template <int kSlots>
inline void sum_picks(const PickOperands& call, Warp warp, u32 token) {
  static_assert(kTeams % kSlots == 0);
  const Routing& routing = call.routing;
  const u32 slot = warp.team() % kSlots, first_k_block = warp.team() / kSlots;
  const u32 pick = token * routing.top_k + slot, warp_tile = warp.first_warp_tile(blockIdx.x);
  const u32 expert = uniform(slot < routing.top_k ? routing.expert(pick) : kSkipped);
  Sums weighted = {};
  if (expert != kSkipped) {
    const Operands operands = of_expert(call.all, expert);
    const float routing_weight = routing.weight(pick);
    Sums sums = {};
#pragma unroll
    for (int i = 0; i < kWarpTiles && first_k_block == 0; ++i) {
      Epilogue<Type::OUTPUT, Type::BIAS> bias(operands, warp_tile + i, token);
      bias.load_bias();
      bias.add_bias(weighted[i][0]);
    }
    multiply<kTeams / kSlots>(warp, operands, {pick, 1, warp_tile, first_k_block, kNumKBlocks},
                              sums);
#pragma unroll
    for (int i = 0; i < kWarpTiles; ++i) {
      add_to(sums[i][0], weighted[i][0]);
      weighted[i][0] = {};
      add_scaled(weighted[i][0], sums[i][0], routing_weight);
    }
  }
  Totals(warp, weighted).store([&](u32 i) {
    return Epilogue<Type::OUTPUT, Type::kNone>(call.all, warp_tile + i, token, token + 1);
  });
}

extern "C" __global__ void __launch_bounds__(kThreads, CTAS_PER_SM)
    experts_unsorted(const __grid_constant__ PickOperands call) {
#if PICK_SLOTS
  sum_picks<PICK_SLOTS>(call, Warp(), blockIdx.y);
#else
  multiply_pick(call, Warp(), blockIdx.y);
#endif
}
