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

// Asks for `count` elements in one instruction, with no register held for them, on sm_90 and later.
// Unlike a load, it is safe before await_earlier_kernels(): every write passes through L2, so
// nothing can go stale there.
template <class T>
__device__ void prefetch_to_l2(const T* first, u32 count) {
#if __CUDA_ARCH__ >= 900
  // It takes whole 16-byte units, so take those that lie inside the range.
  const u64 start = __cvta_generic_to_global(first);
  const int skipped = -start % 16;
  const int bytes = (int(count * sizeof(T)) - skipped) & ~15;
  if (bytes > 0) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start + skipped), "r"(bytes));
  }
#endif
}

#if __CUDA_ARCH__ >= 900

// __syncthreads() for all the blocks of a cluster.
__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// One value from each block of a cluster, delivered to all of them; in shared memory, for one use.
// Stores between two cluster_sync() would do too, but that barrier fences all of global memory.
// Here the stores count themselves in, on an mbarrier that expects their bytes.
template <class T, int kMaxBlocks>
struct Mailbox {
  static_assert(sizeof(T) % sizeof(u32) == 0);
  u64 mbarrier;
  T from_block[kMaxBlocks];

  // Every thread of the cluster calls this, with its block's rank and value.
  __device__ void exchange(T value, u32 rank, u32 blocks) {
    const u32 barrier = __cvta_generic_to_shared(&mbarrier);
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared.b64 [%0], 1;"
          "fence.mbarrier_init.release.cluster;"
          "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier),
          "r"(blocks * u32(sizeof(T)))
          : "memory");
    }
    // No block may send before all are ready to receive.
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");

    if (const u32 receiver = threadIdx.x; receiver < blocks) {
      u32 words[sizeof(T) / sizeof(u32)];
      memcpy(words, &value, sizeof value);
      u32 slot = in_block(__cvta_generic_to_shared(&from_block[rank]), receiver);
      for (const u32 word : words) {
        asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];"
                     :
                     : "r"(slot), "r"(word), "r"(in_block(barrier, receiver))
                     : "memory");
        slot += sizeof word;
      }
    }
    for (u32 full = false; !full;) {
      asm volatile(
          "{.reg .pred p;"
          "mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [%1], 0;"
          "selp.u32 %0, 1, 0, p;}"
          : "=r"(full)
          : "r"(barrier)
          : "memory");
    }
  }

 private:
  // The same shared address in the cluster's block number `rank`.
  __device__ static u32 in_block(u32 address, u32 rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
  }
};

#endif
