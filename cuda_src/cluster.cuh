// Barriers that count bytes, and the shared memory of a cluster's other blocks: sm_90 and later.
#pragma once

#include "ptx.cuh"

#if __CUDA_ARCH__ >= 900

// The same shared address in the cluster's block number `rank`.
__device__ inline u32 in_block(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// __syncthreads() for all the blocks of a cluster.
__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same without its fence, which waits for all of global memory. Ended threads are not awaited.
__device__ inline void cluster_meet() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// An mbarrier, in shared memory. A phase ends when its arrivals and its expected bytes are all in.
struct Barrier {
  u64 state;

  __device__ u32 address() const { return shared_address(this); }

  __device__ void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  // After init(), for the copy engine and for other blocks.
  __device__ static void publish() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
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

  // For the first phase, when its bytes come by send().
  __device__ void wait_for_cluster() {
    asm volatile(
        "{.reg .pred ended;"
        "again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 ended, [%0], 0;"
        "@!ended bra again;}" ::"r"(address())
        : "memory");
  }
};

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

// The same for a struct of whole vectors.
template <class T>
__device__ void send_whole(u32 rank, const T* slot, const T& value, const Barrier& barrier) {
  static_assert(alignof(T) == sizeof(float4));
  float4 fours[sizeof(T) / sizeof(float4)];
  memcpy(fours, &value, sizeof value);
  const auto* to = reinterpret_cast<const float4*>(slot);
  for (const float4 four : fours) send(rank, to++, four, barrier);
}

// One value from each block of a cluster, delivered to all of them; in shared memory, for one use.
// Stores between two cluster_sync() would do too, but for the cost of its fence.
template <class T, int kMaxBlocks>
struct Mailbox {
  static_assert(sizeof(T) % sizeof(u32) == 0);
  Barrier delivered;
  T from_block[kMaxBlocks];

  // Every thread of the cluster calls this, with its block's rank and value.
  __device__ void exchange(T value, u32 rank, u32 blocks) {
    if (threadIdx.x == 0) {
      delivered.init(1);
      Barrier::publish();
      delivered.arrive_expecting(blocks * sizeof(T));
    }
    cluster_meet();  // no block may send before all are ready to receive

    if (const u32 receiver = threadIdx.x; receiver < blocks) {
      u32 words[sizeof(T) / sizeof(u32)];
      memcpy(words, &value, sizeof value);
      const u32* slot = reinterpret_cast<u32*>(&from_block[rank]);
      for (const u32 word : words) send(receiver, slot++, word, delivered);
    }
    delivered.wait_for_cluster();
  }
};

#endif
