// softmax(q K^T * scale) V for prefill, in 16-bit types, on the tensor cores of sm_80 and later.
//
// A block takes 128 rows, 16 a warp, with their q in registers. Tiles of K and V pass through two
// cp.async pipeline stages. Slots that no row sees arrive as zeros: they may hold anything, and a
// weight of 0 would not cancel a NaN.
#include "attention/softmax.cuh"

constexpr int kThreads = 8 * kWarpSize;

#if __CUDA_ARCH__ >= 800
// A pipeline stage: a tile of K, and then one of V.
template <class T, int kWidth>
struct Stage {
  static constexpr int kTileBytes = 16384, kBytes = 2 * kTileBytes;
  static constexpr int kKeyBytes = kWidth * sizeof(T), kKeys = kTileBytes / kKeyBytes;

  u32 start;

  // A key's vectors are swizzled by its number, so that the 8 rows of a matrix are in 8 banks.
  __device__ u32 address(u32 key, u32 vector) const {
    return start + key * kKeyBytes + (vector ^ key % 8) * kVectorBytes;
  }

  // From the address of one of a key's first two vectors, that of the one `step` pairs on.
  __device__ static u32 moved(u32 address, int step) {
    return (address ^ step % 4 * 32) + step / 4 * 128;
  }

  __device__ void fetch(int tile, const Heads<const T>& cache, Job job, int first_key, int end,
                        int width) const {
    constexpr int kVectors = kKeyBytes / kVectorBytes, kAtOnce = kThreads / kVectors;
    const int key = threadIdx.x / kVectors, vector = threadIdx.x % kVectors;
    const int left = vector * kPerVector<T> < width ? end - first_key - key : 0;
    const T* from = cache.at(job.batch, first_key + key, job.kv_head) + vector * kPerVector<T>;
    const u32 to = address(key, vector) + tile * kTileBytes;
#pragma unroll
    for (int i = 0; i < kKeys; i += kAtOnce, from += kAtOnce * cache.token_stride) {
      cp_async_or_zeros(to + i * kKeyBytes, from, i < left);
    }
  }

  __device__ void multiply_qk(const Fragment (&query)[kWidth / 16],
                              Accumulator<kKeys>& scores) const {
    const u32 lane = threadIdx.x % kWarpSize,
              first = address(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
#pragma unroll
      for (int i = 0; i < kKeys / 16; ++i) {
        const auto [a, b, c, d] = load_matrices<false>(moved(first, step) + 16 * i * kKeyBytes);
        mma<T>(scores + 8 * i, query[step], a, b);
        mma<T>(scores + 8 * i + 4, query[step], c, d);
      }
    }
  }

  __device__ void multiply_pv(const Fragment (&weights)[kKeys / 16],
                              Accumulator<kWidth>& acc) const {
    const u32 lane = threadIdx.x % kWarpSize, first = address(lane % 16, lane / 16) + kTileBytes;
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
#pragma unroll
      for (int i = 0; i < kKeys / 16; ++i) {
        const auto [a, b, c, d] = load_matrices<true>(moved(first, step) + 16 * i * kKeyBytes);
        mma<T>(acc + 8 * step, weights[i], a, b);
        mma<T>(acc + 8 * step + 4, weights[i], c, d);
      }
    }
  }
};
#endif

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads)
    attention_prompt(Problem problem, Indexes lengths, Heads<const T> q, Heads<const T> k,
                     Heads<const T> v, Heads<T> out) {
#if __CUDA_ARCH__ >= 800
  using Tiles = Stage<T, kWidth>;
  constexpr int kKeys = Tiles::kKeys;
  extern __shared__ __align__(128) u8 shared[];
  __shared__ Job job;  // at width 256, there is no register to keep it in
  if (threadIdx.x == 0) job = problem.job(blockIdx.x);
  __syncthreads();
  const int row = job.first_row + threadIdx.x / kWarpSize * 16 + threadIdx.x % kWarpSize / kQuad;
  await_earlier_kernels();

  const auto [length, blank] = problem.sequence(lengths, job.batch);
  const int end = problem.visible(job.first_row + problem.job_rows - 1, length);
  const auto stage_of = [&](u32 key) {
    return Tiles{shared_address(shared) + key / kKeys % 2 * Tiles::kBytes};
  };
  const auto fetch = [&](int key) {
    if (key >= end) return;
    stage_of(key).fetch(0, k, job, key, end, problem.width);
    stage_of(key).fetch(1, v, job, key, end, problem.width);
  };
  fetch(0);

  Queries<T, kWidth> queries;
  queries.fetch(problem, q, job, row);
  Fragment query[kWidth / 16];
  queries.arrange(query);
  Softmax<T, kKeys, kWidth> softmax(problem, row, length);
  Accumulator<kWidth> acc = {};
#pragma unroll 1
  for (int key = 0; key < end; key += kKeys) {
    cp_async_wait_all();
    __syncthreads();  // and all have done with the other stage
    fetch(key + kKeys);
    Accumulator<kKeys> scores = {};
    stage_of(key).multiply_qk(query, scores);
    if (key + kKeys > softmax.visible[0]) softmax.mask(scores, key);
    softmax.exponentiate(scores, problem.scale);
    softmax.rescale(acc);
    Fragment weights[kKeys / 16];
    softmax.round(scores, weights);
    stage_of(key).multiply_pv(weights, acc);
  }
  softmax.epilogue(acc, problem, out, job, row, blank);
#else
  __trap();  // no plan chooses this kernel for such a target
#endif
}
