// The threads that share one row, from part of a warp to a cluster of blocks.
//
// The shape of the launch says which:
//   blockDim.x   a team's threads in this block: a power of two up to 32, or a multiple of 32
//   blockDim.y   teams in a block; more than 1 only if blockDim.x <= 32. Blocks hold whole warps.
//   gridDim.y    blocks in a team, launched as one cluster; more than 1 only on sm_90 and later
#pragma once

#include "common/numeric.cuh"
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

struct Plus {
  __device__ float operator()(float a, float b) const { return add(a, b); }

  template <class F>
  __device__ F operator()(F a, F b) const {
    return a + b;
  }
};

struct Larger {
  template <class F>
  __device__ F operator()(F a, F b) const {
    return max(a, b);
  }
};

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

// Makes each member's writes visible to the other members in its block.
__device__ inline void sync_in_block() { blockDim.x > kWarpSize ? __syncthreads() : __syncwarp(); }

// The same for all members. If there is a Reducer, it must have had its first use.
__device__ inline void sync() {
#if __CUDA_ARCH__ >= 900
  if (gridDim.y > 1) return cluster_sync();
#endif
  sync_in_block();
}

// A variable in shared memory, as one of the team's blocks has it.
template <class T>
__device__ T* in_block(T* shared, u32 block) {
#if __CUDA_ARCH__ >= 900
  if (gridDim.y > 1) return ::in_block(shared, block);
#endif
  return shared;
}

// All-reduces over a team, in an order fixed by its shape: lanes, then warps, then blocks. Every
// thread of a kernel makes one Reducer, and they all use it equally often, and at least once.
//
// Reductions take two sets of slots in turn. The barrier in each then also shows that all have
// read the slots of the one before.
class Reducer {
 public:
  __device__ Reducer() {
#if __CUDA_ARCH__ >= 900
    if (gridDim.y == 1) return;
    if (threadIdx.x == 0) {
      for (Slots& each : both_slots()) each.delivered.init(1);
      Barrier::fence_init();
    }
    cluster_arrive_relaxed();
#endif
  }

  // across_lanes(value, width) must reduce each run of `width` lanes, as warp_reduce() does, and
  // must ignore `neutral`.
  template <class F, class AcrossLanes>
  __device__ F operator()(F value, F neutral, AcrossLanes across_lanes) {
    static_assert(sizeof(F) == sizeof(u32) || sizeof(F) == sizeof(Slot));
    if (blockDim.x <= kWarpSize) return across_lanes(value, blockDim.x);

    const auto across_slots = [&](const Slot* slots, u32 count, int width) {
      F each = neutral;
      if (threadIdx.x % width < count) memcpy(&each, &slots[threadIdx.x % width], sizeof(F));
      return across_lanes(each, width);
    };
    Slots& slots = both_slots()[uses_ % 2];
    value = across_lanes(value, kWarpSize);
    if (threadIdx.x % kWarpSize == 0) slots.of_warp[threadIdx.x / kWarpSize] = Slot::of(value);
    __syncthreads();
    value = across_slots(slots.of_warp, blockDim.x / kWarpSize, kMaxWarps);
#if __CUDA_ARCH__ >= 900
    if (gridDim.y > 1) {
      all_gather(value, slots);
      value = across_slots(slots.of_block, gridDim.y, kMaxBlocks);
    }
#endif
    ++uses_;
    return value;
  }

  // For a `combine` of two values, to which zero is neutral.
  template <class F, class Combine>
  __device__ F operator()(F value, Combine combine) {
    return (*this)(value, F(0), [=](F own, int width) { return warp_reduce(own, width, combine); });
  }

  // Two sums for the cost of one.
  __device__ float2 sums(float first, float second) {
    return (*this)(float2{first, second}, float2{}, [](float2 own, int width) {
      return float2{warp_reduce(own.x, width, Plus()), warp_reduce(own.y, width, Plus())};
    });
  }

 private:
  static constexpr int kMaxWarps = kMaxThreads / kWarpSize;

  struct alignas(8) Slot {
    u32 words[2];

    template <class F>
    __device__ static Slot of(F value) {
      Slot slot = {};
      memcpy(&slot, &value, sizeof value);
      return slot;
    }
  };

  struct Slots {
    Slot of_warp[kMaxWarps];
#if __CUDA_ARCH__ >= 900
    Slot of_block[kMaxBlocks];
    Barrier delivered;
#endif
  };

  __device__ static auto both_slots() -> Slots (&)[2] {
    __shared__ Slots slots[2];
    return slots;
  }

#if __CUDA_ARCH__ >= 900
  // Stores and a cluster_sync() would do too, but for the cost of its fence.
  template <class F>
  __device__ void all_gather(F value, Slots& slots) const {
    if (uses_ == 0) cluster_wait();  // no block may send before all are ready to receive
    if (threadIdx.x == 0) slots.delivered.arrive_expecting(gridDim.y * sizeof(F));
    if (const u32 receiver = threadIdx.x; receiver < gridDim.y) {
      const Slot own = Slot::of(value);
#pragma unroll
      for (u32 w = 0; w < sizeof(F) / sizeof(u32); ++w) {
        send(receiver, &slots.of_block[blockIdx.y].words[w], own.words[w], slots.delivered);
      }
    }
    slots.delivered.wait_for_cluster(uses_ / 2 % 2);
  }
#endif

  u32 uses_ = 0;
};

}  // namespace team
