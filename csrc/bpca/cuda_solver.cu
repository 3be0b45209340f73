// Runs the steps of solver.h with one block for each group, and its workspace in shared memory.
#include "bpca/solver.h"
#include "common/device.cuh"

namespace hpkern::bpca {
namespace {

constexpr int kMaxThreads = 512;
static_assert(kMaxThreads <= kLargestTeam);

struct ThreadBlock {
  __device__ static int size() { return blockDim.x; }
  __device__ static void wait() { __syncthreads(); }
  __device__ static double rsqrt(double value) { return ::rsqrt(value); }

  template <class Body>
  __device__ __forceinline__ void each(int count, Body body) const {
#pragma unroll 1
    for (int item = threadIdx.x; item < count; item += blockDim.x) body(item);
    wait();
  }
};

template <class R, class Step>
__global__ void __launch_bounds__(kMaxThreads) group_kernel(const __grid_constant__ Step step) {
  __shared__ Workspace work;
  step.template run<R>(ThreadBlock{}, work, blockIdx.x);
}

}  // namespace

template <class R, class Step>
void for_each_group(const Launch& launch, const Step& step, int64_t groups, int64_t rows) {
  // More threads help to merge many rows, but slow the barriers of the solve.
  const int threads = rows > 16 ? kMaxThreads : 64;
  device::launch_kernel(group_kernel<R, Step>, groups, threads, launch, step);
}

}  // namespace hpkern::bpca
