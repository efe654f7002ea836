// Copies between two layouts of one shape: the way in and out for arrays that Rows cannot describe.
// CuPy's own copy would do, but it compiles a kernel for each dtype and rank when first used.
#include "common/rows.cuh"
#include "ptx/dependent_launch.cuh"

// An axis has at least two elements, so no array that fits in memory has more of them than this.
constexpr int kMaxAxes = 48;

struct Axis {
  Divisor extent;
  i64 source_stride, target_stride;  // in bytes
};

struct Axes {
  i64 count;
  Axis axis[kMaxAxes];  // the fastest first
};

template <class Word>
__global__ void restride(const void* source, void* target, Axes axes, i64 words) {
  i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= words) return;
  auto* from = static_cast<const u8*>(source);
  auto* to = static_cast<u8*>(target);
  for (int a = 0; a < axes.count; ++a) {
    const i64 place = index % axes.axis[a].extent;
    from += place * axes.axis[a].source_stride;
    to += place * axes.axis[a].target_stride;
    index = index / axes.axis[a].extent;
  }
  await_earlier_kernels();
  *reinterpret_cast<Word*>(to) = *reinterpret_cast<const Word*>(from);
}
