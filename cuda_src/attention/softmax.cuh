// A warp's 16 rows of attention on the tensor cores, apart from the two products themselves.
#pragma once

#include "attention/partial.cuh"
#include "ptx/mma.cuh"

// Swaps word i of lane j with word j of lane i, in each quad. That turns the pairs that the tensor
// cores give into 16 adjacent bytes a lane, which memory wants.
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

// The online softmax of a thread's two rows, over kKeys keys at a time. `strip` is the first of the
// warp's rows in its job.
template <class T, int kKeys, int kValueWidth, bool kExtended>
struct Softmax {
  float row_max[2] = {kNoScore, kNoScore};
  float row_sum[2] = {};  // of the weights in this thread's columns
  float correction[2];
  bool must_rescale;  // the same in all lanes

  // The tile is `at_edge` unless all the job's rows see all its keys.
  __device__ static void mask(const Problem& problem, const Job& job, int strip, int first_key,
                              bool at_edge, Accumulator<kKeys>& scores) {
    if (!kExtended && !at_edge) return;
    const int first = first_key + threadIdx.x % kQuad * 2;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const RowScores<kPerRow, 2, 8, 4> of_row{scores + 2 * r, first};
      problem.mask_scores<T, kExtended>(job, row_of(job, strip, r), at_edge, of_row);
    }
  }

  // Turns the scores S into the weights P, and updates each row's maximum and sum. In most tiles no
  // maximum has to rise, and a weight then takes one FFMA and one MUFU.
  __device__ void exponentiate(Accumulator<kKeys>& scores, float scale) {
    float peak[2], offset[2];
    bool usual = true;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float chains[4];
#pragma unroll
      for (int i = 0; i < kPerRow; ++i) {
        chains[i % 4] = i < 4 ? scores[index(r, i)] : fmaxf(chains[i % 4], scores[index(r, i)]);
      }
      peak[r] = fmaxf(fmaxf(chains[0], chains[1]), fmaxf(chains[2], chains[3]));
      offset[r] = offset_of(r, scale), correction[r] = 1;
      usual &= (peak[r] - row_max[r]) * scale <= kMostLag && is_precise(offset[r]);
    }
    must_rescale = __any_sync(kWholeWarp, !usual);
    if (must_rescale) update_maxima(scores, scale, peak, offset);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      row_sum[i / 2 % 2] += scores[i] = exp2f(fmaf(scores[i], scale, offset[i / 2 % 2]));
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

  __device__ void rescale(Accumulator<kValueWidth>& acc) const {
    if (!must_rescale) return;
#pragma unroll
    for (int i = 0; i < kValueWidth / 2; ++i) acc[i] *= correction[i / 2 % 2];
  }

  __device__ void epilogue(const Problem& problem, const Arrays<T>& arrays, const Job& job,
                           int strip, const Accumulator<kValueWidth>& acc) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = row_of(job, strip, r), width = job.rows.has(row) ? problem.value_width : 0;
      const Query query = problem.query(job, row);
      const float sum = Quad::sum(row_sum[r]) + job.poison;
      if (problem.splits > 1) {
        store_partial({problem, arrays, query, int(blockIdx.y)}, width, acc, r, sum);
      } else {
        const float factor = normalizer(problem, arrays, query, row_max[r], sum);
        store_result(arrays.result(query), width, acc, r, factor);
      }
    }
  }

 private:
  using Quad = RowLanes<1, kQuad>;
  static constexpr int kPerRow = kKeys / 4;

  // Where the thread's i-th value of its row r lies in an Accumulator.
  __device__ static constexpr int index(int r, int i) { return i / 2 * 4 + 2 * r + i % 2; }

  __device__ static int row_of(const Job& job, int strip, int r) {
    return job.rows.first + strip + threadIdx.x % kWarpSize / kQuad + 8 * r;
  }

  // The part of an exponent that a whole row shares. Its rounding error must stay negligible.
  __device__ float offset_of(int r, float scale) const {
    return fmaf(-row_max[r], scale, kWeightShift<T>);
  }
  __device__ static bool is_precise(float offset) { return fabsf(offset) < 1024; }

  // A row whose maximum is too large for an offset has it subtracted from its scores instead.
  __device__ void update_maxima(Accumulator<kKeys>& scores, float scale, const float (&peak)[2],
                                float (&offset)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float of_row = Quad::max(peak[r]);
      row_sum[r] *= correction[r] = update_max(row_max[r], of_row, scale);
      offset[r] = offset_of(r, scale);
    }
    if (__all_sync(kWholeWarp, is_precise(offset[0]) && is_precise(offset[1]))) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float shift = is_precise(offset[r]) ? 0 : row_max[r];
      if (!is_precise(offset[r])) offset[r] = kWeightShift<T>;
#pragma unroll
      for (int i = 0; i < kPerRow; ++i) scores[index(r, i)] -= shift;
    }
  }

  __device__ void store_partial(PartialRow to, int width, const Accumulator<kValueWidth>& acc,
                                int r, float sum) const {
    const int first = threadIdx.x % kQuad * 2;
    if (first == 0 && width) to.max_and_sum() = {row_max[r], sum};
#pragma unroll
    for (int i = 0; i < kValueWidth / 8; ++i) {
      const auto pair = Vector<float, 2>::of([&](int j) { return acc[index(r, 2 * i + j)]; });
      if (8 * i < width) store(to.acc() + 8 * i + first, pair);
    }
  }

  __device__ static void store_result(T* head, int width, const Accumulator<kValueWidth>& acc,
                                      int r, float factor) {
    const int first = threadIdx.x % kQuad * 8;
#pragma unroll
    for (int i = 0; i < kValueWidth / 32; ++i) {
      auto vector = transposed_in_quad(
          Vector<T>::of([&](int j) { return acc[index(r, 8 * i + j)] * factor; }));
      if (factor == 0) vector = {};
      if (first + 32 * i < width) store(head + first + 32 * i, vector);
    }
  }
};
