// softmax(q K^T * scale) V for prefill on Hopper, in 16-bit types.
//
// Blocks are persistent and warp-specialized, and a job is 128 rows. One thread, the producer,
// keeps pipelines of K and V tiles full by TMA, from job to job. Two warpgroups consume them, for
// 64 rows each. The tensor cores would idle during a softmax, so it is hidden twice over: a
// warpgroup issues the next tile's Q K^T before the last one's P V, and the two ping-pong to issue
// those products.
#include "attention/softmax.cuh"
#include "ptx/tma.cuh"

constexpr int kConsumers = 8;  // warps
constexpr int kThreads = (kConsumers + 4) * kWarpSize;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "common/pipeline.cuh"
#include "ptx/wgmma.cuh"

enum NamedBarrier { kPingPong = 1, kQuery = 3 };  // one of each for each warpgroup

// A block's jobs, in rounds. Later jobs are shorter, so every other round is dealt out backwards.
__device__ inline u32 job_index(u32 round) {
  return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

// The keys of a job. Slots past the length may hold NaN, which a weight of 0 would not cancel. So a
// last tile that would reach them is moved back, and the first starts before key 0, in zeros.
template <int kKeys>
struct Span {
  int first, end;

  __device__ Span(const Problem& problem, Job job, int length) {
    const int seen = problem.visible(job.first_row + problem.job_rows - 1, length);
    const int covered = max((seen + kKeys - 1) / kKeys, 1) * kKeys;
    end = min(covered, length), first = end - covered;
  }
};

// The pipeline of K or of V. A stage is a tile, as [kWidth / 64][kKeys][64].
template <class T, int kWidth>
struct Pipeline {
  static constexpr int kKeys = kWidth < 256 ? 128 : 64, kStages = kWidth < 256 ? 3 : 2;
  static constexpr int kPanelBytes = kKeys * 64 * sizeof(T), kBytes = kWidth / 64 * kPanelBytes;

  struct Barriers {
    Barrier full[kStages], empty[kStages];
  };

  u8* tiles;
  Barriers& barriers;
  PipelineState state;

  // Initialises the barriers, from one thread.
  __device__ static void prepare(Barriers& barriers) {
    for (Barrier& full : barriers.full) full.init(1);
    for (Barrier& empty : barriers.empty) empty.init(kConsumers);
    Barrier::fence_init();
  }

  // Where the 16 columns of a step lie in a tile, as an offset to its operand.
  __device__ static int columns(int step) {
    return (step / 4 * kPanelBytes + step % 4 * 16 * sizeof(T)) / 16;
  }

  __device__ void fill(const TensorMap& map, Job job, int key) {
    Barrier& full = barriers.full[state.stage];
    barriers.empty[state.stage].wait(state.parity ^ 1);
    full.arrive_expecting(kBytes);
#pragma unroll
    for (int panel = 0; panel < kWidth / 64; ++panel) {
      map.copy(tiles + state.stage * kBytes + panel * kPanelBytes,
               {64 * panel, key, job.kv_head, job.batch}, full);
    }
    state.advance(kStages);
  }

  // Waits until the next stage is full, and gives its address.
  __device__ u32 await() const {
    barriers.full[state.stage].wait(state.parity);
    return shared_address(tiles) + state.stage * kBytes;
  }

  __device__ void release() {
    if (elected()) barriers.empty[state.stage].arrive();
    state.advance(kStages);
  }
};

// A warpgroup's rows of q, in its registers.
template <class T, int kWidth>
struct Query {
  using Tiles = Pipeline<T, kWidth>;
  Fragment fragments[kWidth / 16];

  __device__ Query(const Queries<T, kWidth>& fetched, u8*, u32) { fetched.arrange(fragments); }

  __device__ void multiply(u64 keys, Accumulator<Tiles::kKeys>& scores) {
    wgmma_fence(fragments);
    wgmma<T, Tiles::kKeys, kReplace>(scores, fragments[0], keys);
#pragma unroll
    for (int step = 1; step < kWidth / 16; ++step) {
      wgmma<T, Tiles::kKeys>(scores, fragments[step], keys + Tiles::columns(step));
    }
  }
};

// At this width the accumulator leaves no registers for q, so q is a tile in shared memory.
template <class T>
struct Query<T, 256> {
  using Tiles = Pipeline<T, 256>;
  u64 operand;

  __device__ Query(const Queries<T, 256>& fetched, u8* room, u32 warp) {
    u8* const tile = room + warp / 4 * Tiles::kBytes;
    const u32 g = threadIdx.x % kWarpSize / kQuad, t = threadIdx.x % kQuad;
    named_barrier_sync(kQuery + warp / 4, 4);  // all have done with the last job's
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const u32 row = warp % 4 * 16 + g + i % 2 * 8, vector = i / 2 % 2 * kQuad + t;
      auto* const panel = reinterpret_cast<Vector<T>*>(tile + i / 4 * Tiles::kPanelBytes);
      panel[row * 8 + (vector ^ g)] = fetched.vectors[i / 2][i % 2];
    }
    fence_async_proxy();
    named_barrier_sync(kQuery + warp / 4, 4);
    operand = matrix_descriptor(shared_address(tile));
  }

  __device__ void multiply(u64 keys, Accumulator<Tiles::kKeys>& scores) const {
    wgmma_fence();
    wgmma_from_shared<T, kReplace>(scores, operand, keys);
#pragma unroll
    for (int step = 1; step < 16; ++step) {
      wgmma_from_shared<T, kAdd>(scores, operand + Tiles::columns(step),
                                 keys + Tiles::columns(step));
    }
  }
};

template <class T, int kWidth>
struct Block {
  using Tiles = Pipeline<T, kWidth>;
  static constexpr int kKeys = Tiles::kKeys;

  const Problem& problem;
  const Indexes& lengths;
  Tiles keys, values;
  u8* room_for_q;

  __device__ void produce(const TensorMap& k, const TensorMap& v) {
    k.prefetch_descriptor(), v.prefetch_descriptor();
    await_earlier_kernels();
    for (u32 round = 0; job_index(round) < problem.jobs(); ++round) {
      const Job job = problem.job(job_index(round));
      const Span<kKeys> span(problem, job, problem.sequence(lengths, job.batch).length);
#pragma unroll 1
      for (int key = span.first; key < span.end; key += kKeys) {
        keys.fill(k, job, key);
        values.fill(v, job, key);
      }
    }
  }

  __device__ static void issue_qk(u32 tile, Query<T, kWidth>& query, Accumulator<kKeys>& scores) {
    query.multiply(matrix_descriptor(tile), scores);
    wgmma_commit();
  }

  __device__ static void issue_pv(u32 tile, Fragment (&weights)[kKeys / 16],
                                  Accumulator<kWidth>& acc) {
    const u64 operand = matrix_descriptor(tile, Tiles::kPanelBytes);
    fence_accumulator(acc);
    wgmma_fence(weights);
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      wgmma<T, kWidth, kAdd, kAlongN>(acc, weights[step], operand + step * 64 * sizeof(T));
    }
    wgmma_commit();
  }

  __device__ void consume(u32 warp, const Heads<const T>& q, const Heads<T>& out) {
    const u32 own_barrier = kPingPong + warp / 4, other_barrier = kPingPong + 1 - warp / 4;
    const int row_in_job = 16 * warp + threadIdx.x % kWarpSize / kQuad;
    if (own_barrier != kPingPong) named_barrier_arrive(other_barrier, kConsumers);

    Job job;
    Sequence sequence;
    Queries<T, kWidth> queries;
    const auto begin = [&](u32 round) {
      job = problem.job(job_index(round));
      sequence = problem.sequence(lengths, job.batch);
      queries.fetch(problem, q, job, job.first_row + row_in_job);
    };
    await_earlier_kernels<false>();
    begin(0);

    for (u32 round = 1;; ++round) {
      const int length = uniform(sequence.length);
      const Span<kKeys> span(problem, job, length);
      const int seen_by_all = problem.visible(job.first_row + 16 * warp, length);
      Softmax<T, kKeys, kWidth> softmax(problem, job.first_row + row_in_job, length);
      Query<T, kWidth> query(queries, room_for_q, warp);
      Fragment weights[kKeys / 16];
      Accumulator<kKeys> scores;
      Accumulator<kWidth> acc = {};
      const auto exponentiate = [&](int key) {
        fence_accumulator(scores);
        keys.release();
        if (key < 0 || key + kKeys > seen_by_all) softmax.mask(scores, key);
        softmax.exponentiate(scores, problem.scale);
      };

      issue_qk(keys.await(), query, scores);
      wgmma_wait<0>();
      exponentiate(span.first);
      softmax.round(scores, weights);
#pragma unroll 1
      for (int key = span.first + kKeys; key < span.end; key += kKeys) {
        const u32 key_tile = keys.await();
        named_barrier_sync(own_barrier, kConsumers);
        issue_qk(key_tile, query, scores);
        issue_pv(values.await(), weights, acc);
        named_barrier_arrive(other_barrier, kConsumers);
        wgmma_wait<1>();
        exponentiate(key);
        wgmma_wait<0>();
        fence_accumulator(acc);
        values.release();
        softmax.round(scores, weights);
        softmax.rescale(acc);
      }
      issue_pv(values.await(), weights, acc);

      // If there are registers for it, the next job's q is on its way while this one ends.
      const Job finished = job;
      const float blank = sequence.blank;
      const bool more = job_index(round) < problem.jobs();
      if (more && kWidth < 256) begin(round);
      wgmma_wait<0>();
      fence_accumulator(acc);
      values.release();
      softmax.epilogue(acc, problem, out, finished, finished.first_row + row_in_job, blank);
      if (!more) return;
      if (kWidth == 256) begin(round);
    }
  }
};
#endif

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, 1)
    attention_hopper(const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
                     Problem problem, Indexes lengths, Heads<const T> q, Heads<T> out) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Tiles = Pipeline<T, kWidth>;
  extern __shared__ __align__(1024) u8 shared[];  // the swizzle repeats every 1024 bytes
  __shared__ typename Tiles::Barriers barriers[2];
  if (threadIdx.x < 2) Tiles::prepare(barriers[threadIdx.x]);
  __syncthreads();

  constexpr int kPipelineBytes = Tiles::kStages * Tiles::kBytes;
  Block<T, kWidth> block{problem,
                         lengths,
                         {shared, barriers[0]},
                         {shared + kPipelineBytes, barriers[1]},
                         shared + 2 * kPipelineBytes};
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
