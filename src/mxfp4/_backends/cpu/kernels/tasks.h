// Shares numbered tasks among workers.
#pragma once

#include <sched.h>

#include <atomic>

#include "threads.h"

// Each worker owns a run of neighbouring tasks, so that it streams through memory. When those are
// done it helps the others, so that a slow or missing thread holds nobody up.
class Tasks {
 public:
  Tasks(int workers, i64 count) : workers_(workers), unfinished_(count) {
    for (int i = 0; i < workers; ++i) {
      shares_[i].next.store(count * i / workers, std::memory_order_relaxed);
      shares_[i].end = count * (i + 1) / workers;
    }
  }

  // Calls `body(worker, task)` once for each task, and returns when all are done.
  template <class Body>
  static void run(const ThreadPool& pool, int workers, i64 count, const Body& body) {
    Tasks tasks(workers, count);
    pool.run(workers, [&](int worker) { tasks.take(worker, [&](i64 i) { body(worker, i); }); });
  }

  // Calls `body(task)` until no task is left to start. Returns how many this worker did.
  template <class Body>
  i64 take(int worker, const Body& body) {
    i64 done = 0;
    for (int i = 0; i < workers_; ++i) {
      Share& share = shares_[(worker + i) % workers_];
      for (i64 left; (left = share.end - share.next.load(std::memory_order_relaxed)) > 0;) {
        const i64 count = ceil_div(left, kClaimDivisor);
        i64 task = share.next.fetch_add(count, std::memory_order_relaxed);
        for (const i64 end = min(task + count, share.end); task < end; ++task, ++done) body(task);
      }
    }
    return done;
  }

  // `take`, and then waits for the tasks that others have started. It never waits for a worker
  // that has not arrived.
  template <class Body>
  void finish(int worker, const Body& body) {
    unfinished_ -= take(worker, body);
    for (i64 polls = 0; unfinished_ > 0; ++polls) {
      if (polls > kPollsBeforeYielding) sched_yield();
    }
  }

 private:
  // A claim waits for all earlier stores, so it takes this fraction of what is left of a share.
  static constexpr int kClaimDivisor = 4;
  static constexpr int kPollsBeforeYielding = 1 << 14;
  static constexpr int kApartBytes = 2 * kCacheLineBytes;  // lines are prefetched in pairs

  struct alignas(kApartBytes) Share {
    std::atomic<i64> next;
    i64 end;
  };

  int workers_;
  alignas(kApartBytes) std::atomic<i64> unfinished_;
  Share shares_[kMostWorkers];
};
