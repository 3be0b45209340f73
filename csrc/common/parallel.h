#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>

#include "common/tensor.h"

namespace hpkern {

// Runs body(begin, end) on each thread's consecutive share of [0, tasks). `work` is the number of
// elements touched in all: small jobs stay on the calling thread.
template <class Body>
void parallel_ranges(const Launch& launch, int64_t tasks, int64_t work, Body body) {
  constexpr int64_t kWorkPerThread = 32768;  // ATen's grain size
  const int64_t threads = std::min({int64_t{launch.workers}, tasks, work / kWorkPerThread});
  if (threads <= 1) {
    if (tasks > 0) body(int64_t{0}, tasks);
    return;
  }
  std::exception_ptr failure;  // an exception that left the parallel region would abort
#pragma omp parallel for schedule(static) num_threads(launch.workers)
  for (int64_t thread = 0; thread < threads; ++thread) {
    try {
      body(tasks * thread / threads, tasks * (thread + 1) / threads);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

// Runs body(task) for each task.
template <class Body>
void parallel_for(const Launch& launch, int64_t tasks, int64_t work, Body body) {
  parallel_ranges(launch, tasks, work, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) body(task);
  });
}

// Runs body(worker, task) for each task, on whichever of `workers` threads is free, so that one
// that is held up delays nobody. No two threads have the same worker number at once.
template <class Body>
void parallel_tasks(const Launch& launch, int workers, int64_t tasks, Body body) {
  std::atomic<int64_t> next = 0;
  parallel_for(launch, workers, INT64_MAX, [&](int64_t worker) {
    for (int64_t task = next++; task < tasks; task = next++) body(worker, task);
  });
}

// The same, where each task ends with finish(worker, task), and those run one at a time in the
// tasks' order. Sums that are merged there have the same bits for any number of threads.
template <class Body, class Finish>
void parallel_tasks(const Launch& launch, int workers, int64_t tasks, Body body, Finish finish) {
  std::atomic<int64_t> finished = 0;
  std::atomic<bool> failed = false;  // If so, nobody may wait for the task that threw.
  parallel_tasks(launch, workers, tasks, [&](int worker, int64_t task) {
    try {
      body(worker, task);
    } catch (...) {
      failed = true;
      throw;
    }
    while (finished != task) {
      if (failed) return;
      std::this_thread::yield();
    }
    finish(worker, task);
    ++finished;
  });
}

}  // namespace hpkern
