// gemm_persistent's ring in shared memory, and the producer warps that fill it. A stage holds one
// chunk of everything that a tile of the output needs:
//
//     | activation tile | strip 0 | strip 1 | ... | scale tile of strips 0 and 1 | ...
//
// A transaction barrier says that a stage is full, and a named barrier that it is empty.
#pragma once

#include "widen.cuh"

template <int kTokens, int kTileStrips, int kStages>
class StageRing {
  static constexpr int kCodes = padded_tile_bytes(kTokens);
  static constexpr int kScales = kCodes + kTileStrips * kStripChunkBytes;
  static constexpr int kStageBytes =
      round_up(kScales + kTileStrips / 2 * kScaleTileBytes, kSwizzleAtomBytes);

 public:
  static constexpr int kStagesBytes = kStages * kStageBytes;
  static constexpr int kBytes = kStagesBytes + kStages * kBarrierBytes;
  static constexpr int kWeightWarps = 2;
  static constexpr int kFirstNamedBarrier = 1;  // 0 is __syncthreads()
  static constexpr int kNextNamedBarrier = kFirstNamedBarrier + kStages;
  static_assert(kNextNamedBarrier < kNamedBarriers);

  explicit StageRing(Shared base) : base_(base) {}

  // Warp 0 calls this.
  void init_barriers() const {
    if (lane_index() < kStages) {
      init_barrier(full(lane_index()), kWeightWarps * kWarpSize + 1);
      fence_barrier_init();
    }
    __syncwarp();
  }

  // Every tile starts at stage 0, so that an unrolled round of stages has constant addresses.
  struct Position {
    int round, stage;

    u32 chunk() const { return round * kStages + stage; }
    Position next() const { return {round + (stage + 1) / kStages, (stage + 1) % kStages}; }
  };

  void finish_tile() { ++tiles_done_; }

  // ---- For consumers ----

  Shared tile(u32 stage) const { return base_ + stage * kStageBytes; }
  void await_full(Position at) const { await_phase(full(at.stage), parity(at)); }
  void release(u32 stage) const { arrive_threads(kFirstNamedBarrier + stage, kEmptyThreads); }

  // Where a lane's weights lie in stage 0.
  struct Reader {
    Shared codes[2], scales;
  };

  Reader reader(u32 strip_in_tile) const {
    const Shared codes =
        base_ + kCodes + strip_in_tile * kStripChunkBytes + StagedStrip::read_offset();
    const Shared scales = base_ + kScales + strip_in_tile / 2 * kScaleTileBytes;
    return {{codes, codes ^ kBlockBytes}, scales + Strip::share_offset()};
  }

  static WeightChunk weights(const Reader& reader, Position at, const Strip& strip,
                             const Widening& widening) {
    const u32 offset = at.stage * kStageBytes;
    const Pair scales = strip.scales_of(shared_at<uint2>(reader.scales + offset), at.chunk());
    WeightChunk result;
    widening.prepare<2>(result, scales);
#pragma unroll
    for (int i = 0; i < 2; ++i) result.codes[i] = shared_at<uint4>(reader.codes[i] + offset);
    return result;
  }

  // ---- For producers ----

  void await_empty(u32 stage) const { sync_threads(kFirstNamedBarrier + stage, kEmptyThreads); }

  // Meets the consumers' last releases.
  void drain() const {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) await_empty(stage);
  }

  void copy_activations(const u8* tiles, u32 chunks) const {
    for_each_position(chunks, [&](Position at) {
      // Every chunk has the same factors, and the consumers read the last one's.
      const bool last = at.chunk() == chunks - 1;
      const u32 bytes = last ? tile_bytes(kTokens) : kPanels * panel_bytes(kTokens);
      await_empty(at.stage);
      if (elect_one()) {
        arrive_expecting(full(at.stage), bytes);
        copy_bulk(tile(at.stage), tiles, bytes, full(at.stage));
      }
      __syncwarp();
      tiles += tile_bytes(kTokens);
    });
  }

  // Strips beyond the last are filled with zeros.
  void copy_weights(const Weights& weights, u32 tile_strip, u32 weight_warp, u32 first_chunk,
                    u32 chunks) const {
    constexpr int kOwnStrips = kTileStrips / kWeightWarps;
    constexpr int kTileLanes = kScaleTileBytes / kBlockBytes;
    static_assert(kOwnStrips / 2 * kTileLanes == kWarpSize, "a warp copies its scales at once");
    constexpr bool kRagged = kStrips % kTileStrips != 0;
    const u32 own = weight_warp * kOwnStrips, first = tile_strip + own;
    const u32 own_scales = lane_index() / kTileLanes * 2;
    const u8* codes =
        weights.codes + strip_codes_offset(kBlocks, first) + lane_index() * kBlockBytes;
    const u8* scales = weights.scales + strip_scales_offset(kBlocks, first + own_scales) +
                       lane_index() % kTileLanes * kBlockBytes;
    const u32 codes_to = kCodes + own * kStripChunkBytes + StagedStrip::write_offset();
    const u32 scales_to = kScales + own / 2 * kScaleTileBytes + lane_index() * kBlockBytes;
    codes += first_chunk * kStripChunkBytes;
    scales += first_chunk / kScaleTileChunks * kScaleTileBytes;
    for_each_position(chunks, [&](Position at) {
      const u32 chunk = at.chunk();
      await_empty(at.stage);
#pragma unroll
      for (int i = 0; i < kOwnStrips; ++i) {
        StagedStrip::copy(tile(at.stage) + codes_to, i * kStripChunkBytes,
                          codes + strip_codes_offset(kBlocks, i), chunk,
                          !kRagged || first + i < kStrips);
      }
      copy_async_or_zero(tile(at.stage) + scales_to, scales,
                         !kRagged || first + own_scales < kStrips);
      arrive_after_copies(full(at.stage));
      codes += kStripChunkBytes, scales += chunk % kScaleTileChunks * kScaleTileBytes;
    });
  }

 private:
  static constexpr int kEmptyThreads = (kTileStrips + kWeightWarps + 1) * kWarpSize;

  Shared full(u32 stage) const { return base_ + kStagesBytes + stage * kBarrierBytes; }

  // Only a block's last tile may be split, so those done were whole.
  u32 parity(Position at) const {
    const u32 uses_in_a_tile = kChunks / kStages + (at.stage < kChunks % kStages);
    return (tiles_done_ * uses_in_a_tile + at.round) % 2;
  }

  template <typename Action>
  static void for_each_position(u32 chunks, Action action) {
#pragma unroll 1
    for (u32 chunk = 0; chunk < chunks; ++chunk)
      action(Position{int(chunk / kStages), int(chunk % kStages)});
  }

  Shared base_;
  u32 tiles_done_ = 0;
};
