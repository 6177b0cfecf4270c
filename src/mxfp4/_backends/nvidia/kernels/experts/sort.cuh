// A stable counting sort of the picks by expert, in one pass and with no traffic between CTAs. Each
// CTA places a pick for each of its threads, and to do so counts all the others itself.
#pragma once

#include "experts/routing.cuh"

// If fewer than `end_rows` picks are kept, their groups go into this list, for a kernel with
// smaller tiles. Whichever list is not used is left empty.
struct SparsePicks {
  SortedPicks sorted;
  u32 end_rows;
};

template <u32 kExperts, int kThreads>
class PickSort {
  static constexpr int kWarps = kThreads / kWarpSize;
  static constexpr int kThreadExperts = ceil_div(kExperts, kThreads);

 public:
  struct Memory {
    u32 totals[kExperts];
    u32 next_rows[kExperts];  // at first, only the picks of earlier CTAs
    uint2 of_warp[kWarps];
  };

  PickSort(const Routing& routing, const SortedPicks& sorted, const SparsePicks& sparse,
           Memory& memory)
      : routing_(routing), sorted_(sorted), sparse_(sparse), memory_(memory) {
    for (u32 e = threadIdx.x; e < kExperts; e += kThreads)
      memory.totals[e] = memory.next_rows[e] = 0;
    __syncthreads();
  }

  void run() const {
    const u32 first = blockIdx.x * kThreads, pick = first + threadIdx.x;
    const u32 expert = pick < routing_.picks ? routing_.expert(pick) : kSkipped;
    if (expert != kSkipped) atomicAdd(memory_.totals + expert, 1);
    count(0, first, memory_.next_rows);
    count(first + kThreads, routing_.picks, memory_.totals);
    __syncthreads();
    lay_out();
    const u32 row = place(expert, min(routing_.picks - first, kThreads));
    if (pick < routing_.picks) sorted_.row_of_pick[pick] = row;
    if (row != kSkipped) sorted_.token_of_row[row] = pick / routing_.top_k;
  }

 private:
  void count(u32 first, u32 end, u32* counts) const {
    constexpr int kInFlight = 8;
#pragma unroll 1
    for (u32 pick = first + threadIdx.x; pick < end; pick += kInFlight * kThreads) {
      u32 experts[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        experts[i] = routing_.expert(min(pick + i * kThreads, end - 1));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (pick + i * kThreads < end && experts[i] != kSkipped) atomicAdd(counts + experts[i], 1);
      }
    }
  }

  // Finds where each expert's rows and groups start. The first CTA writes the groups.
  void lay_out() const {
    const u32 first_expert = threadIdx.x * kThreadExperts;
    u32 rows[kThreadExperts];
#pragma unroll
    for (int i = 0; i < kThreadExperts; ++i) {
      const u32 expert = first_expert + i;
      rows[i] = expert < kExperts ? memory_.totals[expert] + memory_.next_rows[expert] : 0;
    }
    uint2 start, total;  // rows, and groups
    auto count_in = [&](const SortedPicks& list) {
      uint2 own = {};
#pragma unroll
      for (const u32 count : rows) own.x += count, own.y += ceil_div(count, list.most_group_rows);
      scan(own, start, total);
    };
    count_in(sorted_);
    const bool is_sparse = total.x < sparse_.end_rows && blockIdx.x == 0;
    if (is_sparse) __syncthreads(), count_in(sparse_.sorted);
    const SortedPicks& used = is_sparse ? sparse_.sorted : sorted_;
#pragma unroll
    for (int i = 0; i < kThreadExperts; ++i) {
      if (rows[i] == 0) continue;
      const u32 groups = ceil_div(rows[i], used.most_group_rows);
      memory_.next_rows[first_expert + i] += start.x;
      if (blockIdx.x == 0) write_groups(used, first_expert + i, start, rows[i], groups);
      start.x += rows[i], start.y += groups;
    }
    if (blockIdx.x > 0) return;
    end_list(sorted_, is_sparse ? 0 : total.y);
    end_list(sparse_.sorted, is_sparse ? total.y : 0);
  }

  static void end_list(const SortedPicks& list, u32 groups) {
    for (u32 i = threadIdx.x; i < list.most_groups; i += kThreads) {
      list.stored_warp_tiles[i] = 0;
      if (i >= groups) list.groups[i] = {};
    }
  }

  // The sums over the threads before this one, and over all.
  void scan(uint2 own, uint2& before, uint2& total) const {
    uint2 sum = own;
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const u32 x = __shfl_up_sync(kAllLanes, sum.x, step),
                y = __shfl_up_sync(kAllLanes, sum.y, step);
      if (lane_index() >= step) sum.x += x, sum.y += y;
    }
    const u32 warp = threadIdx.x / kWarpSize;
    if (lane_index() == kWarpSize - 1) memory_.of_warp[warp] = sum;
    __syncthreads();
    auto sum_of_warps = [&](u32 end) {
      const uint2 term = lane_index() < end ? memory_.of_warp[lane_index()] : uint2{};
      return uint2{__reduce_add_sync(kAllLanes, term.x), __reduce_add_sync(kAllLanes, term.y)};
    };
    const uint2 earlier = sum_of_warps(warp);
    before = {earlier.x + sum.x - own.x, earlier.y + sum.y - own.y};
    total = sum_of_warps(kWarps);
  }

  static void write_groups(const SortedPicks& list, u32 expert, uint2 start, u32 rows, u32 groups) {
    const u32 steps = ceil_div(rows, list.step_rows), least = steps / groups,
              longer = steps % groups;
#pragma unroll 1
    for (u32 i = 0; i < groups; ++i) {
      const u32 size = min((least + (i < longer)) * list.step_rows, rows);
      list.groups[start.y + i] = {start.x, size | expert << 16};
      start.x += size, rows -= size;
    }
  }

  // The warps take turns, which keeps the picks of an expert in order.
  u32 place(u32 expert, u32 picks) const {
    const u32 alike = __match_any_sync(kAllLanes, expert);
    const u32 rank = __popc(alike & ((1u << lane_index()) - 1));
    u32 first_row = 0;
#pragma unroll 1
    for (u32 warp = 0; warp < ceil_div(picks, kWarpSize); ++warp) {
      __syncthreads();
      if (warp == threadIdx.x / kWarpSize && expert != kSkipped && rank == 0) {
        first_row = atomicAdd(memory_.next_rows + expert, __popc(alike));
      }
    }
    first_row = __shfl_sync(kAllLanes, first_row, __ffs(alike) - 1);
    return expert == kSkipped ? kSkipped : first_row + rank;
  }

  const Routing& routing_;
  const SortedPicks& sorted_;
  const SparsePicks& sparse_;
  Memory& memory_;
};
