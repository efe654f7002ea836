// out[token][position][channel] = x[token][channel][position], cast to Out.
//
// A thread gathers one 16-byte vector of the output. Its loads are single elements, but a warp's
// loads fall on a few runs of adjacent lines, one run a channel, and L1 serves the repeats: memory
// sees each byte once, with no shared memory and no barrier.
#include "ptx.cuh"
#include "rows.cuh"
#include "vector.cuh"

constexpr int kThreads = 256;

// The rows of x and out are tokens. The first `vectored` elements of out are whole, aligned vectors.
template <class In, class Out>
__global__ void __launch_bounds__(kThreads)
    patch_layout(Rows<const In> x, Rows<Out> out, Divisor channels, i64 positions, i64 vectored) {
  constexpr int N = kPerVector<Out>;
  const auto source_of = [&](i64 index) {
    const i64 within = index % x.columns;
    return x.row(index / x.columns) + within % channels * positions + within / channels;
  };
  const auto move_singly = [&](i64 index, i64 end, int step) {
#pragma unroll 1
    for (; index < end; index += step) *out.element(index) = convert<Out>(*source_of(index));
  };
  const i64 tile = i64(blockIdx.x) * kThreads * N;
  const i64 first = tile + threadIdx.x * N;
  await_earlier_kernels();

  if (first < vectored) {
    const i64 within = first % x.columns;
    if (within + N <= x.columns.value) {
      // Inside one token, the next source is a plane further, or back in the first plane.
      const In* source = source_of(first);
      const i64 back = 1 - (x.columns.value - positions);
      i64 planes_left = channels.value - within % channels;
      store(out.element(first), Vector<Out>::of([&](int) {
        const In value = *source;
        const bool wraps = --planes_left == 0;
        source += wraps ? back : positions;
        planes_left = wraps ? channels.value : planes_left;
        return value;
      }));
    } else {
      move_singly(first, first + N, 1);
    }
  }
  move_singly(max(tile, vectored) + threadIdx.x, min(tile + kThreads * N, out.size()), kThreads);
}
