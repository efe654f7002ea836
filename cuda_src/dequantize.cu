// A weight of any format to floats.
//
// Most of the traffic is the output, so the work is divided by it: a thread turns 2 to 8 bytes of
// codes into one 16-byte store. Loads so small cannot keep memory busy, so each block asks L2 for
// the codes of a later one.
#include "common/vector.cuh"
#include "formats/all.cuh"
#include "ptx/dependent_launch.cuh"

constexpr int kThreads = 256;
// About as many blocks as a GPU runs at once. Any further, and the output evicts the codes unread.
constexpr int kTilesAhead = 1024;

// A block writes a tile of `out`. The first `vectored` elements are whole, aligned vectors that the
// weight can fetch at once; the rest go one by one.
template <class T, class Weight>
__global__ void __launch_bounds__(kThreads) dequantize(Weight weight, Rows<T> out, i64 vectored) {
  constexpr int N = kPerVector<T>;
  constexpr int kTile = kThreads * N;
  const i64 tile = i64(blockIdx.x) * kTile;
  const int last = min(vectored - tile, i64(kTile)) - N;
  const int offset = threadIdx.x * N;
  const i64 ahead = tile + kTilesAhead * kTile;
  if (threadIdx.x == 0 && ahead + kTile <= vectored) weight.prefetch(ahead, kTile);
  await_earlier_kernels();

  if (tile < vectored) {
    // Decoding takes every thread, so one past the end fetches the last vector again.
    const auto group = weight.template fetch<N>(tile + u32(min(offset, last)));
    const auto decode = weight.decoder();
    const auto vector = Vector<T>::of([&](int i) { return decode(group, i); });
    if (offset <= last) store(out.element(tile + offset), vector);
  }

  const i64 end = min(tile + kTile, out.size());
#pragma unroll 1
  for (i64 index = max(tile, vectored) + threadIdx.x; index < end; index += kThreads) {
    *out.element(index) = convert<T>(weight.value(index));
  }
}
