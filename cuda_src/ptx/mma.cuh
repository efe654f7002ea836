// mma.sync, ldmatrix and movmatrix: one warp's matrix product on the tensor cores.
#pragma once

#include "common/types.cuh"

// A warp has 16 rows, and g = lane / 4, t = lane % 4. Of the A operand, a thread holds a pair at
// each of (g, 2t), (g + 8, 2t), (g, 2t + 8) and (g + 8, 2t + 8).
using Fragment = u32[4];

// Of every 8 of N columns, a thread holds (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).
template <int N>
using Accumulator = float[N / 2];

constexpr int kQuad = 4;  // the lanes that share a row

// The type in which the tensor cores take values of T. Turing's have no bfloat16.
template <class T>
#if __CUDA_ARCH__ >= 800
using Operand = T;
#else
using Operand = f16;
#endif

// Adds A (16 x 16) times B (16 x 8) to the four accumulators at `d`. Of B, a thread has a pair at
// (2t, g), and one at (2t + 8, g).
template <class T>
__device__ void mma(float* d, const Fragment& a, u32 b0, u32 b1) {
  static_assert(kSame<T, Operand<T>>);
#if __CUDA_ARCH__ >= 800
#define MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<T, f16>) MMA("f16");
  if constexpr (kSame<T, bf16>) MMA("bf16");
#undef MMA
#else
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
  }
#endif
}

// From sm_80 on: mma() for A (16 x 8) and B (8 x 8) in TF32, where a word holds one value.
__device__ inline void mma_tf32(float* d, const Fragment& a, u32 b0, u32 b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Transposes an 8 x 8 matrix in which a thread has the pair at (g, 2t).
__device__ inline u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Four 8 x 8 matrices from shared memory, as mma() takes them. Each lane gives one row's address.
template <bool kTransposed>
__device__ uint4 load_matrices(u32 row) {
  uint4 m;
#define LDMATRIX(how)                                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)                              \
               : "r"(row)                                                                \
               : "memory")
  if constexpr (kTransposed) LDMATRIX(".trans");
  if constexpr (!kTransposed) LDMATRIX("");
#undef LDMATRIX
  return m;
}

// The first two of them, whose rows lanes 0 to 15 give.
__device__ inline uint4 load_two_matrices(u32 row) {
  uint4 m{};
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(m.x), "=r"(m.y)
               : "r"(row)
               : "memory");
  return m;
}
