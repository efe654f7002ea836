// out[token][position][channel] = x[token][channel][position], cast to Out.
//
// A thread gathers one 16-byte vector of the output. Its loads are single elements, but a warp's
// loads fall on a few runs of adjacent lines, one run a channel, and L1 serves the repeats: memory
// sees each byte once, with no shared memory and no barrier.
#include "common/rows.cuh"
#include "common/vector.cuh"
#include "ptx/dependent_launch.cuh"

constexpr int kThreads = 256;

// The rows of x and out are tokens. The first `vectored` elements of out are whole, aligned
// vectors; the rest go one by one. Unless it is 0, a token has from one vector to 2^30 elements.
template <class In, class Out>
__global__ void __launch_bounds__(kThreads)
    patch_layout(Rows<const In> x, Rows<Out> out, Divisor channels, i64 positions, i64 vectored) {
  constexpr int N = kPerVector<Out>;
  const auto source_column = [&](i64 column) {
    return column % channels * positions + column / channels;
  };
  const i64 tile = i64(blockIdx.x) * kThreads * N;
  const i64 first = tile + threadIdx.x * N;
  await_earlier_kernels();

  if (first < vectored) {
    const i64 token = first / x.columns;
    const int size = x.columns.value, column = first % x.columns;
    const In *source = x.row(token), *next_token = x.row(token + 1);
    int at = source_column(column);
    store(out.element(first), Vector<Out>::of([&](int i) {
            if (i == size - column) source = next_token, at = 0;
            const In value = source[at];
            at += int(positions);            // the same position in the next channel,
            if (at >= size) at -= size - 1;  // or the next position in the first
            return value;
          }));
  }

  const i64 end = min(tile + kThreads * N, out.size());
#pragma unroll 1
  for (i64 index = max(tile, vectored) + threadIdx.x; index < end; index += kThreads) {
    const In value = x.row(index / x.columns)[source_column(index % x.columns)];
    *out.element(index) = convert<Out>(value);
  }
}
