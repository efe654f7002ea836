// softmax(q K^T * scale) V for any GPU, dtype and head width, in plain float32.
//
// A block takes one row. Its warps share the keys, and their lanes the columns.
#include "attention/partial.cuh"

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kKeys = 4;  // whose loads a warp has in flight together

// The width is at most 32 kColumns.
template <class T, int kColumns, bool kExtended>
__global__ void __launch_bounds__(kThreads, 1)
    attention_general(const __grid_constant__ Problem problem,
                      const __grid_constant__ Arrays<T> arrays) {
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const auto read = [&](const T* head, int i, int width) {
    const int column = lane + i * kWarpSize;
    return column < width ? convert<float>(head[column]) : 0.0f;
  };
  await_earlier_kernels();

  const Job job = problem.job<kWarps * kKeys>(blockIdx.x);
  if (job.rows.empty()) return;
  const Query query = problem.query(job, job.rows.first);
  float of_q[kColumns], row_max = kNoScore;
  CompensatedSum acc[kColumns], row_sum;
#pragma unroll
  for (int i = 0; i < kColumns; ++i) of_q[i] = read(arrays.query(query), i, problem.width);

  for (int first = job.keys.first + warp * kKeys; first < job.keys.end; first += kWarps * kKeys) {
    float scores[kKeys] = {}, values[kKeys][kColumns], peak = kNoScore;
    const T* heads[2][kKeys];
#pragma unroll
    for (int i = 0; i < 2 * kKeys; ++i) {  // past the last key, that one is read again, and hidden
      const int key = min(first + i / 2, job.keys.end - 1);
      heads[i % 2][i / 2] =
          arrays.template cached<kExtended>(Cache(i % 2), problem.pages, job, key);
    }
#pragma unroll
    for (int i = 0; i < kKeys * kColumns; ++i) {
      const int key = i / kColumns, column = i % kColumns;
      scores[key] += of_q[column] * read(heads[kKeyCache][key], column, problem.width);
      values[key][column] = read(heads[kValueCache][key], column, problem.value_width);
    }
#pragma unroll
    for (float& score : scores) score = RowLanes<1, kWarpSize>::sum(score);
    const RowScores<kKeys, 1, 1, 1> of_row{scores, first};
    problem.mask_scores<T, kExtended>(job, job.rows.first, first + kKeys > job.keys.end, of_row);
#pragma unroll
    for (const float score : scores) peak = fmaxf(peak, score);

    const float correction = update_max(row_max, peak, problem.scale);
    row_sum *= correction;
#pragma unroll
    for (float& score : scores) row_sum.low += score = weight_of<T>(score, row_max, problem.scale);
    row_sum.carry();
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      acc[i] *= correction;
#pragma unroll
      for (int key = 0; key < kKeys; ++key) acc[i].low += scores[key] * values[key][i];
      acc[i].carry();
    }
  }

  constexpr int kPerWarp = kColumns * kWarpSize / kPartialColumns;
  __shared__ Partial parts[kWarps][kPerWarp];
#pragma unroll
  for (int i = 0; i < kColumns; ++i) {
    Partial& part = parts[warp][(lane + i * kWarpSize) / kPartialColumns];
    part.acc[lane % kPartialColumns] = acc[i].high;
    if (lane % kPartialColumns == 0) part.row_max = row_max, part.row_sum = row_sum.high;
  }
  __syncthreads();
  if (threadIdx.x >= kPerWarp) return;
  Partial whole =
      Partial::merge<kWarps>(problem.scale, [&](int i) { return parts[i][threadIdx.x]; });
  whole.row_sum += job.poison;
  whole.write<false>(problem, arrays, query, threadIdx.x * kPartialColumns, blockIdx.y);
}
