// The two ways that activation tiles reach gemm_split_k's shared memory. A source serves the warps
// of one split of K. They name a k-block both by its index in the split and by its round and stage
// (index = round * kStages + stage), and each source uses what suits it.
#pragma once

#include "activations/scratch.cuh"
#include "split_k/shared_squares.cuh"

// The split's warps make all its tiles themselves, from the input, and keep them in shared memory:
//
//     | subtiles of k-block 0 | of k-block 1 | ... | token scales of k-block 0 | of k-block 1 | ...
//
// Only a tile's first kLiveTokens are written. The sums of the others are garbage, and are never
// stored. With a norm, share_squares() and find_factors() come between load() and write(). Without
// the second, it applies only the gain.
template <typename SplitType, int kTokens, int kLiveTokens, int kSplitThreads>
class FusedTiles {
 public:
  static constexpr int kBytes =
      round_up(SplitType::kLongest * tile_bytes(kTokens), kSwizzleAtomBytes);

  template <typename SomeOperands>
  FusedTiles(const SomeOperands& operands, u32 first_token, SplitType split, Shared stages)
      : rule_carry_(operands.x.rule_carry), stages_(stages), split_(split) {
    const u32 end_block = min(kBlocks, split.end() * kBlocksPerKBlock);
#pragma unroll
    for (int iteration = 0; iteration < kIterations; ++iteration) {
      const Task t = task(iteration);
      const u32 token = operands.row_of(first_token + t.token);
      const u32 vector = (split.first + t.k_block) * kVectorsPerKBlock + t.vector;
      readers_[iteration] = {operands.x, token, vector, end_block};
      factors_[iteration] = 1;
    }
  }

  void prefetch() const {
#pragma unroll
    for (const auto& reader : readers_) reader.prefetch();
  }

  void load() {
#pragma unroll
    for (auto& reader : readers_) reader.load();
  }

  template <typename Squares>
  void share_squares(const Squares& squares) const {
#pragma unroll
    for (int iteration = 0; iteration < kIterations; ++iteration) {
      const Task t = task(iteration);
      squares.template share<kLanesPerKBlock>(t.token, split_.first + t.k_block,
                                              readers_[iteration].squares(),
                                              t.k_block < split_.size);
    }
  }

  // The whole CTA must call.
  template <typename Squares>
  void find_factors(const Squares& squares) {
    squares.await_all();
#pragma unroll
    for (int i = 0; i < kIterations; ++i) {
      factors_[i] = i > 0 && kKeepsToken ? factors_[0]
                                         : squares.template factor<kLanesPerKBlock>(task(i).token);
    }
  }

  void write() {
#pragma unroll
    for (int iteration = 0; iteration < kIterations; ++iteration) {
      const Task t = task(iteration);
      const bool is_partial = (iteration + 1) * kSplitThreads > kTasks;
      const bool is_idle = is_partial && t.k_block >= kSplitKBlocks;
      if (is_partial && (kTasks % kWarpSize ? __all_sync(kAllLanes, is_idle) : is_idle)) break;
      u32 slots[kVectorSlots * kLaneVectors];
      Vector vectors[kLaneVectors];
      readers_[iteration].finish(factors_[iteration], vectors);
      const float token_scale = to_slots(vectors, rule_carry_, slots);
      if (is_idle) break;
      const Shared tile = made().subtiles(t.k_block);
#pragma unroll
      for (int slot = 0; slot < kVectorSlots * kLaneVectors; ++slot) {
        shared_at<u32>(tile + (vector_offset(kTokens, t.token, t.vector) ^ slot * kSlotBytes)) =
            slots[slot];
      }
      if (kFp8Cores && t.vector == 0) {
        shared_at<float>(made().token_scales(t.k_block, 0) + token_scale_offset(kTokens, t.token)) =
            token_scale;
      }
    }
  }

  // The tiles as the main loop sees them. They stay until others are written.
  struct Made {
    Shared stages;

    Shared subtiles(int index) const { return stages + index * kSubtiles * subtile_bytes(kTokens); }
    Shared acquire(int index, int, int) const { return subtiles(index); }
    Shared token_scales(int index, int) const {
      return subtiles(SplitType::kLongest) + index * kTokens * sizeof(float);
    }
    void release(int, int) const {}
  };

  Made made() const { return {stages_}; }

 private:
  static constexpr int kSplitKBlocks = SplitType::kLongest;
  // A lane takes two vectors where one each would not cover the split: that saves warp shuffles.
  static constexpr int kVectors = kSplitKBlocks * kLiveTokens * kVectorsPerKBlock;
  static constexpr int kLaneVectors = kVectors > kSplitThreads ? 2 : 1;
  static constexpr int kLanesPerKBlock = kVectorsPerKBlock / kLaneVectors;
  static constexpr int kTasks = kVectors / kLaneVectors;
  static constexpr int kIterations = ceil_div(kTasks, kSplitThreads);

  static constexpr int kTasksPerKBlock = kLanesPerKBlock * kLiveTokens;
  // Whether an iteration covers whole k-blocks, so that a lane has the same token in each.
  static constexpr bool kKeepsToken = kSplitThreads % kTasksPerKBlock == 0;
  static constexpr bool kHoldsGain = kIterations * kLaneVectors <= 4;

  struct Task {
    u32 k_block, token, vector;
  };

  static Task task(int iteration) {
    const u32 thread = threadIdx.x % kSplitThreads;
    // Spelling that case out lets the compiler share address arithmetic between iterations.
    const u32 whole_k_blocks = kKeepsToken ? iteration * kSplitThreads / kTasksPerKBlock : 0;
    const u32 index = thread + (kKeepsToken ? 0 : iteration * kSplitThreads);
    return {whole_k_blocks + index / kTasksPerKBlock, index / kLanesPerKBlock % kLiveTokens,
            thread % kLanesPerKBlock * kLaneVectors};
  }

  Pair rule_carry_;
  Shared stages_;
  SplitType split_;
  PieceReader<kTileInput, kLaneVectors, kHoldsGain> readers_[kIterations];
  float factors_[kIterations];
};

// A staging kernel has written the tiles, and the split's first warp (the leader) copies them in
// through a ring. The split's k-block number round * kStages + stage passes through that stage.
// kLoadsScales says whether the main loop reads each stage's token scales.
template <typename SplitType, int kTokens, int kStages, int kSplitThreads, bool kLoadsScales>
class StagedTiles {
 public:
  static constexpr int kBytes = kStages * padded_tile_bytes(kTokens);
  static constexpr int kBarriersBytes = 2 * kStages * kBarrierBytes;

  StagedTiles(const Operands& operands, u32 token_tile, SplitType split, Shared stages,
              Shared barriers, bool is_leader)
      : source_(staged_tile(operands, kTokens, token_tile, split.first)),
        split_(split),
        stages_(stages),
        barriers_(barriers),
        is_leader_(is_leader) {
    pin(source_);
  }

  // The thread that starts the copies must initialise the barriers, or racecheck reports a hazard.
  void init_barriers() const {
    if (is_leader_ && elect_one()) {
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) {
        init_barrier(full(stage), 1);
        init_barrier(empty(stage), kSplitThreads);
      }
      fence_barrier_init();
    }
    __syncwarp();
  }

  // Fills a range of stages for the first time.
  void start(int first_stage, int end_stage) const {
    if (is_leader_ && elect_one()) {
#pragma unroll
      for (int stage = first_stage; stage < end_stage; ++stage) {
        if (split_.has(stage)) fetch(0, stage);
      }
    }
    __syncwarp();
  }

  Shared acquire(int, int round, int stage) const {
    await_phase(full(stage), round & 1);
    return address(stage);
  }

  Shared token_scales(int, int stage) const { return address(stage) + subtile_bytes(kTokens); }

  void release(int round, int stage) const {
    // Every lane arrives for itself, since every lane has read token scales from the stage.
    if (is_refilled(round, stage)) arrive(empty(stage));
    // The leader refills the stage before this one, which the other warps have most likely left.
    if (stage == 0) round -= 1;
    stage = (stage + kStages - 1) % kStages;
    if (round >= 0 && is_refilled(round, stage) && is_leader_) {
      await_phase(empty(stage), round & 1);
      // A warp's arrival on the mbarrier can overtake its loads from the stage. This fence keeps
      // the TMA copy from overwriting what they have yet to read.
      if (kLoadsScales) fence_async_proxy();
      if (elect_one()) fetch(round + 1, stage);
      __syncwarp();
    }
  }

 private:
  static constexpr int kTileBytes = tile_bytes(kTokens);

  Shared address(int stage) const { return stages_ + stage * padded_tile_bytes(kTokens); }
  Shared full(int stage) const { return barriers_ + stage * kBarrierBytes; }
  Shared empty(int stage) const { return full(kStages + stage); }
  bool is_refilled(int round, int stage) const { return split_.has((round + 1) * kStages + stage); }

  void fetch(int round, int stage) const {
    const u8* from = source_ + i64(round * kStages + stage) * kTileBytes;
    arrive_expecting(full(stage), kTileBytes);
    copy_bulk(address(stage), from, kTileBytes, full(stage));
  }

  const u8* source_;
  SplitType split_;
  Shared stages_, barriers_;
  bool is_leader_;
};
