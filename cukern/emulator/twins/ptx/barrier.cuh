// The host's twin of cuda_src/ptx/barrier.cuh, less Hopper's mbarrier.
#pragma once

#include "ptx/memory.cuh"

inline void named_barrier_sync(u32 number, u32 warps) {
  emulator::barrier(number, warps * kWarpSize, true);
}
inline void named_barrier_arrive(u32 number, u32 warps) {
  emulator::barrier(number, warps * kWarpSize, false);
}
