// Puts a few picks into groups, within one CTA. A group is up to a fragment of one expert's picks,
// and groups are numbered in the order of their first picks:
//
//     picks' experts   5 2 5 - 5 7 2        groups   0: picks 0 2 4   1: picks 1 6   2: pick 5
//
// Thread p looks after pick p, and the whole CTA must call each function.
#pragma once

#include "experts/routing.cuh"

template <u32 kExperts>
class PickGroups {
  static constexpr int kPickWarps = sizeof(uint4) / sizeof(u32);

 public:
  // `part` counts the expert's earlier groups.
  struct alignas(u32) Entry {
    u16 expert;
    u8 part, rows;
  };

  struct Memory {
    uint4 picks_of[kExperts];  // a bit for each
    uint4 entries_of_warp;
    Entry entries[kPickWarps][kWarpSize];
    u32 members[kFragmentTokens];
  };

  // A barrier must follow.
  explicit PickGroups(Memory& memory) : memory_(memory) {
    for (u32 e = threadIdx.x; e < kExperts; e += blockDim.x) memory.picks_of[e] = {};
  }

  // Returns how many groups there are.
  u32 make(const Routing& routing) {
    const u32 warp = threadIdx.x / kWarpSize, own_bit = 1u << lane_index();
    expert_ = threadIdx.x < routing.picks ? routing.expert(threadIdx.x) : kSkipped;
    if (is_kept()) atomicOr(&memory_.picks_of[expert_].x + warp, own_bit);
    __syncthreads();
    if (warp < kPickWarps) {
      const uint4 alike = is_kept() ? memory_.picks_of[expert_] : uint4{};
      const u32 words[] = {alike.x, alike.y, alike.z, alike.w};
      u32 total = 0;
#pragma unroll
      for (int i = 0; i < kPickWarps; ++i) {
        total += __popc(words[i]);
        rank_ += __popc(i < warp ? words[i] : i == warp ? words[i] & (own_bit - 1) : 0);
      }
      const bool leads = is_kept() && rank_ % kFragmentTokens == 0;
      const u32 leaders = __ballot_sync(kAllLanes, leads);
      if (leads) {
        memory_.entries[warp][__popc(leaders & (own_bit - 1))] = {
            u16(expert_), u8(rank_ / kFragmentTokens), u8(min(total - rank_, kFragmentTokens))};
      }
      if (lane_index() == 0) (&memory_.entries_of_warp.x)[warp] = __popc(leaders);
    }
    __syncthreads();
    const uint4 counts = memory_.entries_of_warp;
    return uniform(counts.x + counts.y + counts.z + counts.w);
  }

  Entry group(u32 number) const {
    const uint4 counts = memory_.entries_of_warp;
    u32 warp = 0;
    for (const u32 count : {counts.x, counts.y, counts.z}) {
      if (number < count) break;
      number -= count, ++warp;
    }
    return memory_.entries[warp][number];
  }

  bool is_kept() const { return expert_ != kSkipped; }

  // Where this thread's pick lies in the group, or kSkipped.
  u32 own_row(Entry group) const {
    const bool is_member = expert_ == group.expert && rank_ / kFragmentTokens == group.part;
    return is_member ? rank_ % kFragmentTokens : kSkipped;
  }

  // The tokens of the group's rows.
  const u32* tokens(Entry group, u32 top_k) const {
    if (const u32 row = own_row(group); row != kSkipped) memory_.members[row] = threadIdx.x / top_k;
    __syncthreads();
    return memory_.members;
  }

 private:
  Memory& memory_;
  u32 expert_, rank_ = 0;
};
