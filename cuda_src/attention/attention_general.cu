// softmax(q K^T * scale) V for any GPU, dtype and head width, in plain float32.
//
// A block takes one row. Its warps share the keys, and their lanes the columns.
#include "attention/partial.cuh"
#include "common/team.cuh"

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kKeys = 4;  // whose loads a warp has in flight together

// The width is at most 32 kColumns.
template <class T, int kColumns>
__global__ void __launch_bounds__(kThreads, 1)
    attention_general(Problem problem, Indexes lengths, Heads<const T> q, Heads<const T> k,
                      Heads<const T> v, Heads<T> out) {
  const Job job = problem.job(blockIdx.x);
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const auto read = [&](const T* head, int i) {
    const int column = lane + i * kWarpSize;
    return column < problem.width ? convert<float>(head[column]) : 0.0f;
  };
  await_earlier_kernels();

  const Sequence sequence = problem.sequence(lengths, job.batch);
  const int end = problem.visible(job.first_row, sequence.length);
  float query[kColumns], acc[kColumns] = {}, row_max = kNoScore, row_sum = 0;
#pragma unroll
  for (int i = 0; i < kColumns; ++i) query[i] = read(problem.head(q, job, job.first_row), i);

  for (int first = warp * kKeys; first < end; first += kWarps * kKeys) {
    // Past the end, it reads the last key again, and gives it no weight.
    const auto head = [&](const Heads<const T>& cache, int key) {
      return cache.at(job.batch, min(first + key, end - 1), job.kv_head);
    };
    float scores[kKeys] = {}, new_max = row_max;
#pragma unroll
    for (int i = 0; i < kKeys * kColumns; ++i) {
      scores[i / kColumns] += query[i % kColumns] * read(head(k, i / kColumns), i % kColumns);
    }
#pragma unroll
    for (float& score : scores) {
      score = warp_reduce(score, kWarpSize, [](float a, float b) { return a + b; });
      new_max = fmaxf(new_max, score);
    }
    const float correction = exp2f((row_max - new_max) * problem.scale);
    row_max = new_max, row_sum *= correction;
#pragma unroll
    for (float& sum : acc) sum *= correction;
#pragma unroll
    for (int key = 0; key < kKeys; ++key) {
      const float weight =
          first + key < end ? exp2f((scores[key] - row_max) * problem.scale) : 0.0f;
      row_sum += weight;
#pragma unroll
      for (int i = 0; i < kColumns; ++i) acc[i] += weight * read(head(v, key), i);
    }
  }

  constexpr int kPerWarp = kColumns * kWarpSize / kPartialColumns;
  __shared__ Partial parts[kWarps][kPerWarp];
#pragma unroll
  for (int i = 0; i < kColumns; ++i) {
    Partial& part = parts[warp][(lane + i * kWarpSize) / kPartialColumns];
    part.acc[lane % kPartialColumns] = acc[i];
    if (lane % kPartialColumns == 0) part.row_max = row_max, part.row_sum = row_sum;
  }
  __syncthreads();
  const int first = threadIdx.x * kPartialColumns;
  if (first >= problem.width) return;
  const Partial whole = Partial::merge(parts[0] + threadIdx.x, kWarps, kPerWarp, problem.scale);
  T* const to = problem.head(out, job, job.first_row) + first;
#pragma unroll
  for (int i = 0; i < kPartialColumns; ++i) {
    if (first + i < problem.width) to[i] = convert<T>(whole.result(i, end, sequence.blank));
  }
}
