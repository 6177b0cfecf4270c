// Shares numbered tasks among workers.
#pragma once

#include <sched.h>

#include <atomic>

#include "schedule/threads.h"

// Each worker owns a run of neighbouring tasks, so that it streams through memory. When those are
// done it helps the others, so that a slow or missing thread holds nobody up.
//
// The workers may be split into teams. Each team then has `count` tasks, and anyone can help it.
class Tasks {
 public:
  Tasks(int workers, i64 count, int teams = 1)
      : workers_(workers), teams_(teams), unfinished_(count) {
    for (int team = 0; team < teams; ++team) {
      const int size = team_size(team);
      for (int i = 0; i < size; ++i) {
        Share& share = shares_[first_worker(team) + i];
        share.next.store(count * i / size, std::memory_order_relaxed);
        share.end = count * (i + 1) / size;
      }
    }
  }

  int team_of(int worker) const { return worker * teams_ / workers_; }

  // Calls `body(worker, task)` once for each task, and returns when all are done.
  template <class Body>
  static void run(const ThreadPool& pool, int workers, i64 count, const Body& body) {
    Tasks tasks(workers, count);
    pool.run(workers, [&](int worker) { tasks.take(worker, [&](i64 i) { body(worker, i); }); });
  }

  // Calls `body(task)` until the team has no task left to start. Returns how many this worker did.
  template <class Body>
  i64 take(int worker, const Body& body, int team = 0) {
    i64 done = 0;
    for (int i = 0; i < team_size(team); ++i) {
      Share& share = share_after(worker, i, team);
      for (i64 left; (left = share.left()) > 0;) {
        const i64 count = ceil_div(left, kClaimDivisor);
        i64 task = share.next.fetch_add(count, std::memory_order_relaxed);
        for (const i64 end = min(task + count, share.end); task < end; ++task, ++done) body(task);
      }
    }
    return done;
  }

  // Whether `take` would find a task.
  bool has_left(int worker, int team) {
    for (int i = 0; i < team_size(team); ++i) {
      if (share_after(worker, i, team).left() > 0) return true;
    }
    return false;
  }

  // For a single team: `take`, and then waits for the tasks that others have started. It never
  // waits for a worker that has not arrived.
  template <class Body>
  void finish(int worker, const Body& body) {
    unfinished_ -= take(worker, body);
    for (i64 polls = 0; unfinished_ > 0; ++polls) {
      if (polls > kPollsBeforeYielding) sched_yield();
    }
  }

 private:
  // Claiming tasks is an atomic operation, which waits for all earlier stores. So a worker claims
  // this fraction of a share's remaining tasks at once.
  static constexpr int kClaimDivisor = 4;
  static constexpr int kPollsBeforeYielding = 1 << 14;
  static constexpr int kApartBytes = 2 * kCacheLineBytes;  // lines are prefetched in pairs

  struct alignas(kApartBytes) Share {
    std::atomic<i64> next;
    i64 end;

    i64 left() const { return end - next.load(std::memory_order_relaxed); }
  };

  int first_worker(int team) const { return int(ceil_div(team * workers_, teams_)); }
  int team_size(int team) const { return first_worker(team + 1) - first_worker(team); }

  // The team's shares in turn, from the worker's own if it has one there.
  Share& share_after(int worker, int steps, int team) {
    const int place = worker - first_worker(team_of(worker));
    return shares_[first_worker(team) + (place + steps) % team_size(team)];
  }

  int workers_, teams_;
  alignas(kApartBytes) std::atomic<i64> unfinished_;
  Share shares_[kMostWorkers];
};
