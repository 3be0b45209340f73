#include "common/device.cuh"

namespace hpkern {
namespace {

__global__ void probe() {}

}  // namespace

// Fails if the driver is missing or too old, or if the build has no code for this GPU.
const char* unavailable_reason() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace hpkern
