// Class activation maps. N images, C channels, K classes, P positions. Tensors that a kernel writes
// are dense and of the type in which the features are computed, unless said otherwise.
#pragma once

#include "common/tensor.h"

namespace hpkern::cam {

// raw[n, k, p] = Σ_c weights[n, k, c, p] · features[n, c, p]
void weighted_sum(const Launch& launch,
                  const Tensor& features,  // (N, C, P), any strides
                  const Tensor& weights,   // (K, C), (N, K, C) or (N, K, C, P), any strides
                  const Tensor& raw);      // (N, K, [d,] h, w)

// maps = minmax(resize(relu(raw)))
void render(const Launch& launch, const Tensor& raw,
            const Tensor& partials,  // (N K, chunks, 4): scratch for the extrema of large maps
            const Tensor& maps,      // (N, K, [D,] H, W)
            const Tensor& blank,     // (N, K) bool, or None
            bool relu, bool normalize);

// overlays = round((1 - alpha) · images + alpha · table[round(255 · maps)])
void overlay(const Launch& launch, const Tensor& raw, const Tensor& partials,
             const Tensor& images,    // (N, 3, [D ·] H, W) uint8, any strides
             const Tensor& table,     // (256, 3) uint8
             const Tensor& overlays,  // (N, K, 3, [D,] H, W) uint8, planar or interleaved
             float alpha);

// Calls body.operator()<T, W>() with the storage types of features and weights. W is T or Real<T>.
template <class Body>
void dispatch_pair(const Tensor& features, const Tensor& weights, Body body) {
  dispatch_float(features.dtype, [&]<class T>() {
    if (weights.dtype == features.dtype) return body.template operator()<T, T>();
    body.template operator()<T, Real<T>>();
  });
}

}  // namespace hpkern::cam
