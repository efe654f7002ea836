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

constexpr int kStripRows = 2, kStagedGroups = 1024;

// For integers with shuffled groups, where each element has a scale and a zero point of its own to
// gather. From global memory, their addresses alone take more instructions than there is time for.
// So a block stages those of a strip of rows, and a thread takes the same columns in each row.
//
// A row has fewer than kStagedGroups groups, and is `tiles` tiles of whole, aligned vectors that
// the weight can fetch. Its last tile may be short.
template <class T, class Weight>
__global__ void __launch_bounds__(kThreads)
    dequantize_shuffled(Weight weight, Rows<T> out, SmallDivisor tiles) {
  constexpr int N = kPerVector<T>;
  __shared__ float scales[kStripRows][kStagedGroups];
  __shared__ u8 zeros[kStripRows][kStagedGroups];
  const int columns = out.columns.value, tile = int(blockIdx.x) % tiles;
  const u32 own_column = (tile * kThreads + threadIdx.x) * N;
  const int column = min(own_column, u32(columns - N));
  const i64 first_row = i64(int(blockIdx.x) / tiles) * kStripRows;
  const int rows = min(out.count - first_row, i64(kStripRows));
  const i64 ahead = first_row + kTilesAhead / tiles;
  if (threadIdx.x == 0 && tile == 0 && ahead + kStripRows <= out.count) {
    weight.prefetch(ahead * columns, kStripRows * min(columns, kTilesAhead * kThreads));
  }
  await_earlier_kernels();

  const auto numbers = weight.template groups_at<N>(column);
  u64 codes[kStripRows];
#pragma unroll
  for (int r = 0; r < kStripRows; ++r) {
    codes[r] = weight.template codes_at<N>((first_row + min(r, rows - 1)) * columns + column);
  }
  // The slot after a row's last group is for every number that is out of range.
  constexpr int kTeam = kThreads / kStripRows;
  const int staged = threadIdx.x / kTeam;
#pragma unroll 2
  for (u32 number = threadIdx.x % kTeam; number <= weight.row_groups; number += kTeam) {
    const auto group = weight.in_group(first_row + min(staged, rows - 1), number);
    scales[staged][number] = group.scale;
    zeros[staged][number] = group.zero;
  }
  __syncthreads();
  if (own_column >= columns) return;

#pragma unroll
  for (int r = 0; r < kStripRows; ++r) {
    const auto vector = Vector<T>::of([&](int i) {
      const u32 number = min(u32(numbers.of[i]), weight.row_groups);
      return typename Weight::Run{codes[r], zeros[r][number], scales[r][number]}[i];
    });
    if (r < rows) store(out.row(first_row + r) + column, vector);
  }
}
