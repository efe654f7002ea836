// wgmma and setmaxnreg: Hopper's asynchronous warpgroup matrix product, which only sm_90a has.
//
// Four warps add A (64 x 16, from their registers) times B (16 x N, from shared memory) to their
// accumulators. They go on running meanwhile, and may touch neither until wgmma_wait().
#pragma once

#include "ptx/mma.cuh"

enum Accumulation { kReplace, kAdd };
enum Contiguity { kAlongK, kAlongN };  // of B

// A whole warpgroup gives up all but kCount registers a thread, so that another can claim them.
template <int kCount>
__device__ void keep_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// The matrix descriptor of a B in rows of 128 bytes, as TMA swizzles them. If they run along N, the
// next 64 columns are `panel_bytes` further on. Adding n moves the whole on by 16 n bytes.
__device__ inline u64 matrix_descriptor(u32 address, u32 panel_bytes = 0) {
  constexpr u64 kEightRowsApart = u64(8 * 128 / 16) << 32, kSwizzle128 = u64(1) << 62;
  constexpr u32 kWithinBlock = 0x3ffff;  // in a cluster, the higher bits have the block's rank
  return (address & kWithinBlock) / 16 | panel_bytes / 16 << 16 | kEightRowsApart | kSwizzle128;
}

// Orders earlier register writes before a group of products.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Lets wgmma read what plain stores or cp.async have written, once this thread can see that.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// wgmma_fence() for products that read these Fragments. If the compiler left any write to them
// until after the fence, the assembler would make every product wait for the one before.
template <int kCount>
__device__ void wgmma_fence(Fragment (&fragments)[kCount]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) asm volatile("" : "+r"(fragments[i / 4][i % 4]));
  wgmma_fence();
}

// Closes a group of products.
__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all groups but the last kPending.
template <int kPending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler takes a product to be finished once it is issued. After the wait, this keeps it from
// having read the accumulator any sooner.
template <int kCount>
__device__ void fence_accumulator(float (&acc)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(acc[i])::"memory");
}

// Inline PTX has no arrays: each register must be named once in the text, and once as an operand.
// clang-format off
#define TEN(n) ",%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9"
#define FIRST_10 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9"
#define FIRST_30 FIRST_10 TEN(1) TEN(2)
#define FIRST_60 FIRST_30 TEN(3) TEN(4) TEN(5)
#define FIRST_90 FIRST_60 TEN(6) TEN(7) TEN(8)
#define FIRST_120 FIRST_90 TEN(9) TEN(10) TEN(11)
#define ACC_4(i) "+f"(acc[i]), "+f"(acc[i + 1]), "+f"(acc[i + 2]), "+f"(acc[i + 3])
#define ACC_16(i) ACC_4(i), ACC_4(i + 4), ACC_4(i + 8), ACC_4(i + 12)
#define ACC_64(i) ACC_16(i), ACC_16(i + 16), ACC_16(i + 32), ACC_16(i + 48)
#define TYPED(n, type, operands, ...)                                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" operands     \
               : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),               \
                 "n"(int(kAccumulation)), "n"(int(kContiguity)))
#define WGMMA(n, ...)                                                                            \
  if constexpr (N == n && kSame<T, f16>) TYPED(n, "f16", __VA_ARGS__);                           \
  if constexpr (N == n && kSame<T, bf16>) TYPED(n, "bf16", __VA_ARGS__)

// acc += a * b, or with kReplace, acc = a * b.
template <class T, int N, Accumulation kAccumulation = kAdd, Contiguity kContiguity = kAlongK>
__device__ void wgmma(Accumulator<N>& acc, const Fragment& a, u64 b) {
  static_assert((N >= 8 && N <= 256 && (N & (N - 1)) == 0) || N == 96 || N == 192);
  WGMMA(8, "%0,%1,%2,%3}, {%4,%5,%6,%7}, %8, %9, 1, 1, %10;", ACC_4(0));
  WGMMA(16, "%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12, %13, 1, 1, %14;",
        ACC_4(0), ACC_4(4));
  WGMMA(32, FIRST_10 ",%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20, %21, 1, 1, %22;", ACC_16(0));
  WGMMA(64, FIRST_30 ",%30,%31}, {%32,%33,%34,%35}, %36, %37, 1, 1, %38;",
        ACC_16(0), ACC_16(16));
  WGMMA(96, FIRST_30 TEN(3) ",%40,%41,%42,%43,%44,%45,%46,%47},"
        " {%48,%49,%50,%51}, %52, %53, 1, 1, %54;", ACC_16(0), ACC_16(16), ACC_16(32));
  WGMMA(128, FIRST_60 ",%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, %69, 1, 1, %70;", ACC_64(0));
  WGMMA(192, FIRST_90 ",%90,%91,%92,%93,%94,%95},"
        " {%96,%97,%98,%99}, %100, %101, 1, 1, %102;", ACC_64(0), ACC_16(64), ACC_16(80));
  WGMMA(256, FIRST_120 ",%120,%121,%122,%123,%124,%125,%126,%127},"
        " {%128,%129,%130,%131}, %132, %133, 1, 1, %134;", ACC_64(0), ACC_64(64));
}

// wgmma() with A in shared memory too.
#undef TYPED
#define TYPED(n, type, operands, ...)                                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" operands     \
               ", 1, 1, 0, 0;" : __VA_ARGS__ : "l"(a), "l"(b), "n"(int(kAccumulation)))

template <class T, int N, Accumulation kAccumulation>
__device__ void wgmma_from_shared(Accumulator<N>& acc, u64 a, u64 b) {
  static_assert(N == 80 || N == 128);
  WGMMA(80, FIRST_30 TEN(3) "}, %40, %41, %42", ACC_16(0), ACC_16(16), ACC_4(32), ACC_4(36));
  WGMMA(128, FIRST_60 ",%60,%61,%62,%63}, %64, %65, %66", ACC_64(0));
}
// clang-format on

#undef TEN
#undef FIRST_10
#undef FIRST_30
#undef FIRST_60
#undef FIRST_90
#undef FIRST_120
#undef ACC_4
#undef ACC_16
#undef ACC_64
#undef TYPED
#undef WGMMA
