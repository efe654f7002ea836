// A prefix scan across a block's threads.
#pragma once

#include "common/team.cuh"

// Combines the values of the block's threads up to and including this one. Zero must be neutral to
// `combine`. A second scan needs a __syncthreads() before it.
template <class F, class Combine>
__device__ F inclusive_scan(F value, Combine combine) {
  const u32 lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const F earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane >= distance) value = combine(value, earlier);
  }
  __shared__ F of_warp[kWarpSize];
  if (lane == kWarpSize - 1) of_warp[warp] = value;
  __syncthreads();
  return combine(value, warp_reduce(lane < warp ? of_warp[lane] : F(0), kWarpSize, combine));
}
