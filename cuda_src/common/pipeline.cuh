// For a warp-specialized block: a producer fills a circle of pipeline stages in shared memory, and
// consumers empty them. Each stage has a `full` and an `empty` mbarrier.
#pragma once

#include "ptx/memory.cuh"

// The pipeline stage that a warp uses next, and the parity of its mbarriers' phase.
struct PipelineState {
  u32 stage = 0, parity = 0;

  __device__ void advance(u32 stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

// Tells the compiler that all lanes have this value, so that it goes in a uniform register.
__device__ inline u32 uniform(u32 value) { return __shfl_sync(kWholeWarp, value, 0); }

template <class T>
__device__ T* uniform(T* shared) {
  return static_cast<T*>(__cvta_shared_to_generic(uniform(shared_address(shared))));
}
