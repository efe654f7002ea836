// A warp's 16 rows of attention on the tensor cores, apart from the two products themselves.
#pragma once

#include "attention/problem.cuh"
#include "common/vector.cuh"
#include "ptx/mma.cuh"

// Swaps word i of lane j with word j of lane i, in each quad. That turns 16 adjacent bytes a lane,
// which memory wants, into the pairs that the tensor cores want, and back.
template <class T>
__device__ Vector<T> transposed_in_quad(Vector<T> vector) {
#pragma unroll
  for (int distance = 1; distance < kQuad; distance *= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (i & distance) continue;
      u32 &low = vector.words[i], &high = vector.words[i + distance];
      const u32 other = __shfl_xor_sync(kWholeWarp, upper ? low : high, distance);
      low = upper ? other : low, high = upper ? high : other;
    }
  }
  return vector;
}

// A thread's part of its two rows of q, as it lies in memory, with zeros past the width.
template <class T, int kWidth>
struct Queries {
  Vector<T> vectors[kWidth / 32][2];

  __device__ void fetch(const Problem& problem, const Heads<const T>& q, Job job, int row) {
    const int first = threadIdx.x % kQuad * 8;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const T* head = problem.head(q, job, min(row + 8 * r, problem.rows() - 1));
#pragma unroll
      for (int i = 0; i < kWidth / 32; ++i) {
        const int column = first + 32 * i;
        vectors[i][r] = column < problem.width ? load(head + column) : Vector<T>{};
      }
    }
  }

  __device__ void arrange(Fragment (&fragments)[kWidth / 16]) const {
#pragma unroll
    for (int i = 0; i < kWidth / 16; ++i) {
      const Vector<T> pairs = transposed_in_quad(vectors[i / 2][i % 2]);
#pragma unroll
      for (int w = 0; w < 4; ++w) fragments[i / 2 * 2 + w / 2][w % 2 * 2 + i % 2] = pairs.words[w];
    }
  }
};

// The online softmax of a thread's two rows, `row` and `row + 8`, over kKeys keys at a time.
// Weights are relative to the largest score so far, and the accumulator is rescaled when it rises.
template <class T, int kKeys, int kWidth>
struct Softmax {
  int visible[2];
  float row_max[2] = {kNoScore, kNoScore};
  float row_sum[2] = {};  // of the weights in this thread's columns
  float correction[2];

  __device__ Softmax(const Problem& problem, int row, int length)
      : visible{problem.visible(row, length), problem.visible(row + 8, length)} {}

  // Hides the keys that a row does not see, those before key 0 among them.
  __device__ void mask(Accumulator<kKeys>& scores, int first_key) const {
    const u32 first = first_key + threadIdx.x % kQuad * 2;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (first + i / 4 * 8 + i % 2 >= u32(visible[i / 2 % 2])) scores[i] = -infinity();
    }
  }

  // Turns the scores S into the weights P, and updates each row's maximum and sum.
  __device__ void exponentiate(Accumulator<kKeys>& scores, float scale) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto score = [&](int i) -> float& { return scores[i / 2 * 4 + 2 * r + i % 2]; };
      float new_max = row_max[r];
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) new_max = fmaxf(new_max, score(i));
      new_max = fmaxf(new_max, __shfl_xor_sync(kWholeWarp, new_max, 1));
      new_max = fmaxf(new_max, __shfl_xor_sync(kWholeWarp, new_max, 2));
      correction[r] = exp2f((row_max[r] - new_max) * scale);
      row_max[r] = new_max;
      row_sum[r] *= correction[r];
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i)
        row_sum[r] += score(i) = exp2f((score(i) - new_max) * scale);
    }
  }

  // Rounds P to T. The accumulator of one product lies just as the A operand of the next.
  __device__ static void round(const Accumulator<kKeys>& weights,
                               Fragment (&fragments)[kKeys / 16]) {
#pragma unroll
    for (int f = 0; f < kKeys / 16; ++f) {
      const auto rounded = Vector<T>::of([&](int i) { return weights[8 * f + i]; });
#pragma unroll
      for (int w = 0; w < 4; ++w) fragments[f][w] = rounded.words[w];
    }
  }

  __device__ void rescale(Accumulator<kWidth>& acc) const {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) acc[i] *= correction[i / 2 % 2];
  }

  __device__ float quad_sum(int r) const {
    const float half = row_sum[r] + __shfl_xor_sync(kWholeWarp, row_sum[r], 1);
    return half + __shfl_xor_sync(kWholeWarp, half, 2);
  }

  // Normalises and stores rows that have seen all their keys.
  __device__ void epilogue(const Accumulator<kWidth>& acc, const Problem& problem,
                           const Heads<T>& out, Job job, int row, float blank) const {
    const int first = threadIdx.x % kQuad * 8;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float factor = 1 / quad_sum(r);
      T* const head = problem.head(out, job, row + 8 * r);
#pragma unroll
      for (int i = 0; i < kWidth / 32; ++i) {
        auto vector = transposed_in_quad(
            Vector<T>::of([&](int j) { return acc[16 * i + j / 2 * 4 + 2 * r + j % 2] * factor; }));
        if (!visible[r]) vector = Vector<T>::of([&](int) { return blank; });
        const int column = first + 32 * i;
        if (row + 8 * r < problem.rows() && column < problem.width) store(head + column, vector);
      }
    }
  }
};
