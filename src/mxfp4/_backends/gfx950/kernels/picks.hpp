// Reads a layer of experts' routing.
#pragma once

#include "operands.hpp"

constexpr u32 kSkipped = ~0u;

// From an id's first and last words, which for int32 are the same.
DEVICE u32 expert_or_skipped(const Picks& picks, u32 first, u32 last) {
  return (first < picks.experts) & ((picks.id_words == 1) | (last == 0)) ? first : kSkipped;
}

DEVICE u32 expert_of(const Picks& picks, u32 pick) {
  const u32* id = picks.ids + u64(pick) * picks.id_words;
  return expert_or_skipped(picks, id[0], id[picks.id_words - 1]);
}

// For a pick that is the same in the whole wave.
DEVICE u32 uniform_expert_of(const Picks& picks, u32 pick) {
  const u32* id = picks.ids + u64(pick) * picks.id_words;
  return expert_or_skipped(picks, uniform_load(id), uniform_load(id + picks.id_words - 1));
}

// sort_picks.hip draws `picks.tiles`.
constexpr u32 tile_expert_at(u32 tile) { return 1 + 2 * tile; }
constexpr u32 tile_picks_at(u32 tile) { return 2 + 2 * tile; }

struct SortedTile {
  u32 expert, count;

  DEVICE SortedTile(const Picks& picks, u32 tile)
      : expert(uniform_load(picks.tiles + tile_expert_at(tile))),
        count(uniform_load(picks.tiles + tile_picks_at(tile))) {}
};
