// The experts' products for a few tokens, with no sort. split_k.cuh draws a cluster's work.
//
// The grid is (slots * cluster size, feature tiles, tokens), and a cluster multiplies one token by
// the expert in one slot. In the second (down) product, the sum over a token's slots is just a
// longer K: one cluster takes them all, and weights each split's sums before they are added.
#include "epilogue/gate.cuh"
#include "experts/routing.cuh"
#include "split_k/slot.cuh"
#include "split_k/split_k.cuh"

constexpr bool kGated = GATED, kSumsPicks = SUMS_PICKS;
static_assert(kFused && kLiveTokens == 1 && (kSumsPicks || kSummedProducts == 1));
static_assert(kSumsPicks || !kSharesSlots || kClusterCtas == 1, "a cluster adds up only once");

inline void prefetch_weights(const WarpTile& warp_tile, KSplit split) {
  if (PREFETCH_K_BLOCKS > 0 && elect_one()) {
    warp_tile.prefetch(split.first, min(split.size, PREFETCH_K_BLOCKS), split.size);
  }
}

// Leaves the sums for one row of x in the warp's buffer.
inline void multiply_row(const Operands& operands, const WarpWork& work, u32 row, Shared base,
                         const Fused& tiles, Stream& weights) {
  float4 sums[kFragments] = {};
  multiply(tiles.made(), weights, work, [&] { work.publish_tiles(); }, sums);
  keep_tokens(sums[0], min(operands.x.tokens - row, 1));
  write_partials(operands, work, row, base, weights, sums);
}

inline void multiply_picks(const PickOperands& call, const WarpWork& work, Shared base) {
  const u32 token = blockIdx.z;
  Fused tiles(call.all, token, work.split, work.stages(base));
  tiles.prefetch();
  prefetch_to_l2(call.routing.ids + token * call.routing.top_k * call.routing.id_words);
  set_up(work, base);
  await_predecessor();
  release_successor();
  Slot slot(call.routing, token, blockIdx.x / kClusterCtas);
#pragma unroll 1
  for (bool is_first = true; slot.expert != kSkipped; is_first = false, slot.advance()) {
    const Operands operands = of_expert(call.all, slot.expert);
    const WarpTile warp_tile(operands.weights, work.warp_tile);
    Stream weights(warp_tile, work.split, work.buffer(base), work.scales(base));
    if (is_first) tiles.load();
    if (!is_first) __syncthreads();  // the last pick's sums lie where the weights go
    weights.start();
    auto finish = [&](auto epilogue) {
      epilogue.load_bias();
      if (is_first) tiles.write();
      weights.find_max_scales(base + memory::kTables);
      multiply_row(operands, work, token, base, tiles, weights);
      reduce_and_store(work, base, epilogue);
    };
    if constexpr (kGated) {
      finish(GateEpilogue<false>(operands, work.warp_tile, slot.pick, slot.pick + 1));
    } else {
      finish(
          Epilogue<Type::OUTPUT, Type::BIAS>(operands, work.warp_tile, slot.pick, slot.pick + 1));
    }
  }
}

// The first product lets this one launch only after its own wait. So the routing and the weights
// are safe to read while it still runs.
inline void sum_picks(const PickOperands& call, const WarpWork& work, Shared base) {
  const u32 token = blockIdx.z;
  Slot slot(call.routing, token, work.product());
  set_up(work, base);
  if (slot.expert == kSkipped) await_predecessor(), release_successor();
  float4 &partial = shared_at<float4>(work.partials(base)), total = {};
#pragma unroll 1
  for (bool is_first = true; slot.expert != kSkipped; is_first = false, slot.advance()) {
    const Operands operands = of_expert(call.all, slot.expert);
    const WarpTile warp_tile(operands.weights, work.warp_tile);
    Stream weights(warp_tile, work.split, work.buffer(base), work.scales(base));
    Fused tiles(operands, slot.pick, work.split, work.stages(base));
    Epilogue<Type::OUTPUT, Type::BIAS> bias(operands, work.warp_tile, token);
    if (!is_first) work.publish_tiles();  // every warp has then done with the last pick's
    weights.start();
    prefetch_weights(warp_tile, work.split);
    bias.load_bias();
    const float routing_weight = call.routing.weight(slot.pick);
    weights.find_max_scales(base + memory::kTables);
    if (is_first) await_predecessor(), release_successor();
    tiles.load();
    tiles.write();
    multiply_row(operands, work, slot.pick, base, tiles, weights);

    float4 sums = partial;
    if (work.split.first == 0) bias.add_bias(sums);
    add_scaled(total, sums, routing_weight);
  }
  partial = total;
  reduce_and_store(work, base,
                   Epilogue<Type::OUTPUT, Type::kNone>(call.all, work.warp_tile, token, token + 1));
}

extern "C" __global__ void __maxnreg__(MAX_REGISTERS)
    experts_split_k(const __grid_constant__ PickOperands call) {
  extern __shared__ __align__(kSwizzleAtomBytes) u8 shared_memory[];
  if constexpr (kSumsPicks) {
    sum_picks(call, WarpWork(), shared_address(shared_memory));
  } else {
    multiply_picks(call, WarpWork(), shared_address(shared_memory));
  }
}
