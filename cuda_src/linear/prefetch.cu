// Asks L2 for a share of a layer's tiles, while the kernels before the layer leave memory idle.
//
//   the tiles   | run 0 |         | run 1 |         | run 2 |         | ...
//               |<--- period ---->|
//
// The runs are spread evenly. Decoding is not much quicker than memory, so a layer gains little
// from a start that is all in L2. But with hits and misses in turn, its memory traffic falls
// throughout.
#include "ptx/memory.cuh"

// A run is blockDim.x cache lines, and a block takes blockDim.y runs at a time.
__global__ void prefetch(const u8* tiles, u64 period, u32 runs) {
#pragma unroll 1
  for (u32 run = blockIdx.x * blockDim.y + threadIdx.y; run < runs; run += gridDim.x * blockDim.y) {
    prefetch_line(tiles + run * period + threadIdx.x * kCacheLineBytes);
  }
}
