// The two ways that activation tiles reach gemm_sliced's shared memory. A source serves one team:
// the warps that share a slice of K. They name a chunk both by its index in the slice and by its
// round and stage, and each source uses what suits it.
#pragma once

#include "activations.cuh"
#include "scratch.cuh"

// The team makes its whole slice's tiles itself, and keeps them all:
//
//     | panels of chunk 0 | of chunk 1 | ... | factors of chunk 0 | of chunk 1 | ...
//
// Only a tile's first kLiveTokens are written. The others give sums that mean nothing.
template <Type kInput, typename SliceType, int kTokens, int kLiveTokens, int kTeamThreads>
class FusedTiles {
 public:
  static constexpr int kBytes =
      round_up(SliceType::kLongest * tile_bytes(kTokens), kSwizzleAtomBytes);

  FusedTiles(const Operands& operands, u32 first_token, SliceType slice, Shared stages)
      : rule_carry_(operands.x.rule_carry), stages_(stages) {
    const u32 end_block = min(kBlocks, slice.end() * kChunkBlocks);
#pragma unroll
    for (int trip = 0; trip < kTrips; ++trip) {
      const Task t = task(trip);
      readers_[trip] = {operands.x, kBlocks, first_token + t.token,
                        (slice.first + t.chunk) * kChunkPieces + t.piece, end_block};
    }
  }

  void prefetch() const {
#pragma unroll
    for (int trip = 0; trip < kTrips; ++trip) readers_[trip].prefetch();
  }

  void load() {
#pragma unroll
    for (int trip = 0; trip < kTrips; ++trip) readers_[trip].read(pieces_[trip]);
  }

  void write() const {
#pragma unroll
    for (int trip = 0; trip < kTrips; ++trip) {
      const Task t = task(trip);
      const bool is_partial = (trip + 1) * kTeamThreads > kTasks;
      const bool is_idle = is_partial && t.chunk >= kSliceChunks;
      if (is_partial && (kTasks % kWarpSize ? __all_sync(kAllLanes, is_idle) : is_idle)) break;
      u32 slots[kPieceSlots * kLanePieces];
      const float factor = to_slots(pieces_[trip], rule_carry_, slots);
      if (is_idle) break;
      const Shared tile = panels(t.chunk);
#pragma unroll
      for (int slot = 0; slot < kPieceSlots * kLanePieces; ++slot) {
        shared_at<u32>(tile + (piece_offset<kTokens>(t.token, t.piece) ^ slot * kSlotBytes)) =
            slots[slot];
      }
      if (kQuantizes && t.piece == 0) {
        shared_at<float>(factors(t.chunk, 0) + factor_offset<kTokens>(t.token)) = factor;
      }
    }
  }

  Shared acquire(int index, int, int) const { return panels(index); }
  Shared factors(int index, int) const {
    return panels(kSliceChunks) + index * kTokens * sizeof(float);
  }
  void release(int, int) const {}

 private:
  static constexpr int kSliceChunks = SliceType::kLongest;
  // Lanes take as much of a block as still leaves work for the whole team: that saves shuffles.
  static constexpr int kPieces = kSliceChunks * kLiveTokens * kChunkPieces;
  static constexpr int kLanePieces = kPieces > kTeamThreads ? 2 : 1;
  static constexpr int kChunkLanes = kChunkPieces / kLanePieces;
  static constexpr int kTasks = kPieces / kLanePieces;
  static constexpr int kTrips = ceil_div(kTasks, kTeamThreads);

  struct Task {
    u32 chunk, token, piece;
  };

  static Task task(int trip) {
    const u32 thread = threadIdx.x % kTeamThreads;
    constexpr int kChunkTasks = kChunkLanes * kLiveTokens;
    // Where a trip is whole chunks, spelling that out lets trips share their addresses.
    const u32 whole_chunks = kTeamThreads % kChunkTasks ? 0 : trip * kTeamThreads / kChunkTasks;
    const u32 index = thread + (kTeamThreads % kChunkTasks ? trip * kTeamThreads : 0);
    return {whole_chunks + index / kChunkTasks, index / kChunkLanes % kLiveTokens,
            thread % kChunkLanes * kLanePieces};
  }

  Shared panels(int index) const { return stages_ + index * kPanels * panel_bytes(kTokens); }

  Pair rule_carry_;
  Shared stages_;
  PieceReader<kTileInput<kInput, kQuantizes>> readers_[kTrips];
  Piece pieces_[kTrips][kLanePieces];
};

// Another kernel has written the tiles, and the team's first warp copies them in through a ring.
// Chunk number round * kStages + stage of the slice passes through that stage.
template <typename SliceType, int kTokens, int kStages, int kTeamThreads>
class StagedTiles {
 public:
  static constexpr int kBytes = kStages * padded_tile_bytes(kTokens);
  static constexpr int kBarriersBytes = 2 * kStages * kBarrierBytes;

  StagedTiles(const Operands& operands, u32 token_tile, SliceType slice, Shared stages,
              Shared barriers, bool leads)
      : source_(staged_tile<kTokens>(operands, token_tile, slice.first)),
        slice_(slice),
        stages_(stages),
        barriers_(barriers),
        leads_(leads) {}

  void init_barriers() const {
    if (leads_ && lane_index() < kStages) {
      init_barrier(full(lane_index()), 1);
      init_barrier(empty(lane_index()), kTeamThreads);
      fence_barrier_init();
    }
  }

  void start() const {
    if (leads_ && elect_one()) {
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) {
        if (slice_.has(stage)) fetch(0, stage);
      }
    }
    __syncwarp();
  }

  Shared acquire(int, int round, int stage) const {
    await_phase(full(stage), round & 1);
    return address(stage);
  }

  Shared factors(int, int stage) const { return address(stage) + panel_bytes(kTokens); }

  void release(int round, int stage) const {
    // Every lane arrives for itself, since every lane has read factors.
    if (is_refilled(round, stage)) arrive(empty(stage));
    // The leader refills the stage before this one, which the other warps have most likely left.
    if (stage == 0) round -= 1;
    stage = (stage + kStages - 1) % kStages;
    if (round >= 0 && is_refilled(round, stage) && leads_) {
      await_phase(empty(stage), round & 1);
      if (elect_one()) fetch(round + 1, stage);
      __syncwarp();
    }
  }

 private:
  static constexpr int kTileBytes = tile_bytes(kTokens);

  Shared address(int stage) const { return stages_ + stage * padded_tile_bytes(kTokens); }
  Shared full(int stage) const { return barriers_ + stage * kBarrierBytes; }
  Shared empty(int stage) const { return full(kStages + stage); }
  bool is_refilled(int round, int stage) const { return slice_.has((round + 1) * kStages + stage); }

  void fetch(int round, int stage) const {
    const u8* from = source_ + i64(round * kStages + stage) * kTileBytes;
    arrive_expecting(full(stage), kTileBytes);
    copy_bulk(address(stage), from, kTileBytes, full(stage));
  }

  const u8* source_;
  SliceType slice_;
  Shared stages_, barriers_;
  bool leads_;
};
