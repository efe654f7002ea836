// CUDA C++ for a host compiler: its keywords, barriers, warp functions and atomics.
#pragma once

#include <assert.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdio.h>

#include "cuda_intrinsics.h"
#include "emulator.h"

#define __CUDA_ARCH__ CUKERN_ARCH  // only now, so that NVIDIA's headers give their host code
#undef __shared__
#define __shared__ thread_local __attribute__((used))
#define __launch_bounds__(...)
#define __noinline__
#define CUKERN_UNCHECKED __attribute__((no_sanitize("thread", "undefined")))

// Inline PTX is a fault where it runs, with or without the `volatile`.
constexpr int cukern_ptx = 0;
#define asm (emulator::fault("runs inline PTX, which the emulator cannot"), 0) + cukern_ptx
#define cukern_ptx(...) 0
#define volatile(...)
#define __volatile__(...)

extern const uint3 threadIdx, blockIdx;
extern const dim3 blockDim, gridDim;
constexpr int warpSize = 32;

namespace emulator {

inline int block_size() { return blockDim.x * blockDim.y * blockDim.z; }
inline int lane() {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % warpSize;
}

template <class T>
struct Lanes {
  T of[warpSize];
  unsigned present;

  Lanes(const T& own, unsigned mask = ~0u) { present = all_gather(mask, &own, sizeof own, of); }
};

// A `source` past the caller's group of `width` lanes gives the caller its own value.
template <class T>
T shuffle(unsigned mask, T value, int source, int width) {
  return Lanes<T>(value, mask).of[source / width > lane() / width ? lane() : source];
}

template <class T, class U, class Combine>
CUKERN_UNCHECKED T atomic(T* address, U operand, Combine combine) {
  check_access(address, sizeof(T), true, sizeof(T));
  const T old = *address;
  *address = combine(old, T(operand));
  return old;
}

}  // namespace emulator

inline void __trap() { emulator::fault("calls __trap()"); }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __nanosleep(unsigned) {}
inline size_t __cvta_generic_to_shared(const void* p) {
  return static_cast<const char*>(p) - emulator::shared_memory();
}
inline void* __cvta_shared_to_generic(size_t at) { return emulator::shared_memory() + at; }

inline int __syncthreads_count(bool vote, int line = __builtin_LINE()) {
  return emulator::barrier(0, emulator::block_size(), true, line, vote);
}
inline void __syncthreads(int line = __builtin_LINE()) { __syncthreads_count(false, line); }
#define __syncthreads_or(vote) int(__syncthreads_count(vote) > 0)
#define __syncthreads_and(vote) int(__syncthreads_count(!(vote)) == 0)

inline void __syncwarp(unsigned mask = ~0u) { emulator::Lanes<char>(0, mask); }
inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const emulator::Lanes<int> votes(vote, mask);
  unsigned ballot = 0;
  for (int lane = 0; lane < warpSize; ++lane) ballot |= unsigned(votes.of[lane] == 1) << lane;
  return ballot & votes.present;
}
inline int __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, bool vote) { return __ballot_sync(mask, !vote) == 0; }

#define CUKERN_SHUFFLE(name, source)                            \
  template <class T>                                            \
  T name(unsigned mask, T value, int n, int width = warpSize) { \
    const int own = emulator::lane();                           \
    return emulator::shuffle(mask, value, source, width);       \
  }
CUKERN_SHUFFLE(__shfl_sync, own - own % width + (n & (width - 1)))
CUKERN_SHUFFLE(__shfl_up_sync, own % width < n ? own : own - n)
CUKERN_SHUFFLE(__shfl_down_sync, own + n)
CUKERN_SHUFFLE(__shfl_xor_sync, own ^ n)

#define CUKERN_ATOMIC(name, result)                                                        \
  template <class T, class U>                                                              \
  T name(T* address, U operand) {                                                          \
    return emulator::atomic(address, operand, [](T old, T value) -> T { return result; }); \
  }
CUKERN_ATOMIC(atomicAdd, old + value)
CUKERN_ATOMIC(atomicSub, old - value)
CUKERN_ATOMIC(atomicExch, value)
CUKERN_ATOMIC(atomicMin, min(old, value))
CUKERN_ATOMIC(atomicMax, max(old, value))
CUKERN_ATOMIC(atomicAnd, (old & value))
CUKERN_ATOMIC(atomicOr, old | value)
CUKERN_ATOMIC(atomicXor, old ^ value)
CUKERN_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
CUKERN_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
template <class T, class U, class V>
T atomicCAS(T* address, U wanted, V operand) {
  return emulator::atomic(address, operand,
                          [=](T old, T value) { return old == T(wanted) ? value : old; });
}
