// The threads that share one row, from part of a warp to a cluster of blocks.
//
// The shape of the launch says which:
//   blockDim.x   a team's threads in this block: a power of two up to 32, or a multiple of 32
//   blockDim.y   teams in a block; more than 1 only if blockDim.x <= 32. Blocks hold whole warps.
//   gridDim.y    blocks in a team, launched as one cluster; more than 1 only on sm_90 and later
#pragma once

#include "ptx/cluster.cuh"

// Combines the values of each run of `width` lanes, for all of them. `combine` must commute, so
// that every lane of the butterfly ends with the same bits.
template <class F, class Combine>
__device__ F warp_reduce(F value, int width, Combine combine) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    if (distance < width) value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

#if __CUDA_ARCH__ >= 900
// An all-gather of one value from each block of a cluster; in shared memory, for one use.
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
      Barrier::fence_init();
      delivered.arrive_expecting(blocks * sizeof(T));
    }
    cluster_sync_relaxed();  // no block may send before all are ready to receive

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

namespace team {

constexpr int kMaxThreads = 512;  // in one block
constexpr int kMaxBlocks = 8;     // the largest portable cluster

__device__ inline i64 index() { return i64(blockIdx.x) * blockDim.y + threadIdx.y; }
__device__ inline int rank() { return blockIdx.y * blockDim.x + threadIdx.x; }
__device__ inline int size() { return gridDim.y * blockDim.x; }

// Prefetches the team's row, or the start of a very long one. Each block takes its part.
template <class T>
__device__ void prefetch(const T* row, i64 width) {
  constexpr int kMostInBlock = 65536 / sizeof(T);
  if (threadIdx.x > 0 || width * sizeof(T) < 256) return;  // less is not worth a request
  if (gridDim.y == 1) return prefetch_to_l2(row, min(width, i64(kMostInBlock)));  // no division
  const int part = min(u32(min(width, i64(kMostInBlock * kMaxBlocks))) / gridDim.y, kMostInBlock);
  prefetch_to_l2(row + blockIdx.y * part, part);
}

// Makes each member's writes visible to the others.
__device__ inline void sync() {
#if __CUDA_ARCH__ >= 900
  if (gridDim.y > 1) return cluster_sync();
#endif
  blockDim.x > kWarpSize ? __syncthreads() : __syncwarp();
}

// Combines the members' values in an order fixed by the team's shape, for every member. Combining
// with zero must change nothing. A kernel may call this once for each type.
template <class F, class Combine>
__device__ F reduce(F value, Combine combine) {
  if (blockDim.x <= kWarpSize) return warp_reduce(value, blockDim.x, combine);

  constexpr int kMaxWarps = kMaxThreads / kWarpSize;
  __shared__ F of_warp[kMaxWarps];
  value = warp_reduce(value, kWarpSize, combine);
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  const u32 warp = threadIdx.x % kMaxWarps;
  value = warp_reduce(warp < blockDim.x / kWarpSize ? of_warp[warp] : F(0), kMaxWarps, combine);

#if __CUDA_ARCH__ >= 900
  if (gridDim.y > 1) {
    __shared__ Mailbox<F, kMaxBlocks> mailbox;
    mailbox.exchange(value, blockIdx.y, gridDim.y);
    const u32 block = threadIdx.x % kMaxBlocks;
    value = warp_reduce(block < gridDim.y ? mailbox.from_block[block] : F(0), kMaxBlocks, combine);
  }
#endif
  return value;
}

template <class F>
__device__ F sum(F value) {
  return reduce(value, [](F a, F b) { return a + b; });
}

}  // namespace team
