// Thread block clusters, from sm_90 on: their barrier, and distributed shared memory.
#pragma once

#include "ptx/barrier.cuh"

#if __CUDA_ARCH__ >= 900

// Maps an address of this block's shared memory to that in the cluster's block number `rank`.
__device__ inline u32 in_block(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// The same for a pointer, through which plain loads, stores and atomics then reach that block.
template <class T>
__device__ T* in_block(T* pointer, u32 rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(pointer) : "r"(rank));
  return pointer;
}

// Arrives on `barrier` as it is in block `rank`.
__device__ inline void arrive_in_block(u32 rank, const Barrier& barrier) {
  asm volatile(
      "mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier.address(), rank))
      : "memory");
}

// __syncthreads() for all the blocks of a cluster.
__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The two halves of cluster_sync_relaxed(), for a kernel that has work to do between them.
__device__ inline void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// cluster_sync() without its fence, which waits for all of global memory. Threads that have
// exited are not awaited.
__device__ inline void cluster_sync_relaxed() { cluster_arrive_relaxed(), cluster_wait(); }

// Stores to `slot` in block `rank`, and counts the bytes in on that block's `barrier`.
__device__ inline void send(u32 rank, const void* slot, u32 word, const Barrier& barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];"
               :
               : "r"(in_block(shared_address(slot), rank)), "r"(word),
                 "r"(in_block(barrier.address(), rank))
               : "memory");
}

__device__ inline void send(u32 rank, const void* slot, float4 four, const Barrier& barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
      :
      : "r"(in_block(shared_address(slot), rank)), "f"(four.x), "f"(four.y), "f"(four.z),
        "f"(four.w), "r"(in_block(barrier.address(), rank))
      : "memory");
}

#endif
