// The yardstick for every op: nothing but a load and a store, 16 bytes a thread. It outruns
// cudaMemcpyAsync inside a graph, which is why that is not the yardstick.
#include "common/types.cuh"

__global__ void copy(const float* source, float* target, i64 size) {
  const i64 at = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * 4;
  if (at >= size) return;
  *reinterpret_cast<float4*>(target + at) = *reinterpret_cast<const float4*>(source + at);
}
