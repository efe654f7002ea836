// softmax(q K^T * scale) V for prefill, in 16-bit types, on the tensor cores of sm_80 and later.
//
// A block takes 128 rows. Where the accumulators fit, a warp has two strips of 16, so that each
// load of K or V from shared memory feeds twice the MMAs. K and V have one tile each, and take
// turns: cp.async refills one while the product with the other runs. With one strip, q may fit
// the registers instead, and its place in shared memory becomes a second pipeline stage of K and V.
#include "attention/softmax.cuh"
#include "attention/tile.cuh"
#include "common/pipeline.cuh"

constexpr int kJobRows = 128;

template <int kValueWidth>
constexpr int kWarps = kValueWidth <= 128 ? 4 : 8;

#if __CUDA_ARCH__ >= 800
template <class T, int kWidth, int kValueWidth, bool kExtended>
struct Warp {
  static constexpr int kRows = kJobRows / kWarps<kValueWidth>, kStrips = kRows / 16;
  static constexpr int kKeys = kWidth <= 128 ? 64 : 32;
  static constexpr bool kTwoStages = kStrips == 1 && !kExtended;
  using QueryTile = Tile<kRows, kWidth>;
  using KeyTile = Tile<kKeys, kWidth>;
  using ValueTile = Tile<kKeys, kValueWidth>;
  static constexpr int kStageBytes = KeyTile::kBytes + ValueTile::kBytes;

  const Problem& problem;
  const Arrays<T>& arrays;
  const Job& job;
  u32 shared;  // K, V, and then each warp's q
  int warp = uniform(threadIdx.x / kWarpSize), lane = threadIdx.x % kWarpSize;
  QueryTile queries{shared + kStageBytes + warp * QueryTile::kBytes};
  Fragment held[kTwoStages ? kWidth / 16 : 1];  // q

  __device__ KeyTile keys(u32 stage) const { return {shared + stage * kStageBytes}; }
  __device__ ValueTile values(u32 stage) const { return {keys(stage).start + KeyTile::kBytes}; }

  __device__ void start() {
    const Query query = problem.query(job, job.rows.first + warp * kRows + lane);
    queries.gather(0, kRows, arrays.query(query), problem.width);
    fetch_keys(0, job.keys.first);
    if constexpr (kTwoStages) {
      fetch_values(0, job.keys.first);
      cp_async_wait_all();
      __syncwarp();
#pragma unroll
      for (int step = 0; step < kWidth / 16; ++step) queries.load_fragment(0, step, held[step]);
    }
  }

  // The warp's share of a tile of K or V.
  template <class CacheTile>
  __device__ void fetch(Cache cache, CacheTile tile, int first_key, int width) const {
    constexpr int kShare = kKeys / kWarps<kValueWidth>;
    const int first = warp * kShare, key = first_key + first + lane % kShare;
    tile.gather(first, kShare,
                arrays.template cached_or_null<kExtended>(cache, problem.pages, job, key), width);
  }

  __device__ void fetch_keys(u32 stage, int first) const {
    fetch(kKeyCache, keys(stage), first, problem.width);
  }
  __device__ void fetch_values(u32 stage, int first) const {
    fetch(kValueCache, values(stage), first, problem.value_width);
  }

  __device__ void multiply_qk(u32 stage, Accumulator<kKeys> (&scores)[kStrips]) const {
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
      Fragment loaded[kStrips];
#pragma unroll
      for (int s = 0; s < kStrips && !kTwoStages; ++s) {
        queries.load_fragment(16 * s, step, loaded[s]);
      }
      const Fragment* const query = kTwoStages ? held + step : loaded;
#pragma unroll
      for (int i = 0; i < kKeys / 16; ++i) {
        const auto [a, b, c, d] = keys(stage).load_block_as_b(16 * i, step);
#pragma unroll
        for (int s = 0; s < kStrips; ++s) {
          mma<T>(scores[s] + 8 * i, query[s], a, b);
          mma<T>(scores[s] + 8 * i + 4, query[s], c, d);
        }
      }
    }
  }

  __device__ void multiply_pv(u32 stage, const Fragment (&weights)[kStrips][kKeys / 16],
                              Accumulator<kValueWidth> (&acc)[kStrips]) const {
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
#pragma unroll
      for (int step = 0; step < kValueWidth / 16; ++step) {
        const auto [a, b, c, d] = values(stage).template load_block<true>(16 * i, step);
#pragma unroll
        for (int s = 0; s < kStrips; ++s) {
          mma<T>(acc[s] + 8 * step, weights[s][i], a, b);
          mma<T>(acc[s] + 8 * step + 4, weights[s][i], c, d);
        }
      }
    }
  }

  // After this, all warps have also done with the tiles that they last read.
  __device__ static void await_copies() {
    cp_async_wait_all();
    __syncthreads();
  }

  __device__ void run() {
    Softmax<T, kKeys, kValueWidth, kExtended> softmax[kStrips];
    Accumulator<kValueWidth> acc[kStrips] = {};
    const auto strip = [&](int s) { return warp * kRows + 16 * s; };
    start();
    u32 stage = 0;
#pragma unroll 1
    for (int key = job.keys.first; key < job.keys.end; key += kKeys, stage ^= kTwoStages) {
      await_copies();
      if (kTwoStages) fetch_keys(stage ^ 1, key + kKeys), fetch_values(stage ^ 1, key + kKeys);
      if (!kTwoStages) fetch_values(0, key);
      Accumulator<kKeys> scores[kStrips] = {};
      multiply_qk(stage, scores);
      if (!kTwoStages) await_copies(), fetch_keys(0, key + kKeys);

      const bool at_edge = !job.unmasked.covers({key, key + kKeys});
      Fragment weights[kStrips][kKeys / 16];
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        softmax[s].mask(problem, job, strip(s), key, at_edge, scores[s]);
        softmax[s].exponentiate(scores[s], problem.scale);
        softmax[s].rescale(acc[s]);
        softmax[s].round(scores[s], weights[s]);
      }
      multiply_pv(stage, weights, acc);
    }
    cp_async_wait_all();
#pragma unroll
    for (int s = 0; s < kStrips; ++s) softmax[s].epilogue(problem, arrays, job, strip(s), acc[s]);
  }
};
#endif

template <class T, int kWidth, int kValueWidth, bool kExtended>
__global__ void __launch_bounds__(kWarpSize* kWarps<kValueWidth>)
    attention_prompt(const __grid_constant__ Problem problem,
                     const __grid_constant__ Arrays<T> arrays) {
#if __CUDA_ARCH__ >= 800 && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
  using Work = Warp<T, kWidth, kValueWidth, kExtended>;
  extern __shared__ __align__(1024) u8 shared[];
  __shared__ Job job;  // the accumulators leave no registers to keep it in
  await_earlier_kernels();
  if (threadIdx.x == 0) job = problem.job<Work::kKeys>(blockIdx.x);
  __syncthreads();
  if (!job.rows.empty()) Work{problem, arrays, job, shared_address(shared)}.run();
#else
  __trap();  // no plan chooses this kernel for such a target
#endif
}
