// Instructions that CUDA C++ offers only through headers that take NVRTC seconds to compile.
#pragma once

#include "numeric.cuh"

constexpr int kWarpSize = 32;
constexpr u32 kWholeWarp = 0xffffffff;

// Programmatic dependent launch, on sm_90 and later. A kernel declared with `overlaps=True` may
// start while the one before it still runs, which hides its launch and its index arithmetic. It
// must call this before it reads or writes any global memory. Its pointers must not be
// __restrict__, which would let the compiler move loads above the wait.
__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");  // the next kernel may start in the same way
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Asks for a line without holding a register for it. Unlike a load, it is safe before
// await_earlier_kernels(): every write passes through L2, so the line cannot go stale there.
__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

#if __CUDA_ARCH__ >= 900

// __syncthreads() for all the blocks of a cluster.
__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same meeting without the memory fence, which would wait for every store in flight.
__device__ inline void cluster_meet() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// The same shared variable in the cluster's block number `rank`.
template <class T>
__device__ T* in_block(T* shared, u32 rank) {
  T* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(shared), "r"(rank));
  return remote;
}

#endif
