// The host's twin of cuda_src/ptx/memory.cuh. Prefetches and cache hints do nothing.
#pragma once

#include "common/types.cuh"

inline void prefetch_to_l2(const void*, u32) {}
inline void prefetch_line(const void*) {}
inline void compute_here(const void*) {}
inline u64 l2_policy(bool) { return 0; }
inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
inline int load_relaxed(const void* address) { return *static_cast<const int*>(address); }
inline u32 load_shared(u32 at) { return *static_cast<u32*>(__cvta_shared_to_generic(at)); }

inline void cp_async(void* shared, const void* global) {
  emulator::start_copy(shared, global, 16, 0);
}
inline void cp_async_or_zeros(u32 shared, const void* global, bool wanted) {
  emulator::start_copy(__cvta_shared_to_generic(shared), global, 16, wanted ? 0 : 16);
}
inline void cp_async_wait_all() { emulator::commit_copies(), emulator::await_copies(0); }

struct AsyncCopy {
  static constexpr bool kThroughRegisters = __CUDA_ARCH__ < 800;
  uint4 held;

  void start(bool wanted, u32 shared, const void* global, bool exists) {
    if (wanted && !kThroughRegisters) cp_async_or_zeros(shared, global, exists);
    if (wanted && kThroughRegisters) held = exists ? *static_cast<const uint4*>(global) : uint4{};
  }
  void finish(bool wanted, u32 shared) const {
    if (wanted && kThroughRegisters) *static_cast<uint4*>(__cvta_shared_to_generic(shared)) = held;
  }
};

template <int N>
struct alignas(N * sizeof(u32)) Words {
  u32 at[N];
};

template <int N>
void load_once_if(bool wanted, const void* address, u32 (&words)[N]) {
  if (wanted) memcpy(words, static_cast<const Words<N>*>(address)->at, sizeof words);
}
template <int N>
void load_once_if(bool wanted, const void* address, u64, u32 (&words)[N]) {
  load_once_if(wanted, address, words);
}
inline void load_once_if(bool wanted, const void* address, u64, HalfWord& half) {
  if (wanted) half.bits = *static_cast<const u16*>(address);
}
template <int N>
void store_words(void* address, const u32 (&words)[N]) {
  *static_cast<Words<N>*>(address) = __builtin_bit_cast(Words<N>, words);
}
template <class Word>
void store_if(bool wanted, void* address, Word word) {
  if (wanted) *static_cast<Word*>(address) = word;
}
