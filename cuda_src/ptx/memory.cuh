// Loads, stores, prefetches and cp.async, with the cache hints that CUDA C++ has no words for.
#pragma once

#include "common/types.cuh"

// Prefetches `count` elements in one instruction, with no register held for them, from sm_90 on.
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

// Prefetches one line of 128 bytes into L2. The lanes of a warp can do so side by side.
__device__ inline void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// Makes the compiler compute an address by this line, and not sink that down to its first use.
__device__ inline void compute_here(const void* address) { asm volatile("" ::"l"(address)); }

__device__ inline u32 shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Copies 16 aligned bytes to shared memory. From sm_80 on they pass through no register, so a
// thread can have any number in flight. They have arrived once it has called cp_async_wait_all().
// L2 fetches the 256 bytes around them, which suits short runs whose neighbours come next.
__device__ inline void cp_async(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;"
               :
               : "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global))
               : "memory");
#else
  *static_cast<uint4*>(shared) = *static_cast<const uint4*>(global);
#endif
}

__device__ inline void cp_async_wait_all() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

#if __CUDA_ARCH__ >= 800
// A cp_async() that reads nothing and fills with zeros, unless it is `wanted`.
__device__ inline void cp_async_or_zeros(u32 shared, const void* global, bool wanted) {
  asm volatile(
      "{.reg .pred zeros; setp.eq.u32 zeros, %2, 0;"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, zeros;}"
      :
      : "r"(shared), "l"(__cvta_generic_to_global(global)), "r"(u32(wanted))
      : "memory");
}
#endif

// For a load that takes a policy, from sm_80 on. Bytes that are read once should leave L2 first.
// cp.async must not be given one: for sm_90, ptxas 13.0 can turn that into an illegal instruction.
__device__ inline u64 l2_policy(bool read_once) {
  u64 first = 0, normal = 0;
#if __CUDA_ARCH__ >= 800
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
#endif
  return read_once ? first : normal;
}

// A load that bypasses L1, and so leaves nothing stale there for a later one to find.
__device__ inline int load_relaxed(const void* address) {
  int word;
  asm volatile("ld.relaxed.gpu.s32 %0, [%1];" : "=r"(word) : "l"(address));
  return word;
}

__device__ inline u32 load_shared(u32 address) {
  u32 word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address));
  return word;
}

// A streaming load: it pushes nothing out of L1, and L2 fetches the whole line.
// Unless it is `wanted`, nothing is read, and `words` stay as they are.
__device__ inline void load_once_if(bool wanted, const void* address, u32 (&words)[4]) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %5, 0;"
      "@p ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "l"(__cvta_generic_to_global(address)), "r"(u32(wanted)));
}

// A streaming load under an l2_policy(). The normal policy can be 8% slower than none at all.
__device__ inline void load_once_if(bool wanted, const void* address, u64 policy, u32 (&words)[4]) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %5, 0;"
      "@p ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %6;}"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "l"(__cvta_generic_to_global(address)), "r"(u32(wanted)), "l"(policy));
#else
  load_once_if(wanted, address, words);
#endif
}

// The same streaming load, of 8, 4 or 2 bytes.
#if __CUDA_ARCH__ >= 800
#define LOAD_ONCE(type, words, address, wanted, policy) \
  "{.reg .pred p; setp.ne.u32 p, " wanted               \
  ", 0; @p ld.global.L1::no_allocate.L2::cache_hint"    \
  ".L2::128B" type " " words ", [" address "], " policy ";}"
#else
#define LOAD_ONCE(type, words, address, wanted, policy)                                      \
  "{.reg .pred p; setp.ne.u32 p, " wanted ", 0; @p ld.global.L1::no_allocate" type " " words \
  ", [" address "];}"
#endif

__device__ inline void load_once_if(bool wanted, const void* address, u64 policy, u32 (&words)[2]) {
  asm volatile(LOAD_ONCE(".v2.u32", "{%0, %1}", "%2", "%3", "%4")
               : "+r"(words[0]), "+r"(words[1])
               : "l"(__cvta_generic_to_global(address)), "r"(u32(wanted)), "l"(policy));
}

__device__ inline void load_once_if(bool wanted, const void* address, u64 policy, u32 (&word)[1]) {
  asm volatile(LOAD_ONCE(".u32", "%0", "%1", "%2", "%3")
               : "+r"(word[0])
               : "l"(__cvta_generic_to_global(address)), "r"(u32(wanted)), "l"(policy));
}

__device__ inline void load_once_if(bool wanted, const void* address, u64 policy, HalfWord& half) {
  asm volatile(LOAD_ONCE(".u16", "%0", "%1", "%2", "%3")
               : "+r"(half.bits)
               : "l"(__cvta_generic_to_global(address)), "r"(u32(wanted)), "l"(policy));
}
#undef LOAD_ONCE

// A cp_async_or_zeros() under a predicate, that has no wait in it on Turing either. There start()
// loads into registers, and finish() stores them. Call that, and then cp_async_wait_all().
struct AsyncCopy {
#if __CUDA_ARCH__ >= 800
  static constexpr bool kThroughRegisters = false;

  __device__ void start(bool wanted, u32 shared, const void* global, bool exists) {
    asm volatile(
        "{.reg .pred p, zeros; setp.ne.u32 p, %2, 0; setp.eq.u32 zeros, %3, 0;"
        "@p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, zeros;}"
        :
        : "r"(shared), "l"(__cvta_generic_to_global(global)), "r"(u32(wanted)), "r"(u32(exists))
        : "memory");
  }

  __device__ void finish(bool, u32) const {}
#else
  static constexpr bool kThroughRegisters = true;
  u32 words[4];

  __device__ void start(bool wanted, u32, const void* global, bool exists) {
    words[0] = words[1] = words[2] = words[3] = 0;
    load_once_if(wanted && exists, global, words);
  }

  __device__ void finish(bool wanted, u32 shared) const {
    uint4* target = static_cast<uint4*>(__cvta_shared_to_generic(shared));
    if (wanted) *target = {words[0], words[1], words[2], words[3]};
  }
#endif
};

// One store of 8 or 16 bytes. The compiler is apt to split a plain assignment into single words.
template <int kWords>
__device__ void store_words(void* address, const u32 (&w)[kWords]) {
  static_assert(kWords == 2 || kWords == 4);
  const u64 to = __cvta_generic_to_global(address);
  if constexpr (kWords == 2) {
    asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(to), "r"(w[0]), "r"(w[1]) : "memory");
  } else {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(to), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
                 : "memory");
  }
}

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
