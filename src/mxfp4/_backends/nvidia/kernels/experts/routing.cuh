// A pick is one token's choice of one expert, and pick j of token t is number t * top_k + j. These
// are a call's picks as the router gave them.
#pragma once

#include "epilogue/epilogue.cuh"
#include "experts/groups.cuh"

// Its types are not compiled in, so that one kernel serves them all.
struct Routing {
  const u32* ids;
  const u8* weights;
  u32 experts, picks, top_k;
  u32 id_words;  // 1 for int32 ids, and 2 for int64
  Type weight_type;

  u32 expert(u32 pick) const {
    const uint2 id = id_words == 1 ? uint2{__ldcg(ids + pick), 0}
                                   : __ldcg(reinterpret_cast<const uint2*>(ids) + pick);
    return id.x < experts && id.y == 0 ? id.x : kSkipped;
  }

  float weight(u32 pick) const {
    return weight_type == Type::kFp32   ? load_float<Type::kFp32>(weights, pick)
           : weight_type == Type::kFp16 ? load_float<Type::kFp16>(weights, pick)
                                        : load_float<Type::kBf16>(weights, pick);
  }
};

// For a product on picks that are not sorted.
struct PickOperands {
  Operands all;  // the weights and biases are those of all the experts
  Routing routing;
};

// The operands of one expert's product, from those of all the experts.
inline Operands of_expert(Operands operands, u32 expert) {
  operands.weights.codes += warp_tile_codes_offset(kBlocks, expert * kNumWarpTiles);
  operands.weights.scales += warp_tile_scales_offset(kBlocks, expert * kNumWarpTiles);
  operands.out.bias += u64(expert) * kFeatures * value_bytes(Type::BIAS);
  return operands;
}
