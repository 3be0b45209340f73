#pragma once

#include "common/parallel.h"

namespace hpkern::augment {

// Runs body(image, top, bottom) for bands of rows that cover a batch. Each value counts as `cost`
// elements towards the work that justifies another thread.
template <class Body>
void for_each_band(const Launch& launch, const Tensor& batch, int64_t cost, Body body) {
  constexpr int64_t kMaxRows = 128;
  const int64_t count = batch.size[0], height = batch.size[2], bands = ceil_div(height, kMaxRows);
  const int64_t work = cost * count * batch.size[1] * height * batch.size[3];
  parallel_for(launch, count * bands, work, [&](int64_t task) {
    const int64_t band = task % bands;
    body(task / bands, height * band / bands, height * (band + 1) / bands);
  });
}

}  // namespace hpkern::augment
