// A slot is experts_split_k's room for one of a token's picks. Usually each pick has its own. In
// expert parallelism most of those would be idle, so the kept picks take turns in a few:
//
//     the token's experts   7 . . 2 . . 5 .          slot 0: 7, then 5        slot 1: 2
#pragma once

#include "experts/routing.cuh"

constexpr int kSharedSlots = SHARED_SLOTS;  // or none
constexpr bool kSharesSlots = kSharedSlots > 0;

// The whole warp must call. To share slots, a token may have a pick for each lane at most.
class Slot {
 public:
  u32 pick, expert;  // kSkipped once the slot is empty

  Slot(const Routing& routing, u32 token, u32 number) : first_pick_(token * routing.top_k) {
    const u32 own = kSharesSlots ? lane_index() : number;
    own_expert_ = own < routing.top_k ? routing.expert(first_pick_ + own) : kSkipped;
    if constexpr (kSharesSlots) {
      kept_ = __ballot_sync(kAllLanes, own_expert_ != kSkipped);
      pass_over(number);
    } else {
      pick = first_pick_ + number, expert = uniform(own_expert_);
    }
  }

  void advance() {
    if (kSharesSlots) pass_over(kSharedSlots);
    if (!kSharesSlots) expert = kSkipped;
  }

 private:
  void pass_over(u32 picks) {
#pragma unroll
    for (int i = 0; i < kSharedSlots; ++i) kept_ &= kept_ - (i < picks);
    const u32 lane = __ffs(kept_) - 1;
    pick = first_pick_ + lane;
    expert = uniform(kept_ ? __shfl_sync(kAllLanes, own_expert_, lane) : kSkipped);
  }

  u32 first_pick_, own_expert_, kept_;
};
