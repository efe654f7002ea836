// The Tensor Memory Accelerator (TMA) of sm_90 and later. One thread asks for a whole box of an
// array, and an mbarrier counts its bytes in. Whatever lies outside the array arrives as zeros.
#pragma once

#include "ptx/barrier.cuh"

// A __grid_constant__ parameter, which cukern/runtime/tensor_map.py has the driver fill in.
struct alignas(64) TensorMap {
  u64 opaque[16];

#if __CUDA_ARCH__ >= 900
  // Fetches the map itself, which the first copy would otherwise wait for.
  __device__ void prefetch_descriptor() const {
    asm volatile("prefetch.tensormap [%0];" ::"l"(this));
  }

  // Coordinates have the fastest axis first, here and below.
  __device__ void copy(void* to, int i, int j, int k, Barrier& barrier) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to)),
        "l"(this), "r"(i), "r"(j), "r"(k), "r"(barrier.address())
        : "memory");
  }

  __device__ void copy(void* to, int i, int j, int k, Barrier& barrier, u64 policy) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
        "l"(this), "r"(i), "r"(j), "r"(k), "r"(barrier.address()), "l"(policy)
        : "memory");
  }

  __device__ void copy(u32 to, const int (&at)[5], Barrier& barrier) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(to),
        "l"(this), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
        "r"(barrier.address())
        : "memory");
  }

  // copy() to the same address and barrier in each of the cluster's blocks that has a bit in
  // `ranks`.
  __device__ void multicast(u32 to, const int (&at)[5], Barrier& barrier, u16 ranks) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
        "l"(this), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
        "r"(barrier.address()), "h"(ranks)
        : "memory");
  }

  __device__ void prefetch_to_l2(int i, int j, int k) const {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(this),
                 "r"(i), "r"(j), "r"(k));
  }
#endif
};

#if __CUDA_ARCH__ >= 900
// True in one lane of a whole warp. After `lane == 0`, the compiler would wrap each copy in a loop.
__device__ inline bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}
#endif
