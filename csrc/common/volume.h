// An (N, C, ...) tensor as (N, C, voxels), for kernels that treat all voxels alike.
//
// Its spatial axes must flatten into one. In the channels-last layout neighbouring channels are
// neighbours in memory, and in the contiguous one neighbouring voxels are. The other strides are
// free, so a slice of the channels is a volume too. hpkern/_runtime/layouts.py checks all this.
#pragma once

#include "common/tensor.h"

namespace hpkern {

inline int64_t count_voxels(const Tensor& tensor) {
  int64_t voxels = 1;
  for (int axis = 2; axis < tensor.dims; ++axis) voxels *= tensor.size[axis];
  return voxels;
}

template <class T>
struct Volume {
  T* data;
  int64_t sample_stride, channel_stride, voxel_stride = 1;

  explicit Volume(const Tensor& tensor)
      : data(tensor.as<T>()), sample_stride(tensor.stride[0]), channel_stride(tensor.stride[1]) {
    for (int axis = 2; axis < tensor.dims; ++axis) {
      if (tensor.size[axis] > 1) voxel_stride = tensor.stride[axis];
    }
  }

  T* at(int64_t sample, int64_t channel, int64_t voxel) const {
    return data + sample * sample_stride + channel * channel_stride + voxel * voxel_stride;
  }
};

}  // namespace hpkern
