#pragma once

#include <algorithm>
#include <exception>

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

}  // namespace hpkern
