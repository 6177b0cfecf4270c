// Runs a function on several threads.
#pragma once

#include <pthread.h>

#include <cfenv>

#include "isa/vectors.h"

constexpr int kMostWorkers = 256;

// The threads that a call may use.
struct ThreadPool {
  using Body = void(i64 first_worker, i64 end_worker, void* context);

  // `torch_parallel_for` of torch's stable C interface. If null, threads are started for the call.
  i32 (*parallel_for)(i64 begin, i64 end, i64 grain, Body* body, void* context);
  i64 threads;

  // The most workers that would each get at least `least_share` of the work.
  int workers_for(double work, double least_share) const {
    return int(max(1.0, min(work / least_share, double(min<i64>(threads, kMostWorkers)))));
  }

  // Calls `work(worker)` at least for worker 0, and returns when every call has. A busy pool may
  // leave out the others, so any worker must be able to do all the work.
  template <class Work>
  void run(int workers, Work work) const {
    Body* const body = [](i64 worker, i64, void* context) {
      // torch.set_flush_denormal changes only the thread that calls it. Results must not depend on
      // it, nor on which thread takes a task.
      std::fenv_t callers;
      std::fegetenv(&callers);
      std::fesetenv(FE_DFL_ENV);
      (*static_cast<Work*>(context))(int(worker));
      std::fesetenv(&callers);
    };
    const bool pooled = workers > 1 && parallel_for;
    if (!pooled || parallel_for(0, workers, 1, body, &work) != 0) {
      run_on_new_threads(workers, body, &work);
    }
  }

 private:
  static void run_on_new_threads(int workers, Body* body, void* context) {
    struct Helper {
      Body* body;
      void* context;
      int worker;
      pthread_t thread;
    } helpers[kMostWorkers];
    const auto start = [](void* argument) -> void* {
      const Helper& helper = *static_cast<Helper*>(argument);
      helper.body(helper.worker, helper.worker + 1, helper.context);
      return nullptr;
    };
    int started = 1;
    for (; started < workers; ++started) {
      Helper& helper = helpers[started] = {body, context, started, {}};
      if (pthread_create(&helper.thread, nullptr, start, &helper) != 0) break;
    }
    body(0, 1, context);
    while (--started) pthread_join(helpers[started].thread, nullptr);
  }
};
