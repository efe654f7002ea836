// Codes and scales to floats, with the roundings of bitsandbytes.
//
// Most of the traffic is the output, so the work is cut by it: a thread turns 2 to 8 bytes of codes
// into one 16-byte store. Loads so small cannot keep memory busy, so each block asks L2 for the
// codes of a later one.
#include "formats.cuh"
#include "ptx.cuh"
#include "rows.cuh"
#include "vector.cuh"

constexpr int kThreads = 256;
// About as many blocks as a GPU runs at once. Any further, and the output evicts the codes unread.
constexpr int kTilesAhead = 1024;

// Writes this block's tile of `out`. The first `vectored` elements are whole, aligned vectors that
// have one scale each; the rest go one by one.
template <class Format, class T>
__device__ void expand(const Format& format, const Rows<T>& out, i64 vectored) {
  constexpr int N = kPerVector<T>;
  constexpr int kTile = kThreads * N;
  const i64 tile = i64(blockIdx.x) * kTile;
  const int last = min(vectored - tile, i64(kTile)) - N;
  const int offset = threadIdx.x * N;
  const i64 ahead = tile + kTilesAhead * kTile;
  if (threadIdx.x == 0 && ahead + kTile <= vectored) format.prefetch(ahead, kTile);
  await_earlier_kernels();

  if (tile < vectored) {
    // Decoding takes every thread, so one past the end fetches the last vector again.
    const Group group = format.template fetch<N>(tile + u32(min(offset, last)));
    const auto decode = format.decoder();
    const auto vector = Vector<T>::of([&](int i) { return decode(group, i); });
    if (offset <= last) store(out.element(tile + offset), vector);
  }

  const i64 end = min(tile + kTile, out.size());
#pragma unroll 1
  for (i64 index = max(tile, vectored) + threadIdx.x; index < end; index += kThreads) {
    *out.element(index) = convert<T>(format.value(index));
  }
}

template <class T, int kBits, class Scale>
__global__ void __launch_bounds__(kThreads)
    dequantize_blockwise(const u8* codes, const Scale* scales, const float* table,
                         const float* nested_scales, const float* nested_table,
                         const float* nested_offset, Rows<T> out, u32 log2_block_size,
                         u32 log2_nested_block_size, i64 vectored) {
  expand(Blockwise<kBits, Scale>{codes, scales, table, nested_scales, nested_table, nested_offset,
                                 log2_block_size, log2_nested_block_size},
         out, vectored);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    dequantize_rowwise(const i8* codes, const float* scales, Rows<T> out, i64 vectored) {
  expand(Rowwise{codes, scales, out.columns}, out, vectored);
}
