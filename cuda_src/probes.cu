// What cukern.testing runs before the kernel under test, to bring its faults out.
#include "common/types.cuh"

__device__ inline void spin(i64 cycles) {
  for (const i64 start = clock64(); clock64() - start < cycles;) {
  }
}

// Keeps a stream busy, so that work which is on another stream by mistake overtakes it.
__global__ void stall(i64 cycles) { spin(cycles); }

// Shared memory is not cleared between kernels. One that reads it too early often finds the right
// values there, from its own last run; after this, it finds `word`. A block takes all the shared
// memory of a multiprocessor, and stays until the others have theirs, so that none is missed.
__global__ void poison_shared(u32 word, u32 words, i64 cycles) {
  extern __shared__ volatile u32 shared[];
  for (u32 i = threadIdx.x; i < words; i += blockDim.x) shared[i] = word;
  spin(cycles);
}
