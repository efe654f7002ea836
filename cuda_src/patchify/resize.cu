// Antialiased bicubic resizing of bytes, an axis at a time, with the bytes of Pillow's.
#include "common/ragged.cuh"
#include "patchify/filter.cuh"
#include "patchify/image.cuh"
#include "ptx/dependent_launch.cuh"

constexpr int kThreads = 256;
constexpr int kLines = 16;

// Keys' kernel with a = -1/2. The intrinsics keep the compiler from fusing a multiply and an add.
__device__ inline double cubic(double x) {
  const double near = __dmul_rn(__dmul_rn(__dmul_rn(1.5, x) - 2.5, x), x) + 1;
  const double far = __dmul_rn(__dmul_rn(__dmul_rn(x - 5, x) + 8, x) - 4, -0.5);
  return x < 1 ? near : x < 2 ? far : 0;
}

// Runs in every call, so that there is nothing to upload, or to keep alive for a graph.
// threadIdx.x picks a new pixel, and threadIdx.y some of its taps.
__global__ void __launch_bounds__(kThreads)
    bicubic_weights(int* table, Filter across, Filter down) {
  const Filter filter = blockIdx.y ? down : across;
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= filter.size) return;
  admit_next_kernel();

  const double scale = double(filter.source) / filter.size, stretch = fmax(scale, 1.0);
  const double centre = __dmul_rn(i + 0.5, scale), squeeze = 1 / stretch;
  const int begin = max(int(centre - 2 * stretch + 0.5), 0);
  const int end = min(int(centre + 2 * stretch + 0.5), filter.source);
  const auto shape = [&](int at) { return cubic(fabs(__dmul_rn(at - centre + 0.5, squeeze))); };
  double total = 0;
#pragma unroll 4
  for (int at = begin; at < end; ++at) total += shape(at);

  const int first = min(begin, filter.source - filter.taps);
#pragma unroll 1
  for (int tap = threadIdx.y; tap < filter.taps; tap += blockDim.y) {
    const int at = first + tap;
    const double share = at >= begin && at < end ? shape(at) / total * (1 << kFractionBits) : 0;
    await_earlier_kernels<false>();
    filter.weight(table, i, tap) = share + copysign(0.5, share);
    if (tap == 0) filter.first(table, i) = first;
  }
}

// A thread makes one byte in each of `band` lines, kLines at a time so that they share its weights.
// `out` has only the channels that `image` uses, `channels` to a plane; its lines are padded to
// whole vectors, and its planes to whole bands. A block stages what it reads, `pitch` bytes to a
// line, unless the image shrinks so much that this would not fit.
template <bool kStaged>
__global__ void __launch_bounds__(kThreads, kStaged ? 4 : 3)
    resize_across(const u8* pixels, Image image, const int* table, Filter filter, Tiling tiling,
                  SmallDivisor channels, int band, int pitch, Rows<u8> out) {
  extern __shared__ __align__(kVectorBytes) u8 shared[];
  const auto [across, down, sheet] = tiling[blockIdx.x];
  const auto pixel_of = [&](int column) { return min(column / channels, filter.size - 1); };
  const int left = across * kThreads, column = left + threadIdx.x, x = pixel_of(column);
  const int lines = min(image.height - down * band, band);
  const i64 top = image.line(sheet, down * band);
  u8* target = out.data + i64(sheet * tiling.down.value + down) * band * out.stride + column;
  await_earlier_kernels();

  int first = filter.first(table, x) * image.step + image.byte_of(column % channels);
  if constexpr (kStaged) {
    const int begin = filter.first(table, pixel_of(left)) * image.step;
    const int end = (filter.first(table, pixel_of(left + kThreads - 1)) + filter.taps) * image.step;
    const int skew = phase(pixels + top + begin), bytes = min(end, image.line_bytes) - begin;
    stage_lines(shared + skew, pitch, pixels, image, top + begin, lines, bytes);
    first += skew - begin;
    cp_async_wait_all();
    __syncthreads();
  }
  if (column >= out.columns.value) return;

#pragma unroll 1
  for (int line = 0; line < lines; line += kLines) {
    int sums[kLines];
#pragma unroll
    for (int& sum : sums) sum = kHalf;
    const int* weights = &filter.weight(table, x, 0);
#pragma unroll(kStaged ? 4 : 1)
    for (int tap = 0; tap < filter.taps; ++tap, weights += filter.size) {
      const int weight = *weights, at = first + tap * image.step;
#pragma unroll
      for (int n = 0; n < kLines; ++n) {
        sums[n] +=
            weight * (kStaged ? shared[(line + n) * pitch + at]
                              : pixels[top + min(line + n, lines - 1) * image.line_stride + at]);
      }
    }
#pragma unroll
    for (int n = 0; n < kLines; ++n, target += out.stride) *target = to_bytes(sums[n]);
  }
}

// A thread makes one vector. The lines keep their form, with any channels that `image` skips.
__global__ void __launch_bounds__(kThreads)
    resize_down(const u8* pixels, Image image, const int* table, Filter filter, Tiling tiling,
                Rows<u8> out) {
  const auto [across, down, sheet] = tiling[blockIdx.x];
  const int at = (across * blockDim.x + threadIdx.x) * kVectorBytes;
  const int y = down * blockDim.y + threadIdx.y;
  if (at >= image.line_bytes || y >= filter.size) return;
  const u8* const source = pixels + image.line(sheet, 0);
  await_earlier_kernels();

  store(out.row(i64(sheet) * filter.size + y) + at, blend_lines(filter, table, y, [&](int n) {
          return RowReader<u8>(source + n * image.line_stride, 0).clipped(at, image.line_bytes);
        }));
}
