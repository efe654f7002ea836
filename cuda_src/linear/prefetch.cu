// Asks L2 for a share of a layer's tiles, while the kernels before the layer leave memory idle.
//
//   the tiles   | run 0 |         | run 1 |         | run 2 |         | ...
//               |<--- period ---->|
//
// The runs are spread evenly. A layer dequantizes its tiles not much faster than memory delivers
// them, so it would gain little if its first tiles were all in L2. With hits and misses in turn,
// it needs less bandwidth from start to end.
//
// The requests are paced by the clock, since no thread waits for a prefetch. A burst of them would
// delay the loads of concurrent kernels by as much as it saves.
#include "ptx/memory.cuh"

constexpr int kSleepNanoseconds = 40;

// A block is one warp. It asks for a run, a cache line in each lane, every `interval` clocks.
__global__ void __launch_bounds__(kWarpSize)
    prefetch(const u8* tiles, u64 period, u32 runs, u32 interval) {
  u32 due = clock();
#pragma unroll 1
  for (u32 run = blockIdx.x; run < runs; run += gridDim.x) {
    prefetch_line(tiles + run * period + threadIdx.x * kCacheLineBytes);
    for (due += interval; int(u32(clock()) - due) < 0;) __nanosleep(kSleepNanoseconds);
  }
}
