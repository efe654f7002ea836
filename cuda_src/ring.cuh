// For a block whose warps have roles: one fills a ring in shared memory, and the others empty it.
// Only sm_90a can move registers between them.
#pragma once

#include "ptx.cuh"

// A place in a ring.
struct Turn {
  u32 stage = 0, parity = 0;

  __device__ void advance(u32 stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

// A named barrier, for some of a block's warps. 0 is __syncthreads().
__device__ inline void meet(u32 name, u32 warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(warps * kWarpSize) : "memory");
}

// Counts as having come, and does not wait.
__device__ inline void pass(u32 name, u32 warps) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(warps * kWarpSize) : "memory");
}

// A value that all lanes have. The compiler then knows so, and holds it in a uniform register.
__device__ inline u32 uniform(u32 value) { return __shfl_sync(kWholeWarp, value, 0); }

template <class T>
__device__ T* uniform(T* shared) {
  return static_cast<T*>(__cvta_shared_to_generic(uniform(shared_address(shared))));
}

// A whole warpgroup gives up all but kCount registers a thread, so that another can claim them.
template <int kCount>
__device__ void keep_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}
