// softmax(q K^T * scale) V for a prompt on Hopper, in 16-bit types.
//
// A block stays for many jobs of 128 rows. One thread, the producer, keeps rings of K and V tiles
// full through the copy engine, from job to job. Two warpgroups consume them, with their 64 rows of
// q in registers. The tensor cores would idle during a softmax, so it is hidden twice over: a
// warpgroup scores the next tile before it mixes the last, and the two take turns to issue those.
#include "softmax.cuh"
#include "tensor_map.cuh"

constexpr int kConsumers = 8;  // warps
constexpr int kThreads = (kConsumers + 4) * kWarpSize;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "ring.cuh"
#include "wgmma.cuh"

constexpr int kKeys = 128;  // in a tile
constexpr int kStages = 3;

// A block's jobs, in rounds. Later jobs are shorter, so every other round is dealt out backwards.
__device__ inline u32 job_index(u32 round) {
  return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

// The keys of a job. Slots past the length may hold NaN, which a weight of 0 would not cancel. So a
// last tile that would reach them is moved back, and the first starts before key 0, in zeros.
struct Span {
  int first, end;

  __device__ Span(const Problem& problem, Job job, int length) {
    const int seen = problem.visible(job.first_row + problem.job_rows - 1, length);
    const int covered = max((seen + kKeys - 1) / kKeys, 1) * kKeys;
    end = min(covered, length), first = end - covered;
  }
};

// Tiles of K or of V, as [kWidth / 64][kKeys][64].
template <class T, int kWidth>
struct Ring {
  static constexpr int kPanelBytes = kKeys * 64 * sizeof(T), kBytes = kWidth / 64 * kPanelBytes;

  struct Barriers {
    Barrier full[kStages], empty[kStages];
  };

  u8* tiles;
  Barriers& barriers;
  Turn turn;

  __device__ void fill(const TensorMap& map, Job job, int key) {
    Barrier& full = barriers.full[turn.stage];
    barriers.empty[turn.stage].wait(turn.parity ^ 1);
    full.arrive_expecting(kBytes);
#pragma unroll
    for (int panel = 0; panel < kWidth / 64; ++panel) {
      map.copy(tiles + turn.stage * kBytes + panel * kPanelBytes,
               {64 * panel, key, job.kv_head, job.batch}, full);
    }
    turn.advance(kStages);
  }

  // Gives the tile's address.
  __device__ u32 await() const {
    barriers.full[turn.stage].wait(turn.parity);
    return shared_address(tiles) + turn.stage * kBytes;
  }

  __device__ void release() {
    if (elected()) barriers.empty[turn.stage].arrive();
    turn.advance(kStages);
  }
};

template <class T, int kWidth>
struct Block {
  using Tiles = Ring<T, kWidth>;

  const Problem& problem;
  const Indexes& lengths;
  Tiles keys, values;

  __device__ void produce(const TensorMap& k, const TensorMap& v) {
    k.warm(), v.warm();
    await_earlier_kernels();
    for (u32 round = 0; job_index(round) < problem.jobs(); ++round) {
      const Job job = problem.job(job_index(round));
      const Span span(problem, job, problem.sequence(lengths, job.batch).length);
#pragma unroll 1
      for (int key = span.first; key < span.end; key += kKeys) {
        keys.fill(k, job, key);
        values.fill(v, job, key);
      }
    }
  }

  __device__ static void start_scoring(u32 tile, Fragment (&query)[kWidth / 16],
                                       Sums<kKeys>& scores) {
    const u64 operand = swizzled_operand(tile);
    wgmma_fence(query);
    wgmma<T, kKeys, kReplace>(scores, query[0], operand);
#pragma unroll
    for (int step = 1; step < kWidth / 16; ++step) {
      const int offset = step / 4 * Tiles::kPanelBytes + step % 4 * 16 * sizeof(T);
      wgmma<T, kKeys>(scores, query[step], operand + offset / 16);
    }
    wgmma_commit();
  }

  __device__ static void start_mixing(u32 tile, Fragment (&weights)[kKeys / 16],
                                      Sums<kWidth>& sums) {
    const u64 operand = swizzled_operand(tile, Tiles::kPanelBytes);
    wgmma_settle(sums);
    wgmma_fence(weights);
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      wgmma<T, kWidth, kAdd, kAlongN>(sums, weights[step], operand + step * 64 * sizeof(T));
    }
    wgmma_commit();
  }

  __device__ void consume(u32 warp, const Heads<const T>& q, const Heads<T>& out) {
    const u32 own_turn = 1 + warp / 4, other_turn = 2 - warp / 4;  // named barriers
    const int row_in_job = 16 * warp + threadIdx.x % kWarpSize / kQuad;
    if (own_turn == 2) pass(other_turn, kConsumers);

    Job job = problem.job(blockIdx.x);
    await_earlier_kernels<false>();
    Sequence sequence = problem.sequence(lengths, job.batch);
    Queries<T, kWidth> queries;
    queries.fetch(problem, q, job, job.first_row + row_in_job);

    for (u32 round = 1;; ++round) {
      const int length = uniform(sequence.length);
      const Span span(problem, job, length);
      const int seen_by_all = problem.visible(job.first_row + 16 * warp, length);
      Softmax<T, kKeys, kWidth> softmax(problem, job.first_row + row_in_job, length);
      Fragment query[kWidth / 16], weights[kKeys / 16];
      queries.arrange(query);
      Sums<kKeys> scores;
      Sums<kWidth> sums = {};
      const auto weigh = [&](int key) {
        wgmma_settle(scores);
        keys.release();
        if (key < 0 || key + kKeys > seen_by_all) softmax.mask(scores, key);
        softmax.weigh(scores, problem.scale);
      };

      start_scoring(keys.await(), query, scores);
      wgmma_wait<0>();
      weigh(span.first);
      softmax.round(scores, weights);
#pragma unroll 1
      for (int key = span.first + kKeys; key < span.end; key += kKeys) {
        const u32 key_tile = keys.await();
        meet(own_turn, kConsumers);
        start_scoring(key_tile, query, scores);
        start_mixing(values.await(), weights, sums);
        pass(other_turn, kConsumers);
        wgmma_wait<1>();
        weigh(key);
        wgmma_wait<0>();
        wgmma_settle(sums);
        values.release();
        softmax.round(scores, weights);
        softmax.rescale(sums);
      }
      start_mixing(values.await(), weights, sums);

      // The next job's q is on its way while this one's last product runs and its rows are written.
      const Job finished = job;
      const float blank = sequence.blank;
      const bool more = job_index(round) < problem.jobs();
      if (more) {
        job = problem.job(job_index(round));
        sequence = problem.sequence(lengths, job.batch);
        queries.fetch(problem, q, job, job.first_row + row_in_job);
      }
      wgmma_wait<0>();
      wgmma_settle(sums);
      values.release();
      softmax.write(sums, problem, out, finished, finished.first_row + row_in_job, blank);
      if (!more) return;
    }
  }
};
#endif

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, 1)
    attention_hopper(const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
                     Problem problem, Indexes lengths, Heads<const T> q, Heads<T> out) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Tiles = Ring<T, kWidth>;
  extern __shared__ __align__(1024) u8 shared[];  // the swizzle repeats every 1024 bytes
  __shared__ typename Tiles::Barriers barriers[2];
  if (threadIdx.x < 2 * kStages) {
    barriers[threadIdx.x % 2].full[threadIdx.x / 2].init(1);
    barriers[threadIdx.x % 2].empty[threadIdx.x / 2].init(kConsumers);
    Barrier::publish();
  }
  __syncthreads();

  Block<T, kWidth> block{
      problem, lengths, {shared, barriers[0]}, {shared + kStages * Tiles::kBytes, barriers[1]}};
  const u32 warp = uniform(threadIdx.x / kWarpSize);
  if (warp >= kConsumers) {
    keep_registers<24>();
    if (warp == kConsumers && elected()) block.produce(k, v);
  } else {
    claim_registers<240>();
    block.consume(warp, q, out);
  }
#else
  await_earlier_kernels();
  __trap();  // no plan chooses this kernel for such a target
#endif
}
