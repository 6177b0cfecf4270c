// A counting sort of the picks by expert, in one workgroup. Each expert gets whole tiles of
// kTokens slots, and skipped picks get none:
//
//   tiles          | tiles in use | expert, picks | expert, picks | ...
//   sorted_picks   | 5 0 7 2 | 9 - - - | 1 4 - - | ...        the slots, with kTokens = 4
//   sorted_rows    the token of each of those
//
// The order of experts, and of picks within one, depends on timing. No result does, since each row
// of a product is computed on its own.
#include "picks.hpp"

constexpr u32 kThreads = THREADS, kTokens = TOKENS, kExperts = EXPERTS;

DEVICE u32 fetch_add(u32& counter, u32 amount) {
  return __scoped_atomic_fetch_add(&counter, amount, __ATOMIC_RELAXED, __MEMORY_SCOPE_WRKGRP);
}

DEVICE void run(const Operands operands) {
  const Picks& picks = operands.picks;
  // Each expert's count, and then its next free slot. The last counts tiles.
  LDS u32 counters[kExperts + 1];
  const auto for_each_kept_pick = [&](auto body) INLINE {
    for (u32 pick = thread_index(); pick < operands.x.tokens; pick += kThreads) {
      if (const u32 expert = expert_of(picks, pick); expert != kSkipped) body(pick, expert);
    }
  };

  for (u32 i = thread_index(); i <= kExperts; i += kThreads) counters[i] = 0;
  barrier();
  for_each_kept_pick([&](u32, u32 expert) INLINE { fetch_add(counters[expert], 1); });
  barrier();
  for (u32 expert = thread_index(); expert < kExperts; expert += kThreads) {
    const u32 count = counters[expert];
    u32 tile = fetch_add(counters[opaque(kExperts)], ceil_div(count, kTokens));
    counters[expert] = tile * kTokens;
#pragma nounroll
    for (u32 done = 0; done < count; done += kTokens, ++tile) {
      picks.tiles[tile_expert_at(tile)] = expert;
      picks.tiles[tile_picks_at(tile)] = min(kTokens, count - done);
    }
  }
  barrier();
  if (thread_index() == 0) picks.tiles[0] = counters[kExperts];
  for_each_kept_pick([&](u32 pick, u32 expert) INLINE {
    const u32 slot = fetch_add(counters[expert], 1);
    picks.sorted_picks[slot] = pick;
    picks.sorted_rows[slot] = pick / picks.top_k;
  });
}

KERNEL(sort_picks, kThreads)
