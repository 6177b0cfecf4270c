// The experts' products for up to 128 picks, with no launch to sort them. Every CTA groups them for
// itself (see pick_groups.cuh), and then takes its share of the tiles that really exist, splitting
// K as split_k.cuh draws. So skipped picks cost nothing, and a shared expert is read once.
//
// Group g has rows 8g to 8g + 7 of the gate's output, and of the columns that sum_picks adds up.
#include "epilogue/gate.cuh"
#include "split_k/pick_groups.cuh"
#include "split_k/split_k.cuh"

struct FewOperands {
  Operands all;
  Routing routing;
  u32* row_of_pick;
  u32 rows;
};

constexpr bool kIsSecond = !GATED;
constexpr int kTiles = ceil_div(kFeatures, FEATURES);
static_assert(kFused && kLiveTokens == kFragmentTokens && kClusterCtas == 1 && !kRescalesWeights);

using Groups = PickGroups<EXPERTS>;
constexpr int kGroupsOffset = round_up(SHARED_BYTES, alignof(Groups::Memory));
static_assert(kGroupsOffset + sizeof(Groups::Memory) <= ALL_SHARED_BYTES);

// What a tile's rows are read from.
struct GroupRows {
  const Activations& x;
  const u32* tokens;
  u32 first, count;

  u32 row_of(u32 row) const {
    return row >= count ? kSkipped : kIsSecond ? first + row : tokens[row];
  }
};

inline auto epilogue_of(const FewOperands& call, Operands& operands, u32 warp_tile, u32 first,
                        u32 end) {
  if constexpr (kIsSecond) {
    // The epilogue counts features from the weight's first, and not from the column's.
    const u64 column = warp_tile * kWarpTileFeatures / COLUMN_FEATURES;
    operands.out.values += column * (call.rows - 1) * (COLUMN_FEATURES * sizeof(float));
    return Epilogue<Type::kFp32, Type::BIAS, COLUMN_FEATURES>(operands, warp_tile, first, end);
  } else {
    return GateEpilogue<false>(operands, warp_tile, first, end);
  }
}

extern "C" __global__ void __maxnreg__(MAX_REGISTERS)
    experts_few(const __grid_constant__ FewOperands call) {
  extern __shared__ __align__(kSwizzleAtomBytes) u8 shared_memory[];
  const Shared base = shared_address(shared_memory);
  WarpWork work;
  Groups groups(*reinterpret_cast<Groups::Memory*>(shared_memory + kGroupsOffset));
  prefetch_to_l2(call.routing.ids +
                 min(threadIdx.x, call.routing.picks - 1) * call.routing.id_words);
  set_up(work, base);
  // The first product lets the second launch only after its own wait. So the second may read the
  // routing and its weights while the first still runs.
  if (!kIsSecond) await_predecessor(), release_successor();
  const u32 all_tiles = groups.make(call.routing) * kTiles;
  if (!kIsSecond && blockIdx.x == 0 && threadIdx.x < call.routing.picks && !groups.is_kept()) {
    call.row_of_pick[threadIdx.x] = kSkipped;
  }

  // A CTA's tiles are neighbours, so that most of them share their activations.
  const u32 first = blockIdx.x * all_tiles / gridDim.x;
  const u32 end = (blockIdx.x + 1) * all_tiles / gridDim.x;
#pragma unroll 1
  for (u32 index = first; index < end; ++index) {
    const Groups::Entry group = groups.group(index / kTiles);
    const u32 first_row = index / kTiles * kFragmentTokens;
    Operands operands = of_expert(call.all, uniform(group.expert));
    work.warp_tile = index % kTiles * kSplitWarps + work.warp_in_split;
    const WarpTile warp_tile(operands.weights, work.warp_tile);
    Stream weights(warp_tile, work.split, work.buffer(base), work.scales(base));
    weights.start();
    auto epilogue = epilogue_of(call, operands, work.warp_tile, first_row, first_row + group.rows);
    epilogue.load_bias();

    const bool is_new = index == first || index % kTiles == 0;
    const u32* tokens = !kIsSecond && is_new ? groups.tokens(group, call.routing.top_k) : nullptr;
    if (is_new) {
      Fused tiles(GroupRows{call.all.x, tokens, first_row, group.rows}, 0, work.split,
                  work.stages(base));
      if (kIsSecond) await_predecessor(), release_successor();
      tiles.load();
      tiles.write();
    }
    if (const u32 row = groups.own_row(group);
        !kIsSecond && index % kTiles == 0 && row != kSkipped) {
      call.row_of_pick[threadIdx.x] = first_row + row;
    }
    weights.find_max_scales(base + memory::kTables);

    float4 sums[kFragments] = {};
    multiply(Fused::Made{work.stages(base)}, weights, work, [&] { work.publish_tiles(); }, sums);
    write_partials(operands, work, first_row, base, weights, sums);
    reduce_and_store(work, base, epilogue);
    __syncthreads();
  }
  // This kernel's end must imply the first's.
  if (kIsSecond) await_predecessor();
}
