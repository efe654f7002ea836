// The mean of each packed sequence's tokens.
//
// A block takes one sequence, and kLanes vectors of its columns. Each of its kGroups groups of
// lanes sums every kGroups-th token, and the groups' sums are then added in order. So the bits of a
// mean depend on its own tokens alone.
#include "common/heads.cuh"
#include "common/vector.cuh"
#include "ptx/dependent_launch.cuh"

constexpr int kLanes = 8, kGroups = 32, kThreads = kLanes * kGroups;
constexpr int kLoads = 4;     // that a thread has in flight
constexpr int kResident = 4;  // blocks on a multiprocessor; with more, the sums would spill

template <class T, class Out>
__global__ void __launch_bounds__(kThreads, kResident)
    segment_mean(Rows<const T> x, Indexes starts, u32 column_blocks, Rows<Out> out) {
  constexpr int N = kPerVector<T>, kColumns = kLanes * N;
  __shared__ float partial_sums[kGroups][kColumns];
  const u32 sequence = blockIdx.x / column_blocks, first = blockIdx.x % column_blocks * kColumns;
  const u32 lane = threadIdx.x % kLanes, group = threadIdx.x / kLanes, width = x.columns.value;
  await_earlier_kernels();

  const i64 start = starts(0, sequence), end = starts(0, sequence + 1);
  const bool valid = 0 <= start && start <= end && end <= x.count;
  const i64 tokens = valid ? end - start : 0;
  CompensatedSum sums[N];
#pragma unroll 1
  for (i64 next = group; next < tokens; next += kLoads * kGroups) {
    Vector<T> values[kLoads] = {};
#pragma unroll
    for (int n = 0; n < kLoads; ++n) {
      const i64 token = next + n * kGroups;
      if (token < tokens) values[n] = load_padded(x.row(start + token), first + lane * N, width);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
#pragma unroll
      for (const auto& each : values) sums[i].low = add(sums[i].low, each[i]);
      sums[i].carry();
    }
  }
#pragma unroll
  for (int i = 0; i < N; ++i) partial_sums[group][lane * N + i] = sums[i].high;
  __syncthreads();

  const u32 column = threadIdx.x;
  if (column >= kColumns || first + column >= width) return;
  CompensatedSum sum;
  for (const auto& of_group : partial_sums) sum += of_group[column];
  const float mean = multiply(sum.high, 1 / float(max(tokens, i64(1))));
  out.row(sequence)[first + column] = convert<Out>(valid ? mean : not_a_number());
}
