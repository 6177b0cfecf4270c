// A pick is one token's choice of one expert. These are a call's picks, as the router gave them and
// as stage_picks sorts them. Pick j of token t is number t * top_k + j. Sorted by expert, each pick
// that is not skipped gets a row:
//
//     rows:    | expert 0                   | expert 2    | expert 3 ...
//     groups:  | 0            | 1           | 2           | 3        ...
//
// A group is a run of one expert's rows that fits a tile.
#pragma once

#include "epilogue/epilogue.cuh"

constexpr u32 kSkipped = 0xFFFFFFFF;  // in place of an expert or a row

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

// The list of groups ends with empty ones.
struct alignas(8) Group {
  u32 first_row;
  Pair rows_and_expert;

  u32 rows() const { return u16(rows_and_expert); }
  u32 expert() const { return rows_and_expert >> 16; }
};

struct SortedPicks {
  u32* token_of_row;
  u32* row_of_pick;
  Group* groups;
  u32* stored_warp_tiles;  // for each group, how many the first product has stored
  u32 most_groups;
  // An expert's rows are divided evenly among its groups, in multiples of step_rows.
  u32 step_rows, most_group_rows;

  u32 token(u32 row) const { return __ldcg(token_of_row + row); }

  Group group(u32 number) const {
    if (number >= most_groups) return {};
    const uint2 words = __ldcg(reinterpret_cast<const uint2*>(groups) + number);
    return {words.x, words.y};
  }
};

// The operands of one expert's product, from those of all the experts.
inline Operands of_expert(Operands operands, u32 expert) {
  operands.weights.codes += warp_tile_codes_offset(kBlocks, expert * kNumWarpTiles);
  operands.weights.scales += warp_tile_scales_offset(kBlocks, expert * kNumWarpTiles);
  operands.out.bias += u64(expert) * kFeatures * value_bytes(Type::BIAS);
  return operands;
}
