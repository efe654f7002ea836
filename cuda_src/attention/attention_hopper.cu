// softmax(q K^T * scale) V for prefill on Hopper, in 16-bit types.
//
// Blocks are persistent and warp-specialized, and a job is 128 rows. Four producer warps keep
// pipelines full from job to job: one of K, one of V, and one of q for each of the two warpgroups
// that consume them. The tensor cores would idle during a softmax, so it is hidden twice over: a
// warpgroup issues the next tile's Q K^T before the last one's P V, and the two ping-pong to issue
// those products.
#include "attention/softmax.cuh"
#include "ptx/tma.cuh"

constexpr int kThreads = 384;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "attention/hopper_block.cuh"
#include "ptx/wgmma.cuh"

static_assert(kThreads == (kConsumers + kProducers) * kWarpSize);
constexpr int kPingPong = 1;  // the first of two named barriers

// A warp's 16 rows of each job.
template <class T, int kWidth, int kValueWidth, bool kExtended>
struct Consumer {
  using Shared = Block<T, kWidth, kValueWidth, kExtended>;
  static constexpr int kKeys = Shared::kKeys;

  const Shared& block;
  u32 warp;
  int strip = block.first_row() + 16 * warp;
  Pipeline<Shared::kStages> keys{block.control.keys}, values{block.control.values};
  Pipeline<1> queries{block.control.queries[warp / 4]};
  Fragment query[Shared::kQueryInRegisters ? kWidth / 16 : 1];

  __device__ void await_queries() {
    queries.await();
    if constexpr (Shared::kQueryInRegisters) {
#pragma unroll
      for (int step = 0; step < kWidth / 16; ++step) {
        block.query_tile(warp / 4).load_fragment(warp % 4 * 16, step, query[step]);
      }
    } else {
      fence_async_proxy();
    }
  }

  // Gives the next stage of K or V, once wgmma may read it.
  __device__ u32 await(const Pipeline<Shared::kStages>& pipeline) const {
    const u32 stage = pipeline.await();
    if (block.paged()) fence_async_proxy();
    return stage;
  }

  template <Accumulation kAccumulation>
  __device__ void issue_qk_step(u64 tile, int step, Accumulator<kKeys>& scores) const {
    const u64 b = tile + Shared::KeyTile::offset(step) / 16;
    if constexpr (Shared::kQueryInRegisters) {
      wgmma<T, kKeys, kAccumulation>(scores, query[step], b);
    } else {
      const auto of_q = block.query_tile(warp / 4);
      const u64 a = matrix_descriptor(of_q.start) + of_q.offset(step) / 16;
      wgmma_from_shared<T, kKeys, kAccumulation>(scores, a, b);
    }
  }

  __device__ void issue_qk(u32 stage, Accumulator<kKeys>& scores) {
    const u64 tile = matrix_descriptor(block.key_tile(stage).start);
    if constexpr (Shared::kQueryInRegisters) {
      wgmma_fence(query);
    } else {
      wgmma_fence();
    }
    issue_qk_step<kReplace>(tile, 0, scores);
#pragma unroll
    for (int step = 1; step < kWidth / 16; ++step) issue_qk_step<kAdd>(tile, step, scores);
    wgmma_commit();
  }

  __device__ void issue_pv(Fragment (&weights)[kKeys / 16], Accumulator<kValueWidth>& acc) const {
    const auto tile = block.value_tile(await(values));
    const u64 operand = matrix_descriptor(tile.start, tile.kPanelBytes);
    fence_accumulator(acc);
    wgmma_fence(weights);
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      wgmma<T, kValueWidth, kAdd, kAlongN>(acc, weights[step], operand + step * kPanelRowBytes);
    }
    wgmma_commit();
  }

  __device__ void consume(const Job& job) {
    const Range tiled = block.tiled_keys(job);
    const Range unmasked{int(uniform(job.unmasked.first)), int(uniform(job.unmasked.end))};
    Softmax<T, kKeys, kValueWidth, kExtended> softmax;
    Fragment weights[kKeys / 16];
    Accumulator<kKeys> scores;
    Accumulator<kValueWidth> acc = {};

    await_queries();
    issue_qk(await(keys), scores);
    wgmma_wait<0>();
    // A round starts with its scores ready, and the last tile's P V still running.
#pragma unroll 1
    for (int key = tiled.first;; key += kKeys) {
      const bool is_first = key == tiled.first, is_last = key + kKeys == tiled.end;
      fence_accumulator(scores);
      keys.release(block.paired());
      if (Shared::kQueryInRegisters ? is_first : is_last) queries.release_by_all();
      const bool at_edge = !unmasked.covers({key, key + kKeys});
      softmax.mask(block.problem, job, strip, key, at_edge, scores);
      softmax.exponentiate(scores, block.problem.scale);
      wgmma_wait<0>();
      fence_accumulator(acc);
      if (!is_first) values.release(block.paired());
      softmax.round(scores, weights);
      softmax.rescale(acc);
      if (is_last) break;
      const u32 stage = await(keys);
      named_barrier_sync(kPingPong + warp / 4, kConsumers);
      issue_qk(stage, scores);
      issue_pv(weights, acc);
      named_barrier_arrive(kPingPong + 1 - warp / 4, kConsumers);
      wgmma_wait<1>();
    }
    issue_pv(weights, acc);
    wgmma_wait<0>();
    fence_accumulator(acc);
    values.release(block.paired());
    softmax.epilogue(block.problem, block.arrays, job, strip, acc);
  }

  __device__ void run() {
    if (warp >= 4) named_barrier_arrive(kPingPong, kConsumers);  // the first warpgroup starts
    block.for_each_job(false, [&](const Job& job) { consume(job); });
  }
};
#endif

template <class T, int kWidth, int kValueWidth, bool kExtended>
__global__ void __launch_bounds__(kThreads, 1)
    attention_hopper(const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
                     const __grid_constant__ Problem problem,
                     const __grid_constant__ Arrays<T> arrays, bool has_maps, int most_claimed) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Shared = Block<T, kWidth, kValueWidth, kExtended>;
  extern __shared__ __align__(1024) u8 shared[];
  __shared__ typename Shared::Control control;
  // Without uniform(), the main loop would read a special register to find each address again.
  const Shared block{problem,  arrays,      *uniform(&control), uniform(shared_address(shared)),
                     has_maps, most_claimed};
  if (threadIdx.x == 0) {
    block.init_barriers();
    if (has_maps) k.prefetch_descriptor(), v.prefetch_descriptor();
  }
  __syncthreads();
  if (block.paired()) cluster_sync_relaxed();
  await_earlier_kernels();

  constexpr int kConsumerRegisters = kValueWidth < 256 ? 224 : 232;
  constexpr int kProducerRegisters = 3 * 168 - 2 * kConsumerRegisters;  // all start with 168
  const u32 warp = uniform(threadIdx.x / kWarpSize);
  if (warp >= kConsumers) {
    keep_registers<kProducerRegisters>();
    block.produce(warp - kConsumers, k, v);
  } else {
    claim_registers<kConsumerRegisters>();
    Consumer<T, kWidth, kValueWidth, kExtended>{block, warp}.run();
  }
  if (block.paired()) cluster_sync_relaxed();  // the other block may still arrive on barriers here
#else
  await_earlier_kernels();
  __trap();  // no plan chooses this kernel for such a target
#endif
}
