// Checks the starts of packed sequences, and writes them as a table that is safe to search.
//
// A start is valid if it lies in the cache, and in order with all the others that do. That takes
// a prefix maximum and a suffix minimum. One block scans for both, with a run of starts for
// each thread. For the second, the threads take the runs from the end.
#include "attention/segments.cuh"
#include "common/heads.cuh"
#include "common/scan.cuh"
#include "ptx/dependent_launch.cuh"

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads, 1)
    attention_segments(Indexes starts, int slots, Segments segments) {
  const int thread = threadIdx.x, count = segments.count - 2, each = count / kThreads + 1;
  const auto run = [&](int n) { return Range{n * each, (n + 1) * each} & Range{0, count}; };
  const auto start_or = [&](int i, int otherwise) {
    const i64 start = starts(0, i);
    return u64(start) <= u64(slots) ? int(start) : otherwise;
  };
  __shared__ int longest;
  if (thread == 0) longest = 1;
  await_earlier_kernels();

  const Range before = run(thread - 1), rising = run(thread);
  int largest = 0, own_longest = 0;
  for (int i = before.first; i < before.end; ++i) largest = max(largest, start_or(i, 0));
  largest = inclusive_scan(largest, Larger());
  for (int i = rising.first; i < rising.end; ++i) {
    const int start = start_or(i, -1);
    if (i > 0) own_longest = max(own_longest, start - largest);
    largest = max(largest, start);
    segments[i + 1] = {largest, start == largest};
  }
  atomicMax(&longest, own_longest);
  __syncthreads();

  const Range after = run(kThreads - thread), falling = run(kThreads - 1 - thread);
  int least = kFarthest;
  for (int i = after.first; i < after.end; ++i) least = min(least, start_or(i, kFarthest));
  least = kFarthest - inclusive_scan(kFarthest - least, Larger());
  for (int i = falling.end - 1; i >= falling.first; --i) {
    const int start = start_or(i, kFarthest);
    if (start > least) segments[i + 1].valid = false;
    least = min(least, start);
  }
  if (thread == 0) {
    segments[0] = {-kFarthest, true}, segments[count + 1] = {kFarthest, true};
    segments.queue() = {0, longest};
  }
}
