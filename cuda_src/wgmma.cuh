// Hopper's warpgroup matrix product, which only sm_90a has.
//
// Four warps add A (64 x 16, from their registers) times B (16 x N, from shared memory) to sums in
// their registers. They go on running meanwhile, and may touch neither until wgmma_wait().
#pragma once

#include "mma.cuh"

enum Accumulation { kReplace, kAdd };
enum Contiguity { kAlongK, kAlongN };  // of B

// Describes a B in rows of 128 bytes, as the copy engine swizzles them. If they run along N, the
// next 64 columns are `panel_bytes` further on. Adding n moves the whole on by 16 n bytes.
__device__ inline u64 swizzled_operand(u32 address, u32 panel_bytes = 0) {
  constexpr u64 kEightRowsApart = u64(8 * 128 / 16) << 32, kSwizzle128 = u64(1) << 62;
  constexpr u32 kWithinBlock = 0x3ffff;  // in a cluster, the higher bits have the block's rank
  return (address & kWithinBlock) / 16 | panel_bytes / 16 << 16 | kEightRowsApart | kSwizzle128;
}

// Comes before a batch of products.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Comes between plain stores to an operand in shared memory and the barrier before its products.
__device__ inline void publish_to_wgmma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Comes between writing Fragments and the products that read them. If the compiler left any of the
// writing until after it, the assembler would make every product wait for the one before.
template <int kCount>
__device__ void wgmma_fence(Fragment (&fragments)[kCount]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) asm volatile("" : "+r"(fragments[i / 4][i % 4]));
  wgmma_fence();
}

// Closes a batch of products.
__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all batches but the last kPending.
template <int kPending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler takes a product to be finished once it is issued. After the wait, this keeps it from
// having read the sums any sooner.
template <int kCount>
__device__ void wgmma_settle(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// Inline PTX has no arrays: each register must be named once in the text, and once as an operand.
// clang-format off
#define TEN(n) ",%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9"
#define FIRST_10 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9"
#define FIRST_30 FIRST_10 TEN(1) TEN(2)
#define FIRST_60 FIRST_30 TEN(3) TEN(4) TEN(5)
#define FIRST_90 FIRST_60 TEN(6) TEN(7) TEN(8)
#define FIRST_120 FIRST_90 TEN(9) TEN(10) TEN(11)
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64(i) SUMS_16(i), SUMS_16(i + 16), SUMS_16(i + 32), SUMS_16(i + 48)
#define TYPED(n, type, operands, ...)                                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" operands     \
               : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),               \
                 "n"(int(kAccumulation)), "n"(int(kContiguity)))
#define WGMMA(n, ...)                                                                            \
  if constexpr (N == n && kSame<T, f16>) TYPED(n, "f16", __VA_ARGS__);                           \
  if constexpr (N == n && kSame<T, bf16>) TYPED(n, "bf16", __VA_ARGS__)

// sums += a * b, or with kReplace, sums = a * b.
template <class T, int N, Accumulation kAccumulation = kAdd, Contiguity kContiguity = kAlongK>
__device__ void wgmma(Sums<N>& sums, const Fragment& a, u64 b) {
  static_assert((N >= 8 && N <= 256 && (N & (N - 1)) == 0) || N == 96 || N == 192);
  WGMMA(8, "%0,%1,%2,%3}, {%4,%5,%6,%7}, %8, %9, 1, 1, %10;", SUMS_4(0));
  WGMMA(16, "%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12, %13, 1, 1, %14;",
        SUMS_4(0), SUMS_4(4));
  WGMMA(32, FIRST_10 ",%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20, %21, 1, 1, %22;", SUMS_16(0));
  WGMMA(64, FIRST_30 ",%30,%31}, {%32,%33,%34,%35}, %36, %37, 1, 1, %38;",
        SUMS_16(0), SUMS_16(16));
  WGMMA(96, FIRST_30 TEN(3) ",%40,%41,%42,%43,%44,%45,%46,%47},"
        " {%48,%49,%50,%51}, %52, %53, 1, 1, %54;", SUMS_16(0), SUMS_16(16), SUMS_16(32));
  WGMMA(128, FIRST_60 ",%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, %69, 1, 1, %70;", SUMS_64(0));
  WGMMA(192, FIRST_90 ",%90,%91,%92,%93,%94,%95},"
        " {%96,%97,%98,%99}, %100, %101, 1, 1, %102;", SUMS_64(0), SUMS_16(64), SUMS_16(80));
  WGMMA(256, FIRST_120 ",%120,%121,%122,%123,%124,%125,%126,%127},"
        " {%128,%129,%130,%131}, %132, %133, 1, 1, %134;", SUMS_64(0), SUMS_64(64));
}

// The same for 64 columns, with A in shared memory too.
template <class T, Accumulation kAccumulation>
__device__ void wgmma_from_shared(Sums<64>& sums, u64 a, u64 b) {
#define FROM_SHARED(type)                                                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" FIRST_30         \
               ",%30,%31}, %32, %33, %34, 1, 1, 0, 0;"                                           \
               : SUMS_16(0), SUMS_16(16) : "l"(a), "l"(b), "n"(int(kAccumulation)))
  if constexpr (kSame<T, f16>) FROM_SHARED("f16");
  if constexpr (kSame<T, bf16>) FROM_SHARED("bf16");
}
// clang-format on

#undef TEN
#undef FIRST_10
#undef FIRST_30
#undef FIRST_60
#undef FIRST_90
#undef FIRST_120
#undef SUMS_4
#undef SUMS_16
#undef SUMS_64
#undef TYPED
#undef WGMMA
#undef FROM_SHARED
