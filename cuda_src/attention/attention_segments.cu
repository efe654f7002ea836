// Checks the starts of packed sequences, and writes them as a table that is safe to search.
//
// A start is valid if it lies in the cache, and in order with all the others that do. That takes
// a prefix maximum and a suffix minimum. One block scans for both, with a run of starts for
// each thread.
#include "attention/segments.cuh"
#include "common/heads.cuh"
#include "ptx/dependent_launch.cuh"

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads)
    attention_segments(Indexes starts, int slots, Segments segments) {
  const int thread = threadIdx.x, count = segments.count - 2, each = count / kThreads + 1;
  const Range own = Range{thread * each, (thread + 1) * each} & Range{0, count};
  const auto start_or = [&](int i, int otherwise) {
    const i64 start = starts(0, i);
    return u64(start) <= u64(slots) ? int(start) : otherwise;
  };
  await_earlier_kernels();

  __shared__ int2 extremes[kThreads];
  __shared__ int longest;
  if (thread == 0) longest = 1;
  int least = kFarthest, largest = 0;
  for (int i = own.first; i < own.end; ++i) {
    least = min(least, start_or(i, kFarthest)), largest = max(largest, start_or(i, 0));
  }
  extremes[thread] = {least, largest};
  __syncthreads();

  least = kFarthest, largest = 0;
  for (int other = 0; other * each < count; ++other) {
    if (other > thread) least = min(least, extremes[other].x);
    if (other < thread) largest = max(largest, extremes[other].y);
  }
  for (int i = own.end - 1; i >= own.first; --i) {
    least = min(least, start_or(i, kFarthest));
    segments[i + 1].valid = start_or(i, -1) == least;
  }
  int own_longest = 0;
  for (int i = own.first; i < own.end; ++i) {
    if (i > 0) own_longest = max(own_longest, start_or(i, 0) - largest);
    segments[i + 1].key = largest = max(largest, start_or(i, 0));
    segments[i + 1].valid &= start_or(i, -1) == largest;
  }
  atomicMax(&longest, own_longest);
  __syncthreads();
  if (thread == 0) {
    segments[0] = {-kFarthest, true}, segments[count + 1] = {kFarthest, true};
    segments.queue() = {0, longest};
  }
}
