// Instructions that CUDA C++ offers only through headers that take NVRTC seconds to compile.
#pragma once

#include "numeric.cuh"

constexpr int kWarpSize = 32;
constexpr u32 kWholeWarp = 0xffffffff;

// Lets the next kernel start, once a thread of every block has called this or the block has ended.
__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Programmatic dependent launch, on sm_90 and later. A kernel declared with `overlaps=True` may
// start while the one before it still runs, which hides its launch and its index arithmetic. It
// must call this before it reads or writes any global memory. Its pointers must not be
// __restrict__, which would let the compiler move loads above the wait.
template <bool kAdmitNext = true>
__device__ void await_earlier_kernels() {
  if (kAdmitNext) admit_next_kernel();
#if __CUDA_ARCH__ >= 900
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

// The same for one line of 128 bytes, which the lanes of a warp can ask for side by side.
__device__ inline void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

__device__ inline u32 shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Copies 16 aligned bytes. From sm_80 on they pass through no register, so a thread can have any
// number in flight. They have arrived once the thread has called finish_copies_to_shared().
// L2 fetches the 256 bytes around them, which suits short runs whose neighbours come next.
__device__ inline void start_copy_to_shared(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;"
               :
               : "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global))
               : "memory");
#else
  *static_cast<uint4*>(shared) = *static_cast<const uint4*>(global);
#endif
}

__device__ inline void finish_copies_to_shared() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

#if __CUDA_ARCH__ >= 800
// The same, but a copy that is not `wanted` reads nothing, and gives zeros.
__device__ inline void start_copy_or_zeros(u32 shared, const void* global, bool wanted) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :
               : "r"(shared), "l"(__cvta_generic_to_global(global)), "r"(wanted ? 16 : 0)
               : "memory");
}

// For a load that takes a policy. Bytes that are read once should be the first to leave L2.
__device__ inline u64 l2_policy(bool read_once) {
  u64 first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return read_once ? first : normal;
}
#endif

// A store under a predicate. For an `if`, the compiler also branches round the work on the value.
template <class Word>
__device__ void store_if(bool wanted, void* address, Word word) {
  const u64 to = __cvta_generic_to_global(address);
  if constexpr (kSame<Word, u32>) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u32 [%1], %2;}"
                 :
                 : "r"(u32(wanted)), "l"(to), "r"(word)
                 : "memory");
  } else {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.u16 [%1], %2;}"
                 :
                 : "r"(u32(wanted)), "l"(to), "h"(word)
                 : "memory");
  }
}
