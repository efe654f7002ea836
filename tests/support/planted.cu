// Small kernels with one fault each, which is there if kPlanted is true. Otherwise they are right.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

using i64 = long long;

__device__ i64 thread_index() { return blockIdx.x * i64(blockDim.x) + threadIdx.x; }

template <bool kPlanted, class T>
__global__ void dropped_tail(const T* x, T* out, i64 size) {
  const i64 first = 4 * thread_index();
  if (kPlanted && first + 4 > size) return;
  for (i64 i = first; i < min(first + 4, size); ++i) out[i] = -float(x[i]);
}

template <bool kPlanted, class T>
__global__ void write_past_the_end(const T* x, T* out, i64 size) {
  if (const i64 i = thread_index(); kPlanted ? i <= size : i < size) out[i] = x[i];
}

template <bool kPlanted, class T>
__global__ void ignored_stride(const T* x, T* out, i64 row_stride, i64 column_stride, i64 columns) {
  const T* row = x + blockIdx.x * (kPlanted ? columns : row_stride);
  for (i64 i = threadIdx.x; i < columns; i += blockDim.x) {
    out[blockIdx.x * columns + i] = row[i * column_stride];
  }
}

// A ReLU that counts on its output being zeros.
template <bool kPlanted, class T>
__global__ void unwritten_output(const T* x, T* out, i64 size) {
  const i64 i = thread_index();
  if (i >= size) return;
  if (float(x[i]) > 0) {
    out[i] = x[i];
  } else if (!kPlanted) {
    out[i] = 0.0f;
  }
}

template <bool kPlanted, class T>
__global__ void narrow_accumulation(const T* x, T* out, i64 columns) {
  float sum = 0;
  for (i64 i = threadIdx.x; i < columns; i += warpSize) {
    sum += float(x[blockIdx.x * columns + i]);
    if (kPlanted) sum = T(sum);
  }
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  if (threadIdx.x == 0) out[blockIdx.x] = sum;
}

template <bool kPlanted>
__global__ void truncating_cast(const float* x, __nv_bfloat16* out, i64 size) {
  const i64 i = thread_index();
  if (i >= size) return;
  const float third = x[i] / 3;
  out[i] = kPlanted ? __float2bfloat16_rz(third) : __float2bfloat16_rn(third);
}

template <bool kPlanted, class T>
__global__ void missing_barrier(const T* x, T* out, i64 columns) {
  __shared__ float of_warp[8];
  float sum = 0;
  for (i64 i = threadIdx.x; i < columns; i += 256) sum += float(x[blockIdx.x * columns + i]);
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
  if (!kPlanted) __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < 8; ++warp) sum += of_warp[warp];
  out[blockIdx.x] = sum;
}

__device__ float block_sum(float sum, float* of_warp) {
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  return of_warp[0] + of_warp[1] + of_warp[2] + of_warp[3];
}

// A layer norm. A fast warp stores its share of the variance while a slow one still reads the
// mean's.
template <bool kPlanted>
__global__ void reused_shared_buffer(const float* x, float* out, i64 columns) {
  __shared__ float of_warp[4];
  x += blockIdx.x * columns, out += blockIdx.x * columns;
  float sum = 0, squares = 0;
  for (i64 i = threadIdx.x; i < columns; i += 128) sum += x[i];
  const float mean = block_sum(sum, of_warp) / columns;
  if (!kPlanted) __syncthreads();
  for (i64 i = threadIdx.x; i < columns; i += 128) squares += (x[i] - mean) * (x[i] - mean);
  const float scale = rsqrtf(block_sum(squares, of_warp) / columns + 1);
  for (i64 i = threadIdx.x; i < columns; i += 128) out[i] = (x[i] - mean) * scale;
}

template <bool kPlanted, class T>
__global__ void uncleared_shared_memory(const T* x, T* out, i64 size) {
  __shared__ volatile float sums[256];
  const i64 i = thread_index();
  if (i >= size) return;
  if (!kPlanted) sums[threadIdx.x] = -0.0f;
  sums[threadIdx.x] = sums[threadIdx.x] + float(x[i]);
  out[i] = sums[threadIdx.x];
  sums[threadIdx.x] = -0.0f;  // so that its next run would find what it needs
}

template <bool kPlanted, class T>
__global__ void changed_input(T* x, T* out, i64 size) {
  const i64 i = thread_index();
  if (i >= size) return;
  out[i] = -float(x[i]);
  if (kPlanted) x[i] = out[i];
}

// fmaxf ignores a NaN, so NaNs alone would make a poor poison.
template <bool kPlanted, class T>
__global__ void read_past_the_end(const T* x, T* out, i64 size) {
  float most = x[0];
  for (i64 i = 1; i < size + kPlanted; ++i) most = fmaxf(most, x[i]);
  *out = most;
}

// The order of floating-point atomics changes from run to run.
template <bool kPlanted>
__global__ void unordered_sum(const float* x, float* out, i64 size) {
  if (kPlanted) {
    if (thread_index() < size) atomicAdd(out, x[thread_index()]);
  } else if (thread_index() == 0) {
    for (i64 i = 0; i < size; ++i) *out += x[i];
  }
}

template <bool kPlanted>
__global__ void misaligned_vector(const float* x, float* out, i64 size) {
  const i64 first = 4 * thread_index();
  if (first + 4 <= size && (kPlanted || reinterpret_cast<size_t>(x) % 16 == 0)) {
    *reinterpret_cast<float4*>(out + first) = *reinterpret_cast<const float4*>(x + first);
  } else {
    for (i64 i = first; i < min(first + 4, size); ++i) out[i] = x[i];
  }
}
