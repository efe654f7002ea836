// Barriers for some of a block's warps: named barriers, and from sm_90 on, mbarriers.
#pragma once

#include "ptx/memory.cuh"

// Waits until `warps` warps have arrived at a named barrier. Number 0 is __syncthreads().
__device__ inline void named_barrier_sync(u32 number, u32 warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(warps * kWarpSize) : "memory");
}

// Arrives at a named barrier without waiting for the other warps.
__device__ inline void named_barrier_arrive(u32 number, u32 warps) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(warps * kWarpSize) : "memory");
}

#if __CUDA_ARCH__ >= 900
// An mbarrier, in shared memory. A phase ends when its arrivals and its expected bytes are all in.
struct Barrier {
  u64 state;

  __device__ u32 address() const { return shared_address(this); }

  __device__ void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  // Makes an init() visible to TMA and to the cluster's other blocks.
  __device__ static void fence_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Arrives once all of this thread's cp.async copies so far are in.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Phases alternate in parity, from 0. One of parity 1 counts as having ended before the first.
  __device__ void wait(u32 parity) {
    asm volatile(
        "{.reg .pred ended;"
        "again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;"
        "@!ended bra again;}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  // wait(), for a phase whose bytes come from other blocks by send().
  __device__ void wait_for_cluster(u32 parity = 0) {
    asm volatile(
        "{.reg .pred ended;"
        "again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 ended, [%0], %1;"
        "@!ended bra again;}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
};
#endif
