// softmax(q K^T * scale) V for a prompt on Hopper, in 16-bit types.
//
// A block stays for many jobs of 128 rows. One thread, the producer, keeps rings of K and V tiles
// full through the copy engine, from job to job. Two warpgroups consume them, for 64 rows each. The
// tensor cores would idle during a softmax, so it is hidden twice over: a warpgroup scores the next
// tile before it mixes the last, and the two take turns to issue those products.
#include "softmax.cuh"
#include "tensor_map.cuh"

constexpr int kConsumers = 8;  // warps
constexpr int kThreads = (kConsumers + 4) * kWarpSize;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "ring.cuh"
#include "wgmma.cuh"

enum Meeting { kTurn = 1, kQuery = 3 };  // named barriers, one of each for each warpgroup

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

// Tiles of K or of V, as [kWidth / 64][kKeys][64].
template <class T, int kWidth>
struct Ring {
  static constexpr int kKeys = kWidth < 256 ? 128 : 64, kStages = kWidth < 256 ? 3 : 2;
  static constexpr int kPanelBytes = kKeys * 64 * sizeof(T), kBytes = kWidth / 64 * kPanelBytes;

  struct Barriers {
    Barrier full[kStages], empty[kStages];
  };

  u8* tiles;
  Barriers& barriers;
  Turn turn;

  // One thread calls this.
  __device__ static void prepare(Barriers& barriers) {
    for (Barrier& full : barriers.full) full.init(1);
    for (Barrier& empty : barriers.empty) empty.init(kConsumers);
    Barrier::publish();
  }

  // Where the 16 columns of a step lie in a tile, as an offset to its operand.
  __device__ static int columns(int step) {
    return (step / 4 * kPanelBytes + step % 4 * 16 * sizeof(T)) / 16;
  }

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

// A warpgroup's rows of q, in its registers.
template <class T, int kWidth>
struct Query {
  using Tiles = Ring<T, kWidth>;
  Fragment fragments[kWidth / 16];

  __device__ Query(const Queries<T, kWidth>& fetched, u8*, u32) { fetched.arrange(fragments); }

  __device__ void multiply(u64 keys, Sums<Tiles::kKeys>& scores) {
    wgmma_fence(fragments);
    wgmma<T, Tiles::kKeys, kReplace>(scores, fragments[0], keys);
#pragma unroll
    for (int step = 1; step < kWidth / 16; ++step) {
      wgmma<T, Tiles::kKeys>(scores, fragments[step], keys + Tiles::columns(step));
    }
  }
};

// At this width the sums leave no registers for them. They lie in shared memory, as a tile does.
template <class T>
struct Query<T, 256> {
  using Tiles = Ring<T, 256>;
  u64 operand;

  __device__ Query(const Queries<T, 256>& fetched, u8* room, u32 warp) {
    u8* const tile = room + warp / 4 * Tiles::kBytes;
    const u32 g = threadIdx.x % kWarpSize / kQuad, t = threadIdx.x % kQuad;
    meet(kQuery + warp / 4, 4);  // all have done with the last job's
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const u32 row = warp % 4 * 16 + g + i % 2 * 8, vector = i / 2 % 2 * kQuad + t;
      auto* const panel = reinterpret_cast<Vector<T>*>(tile + i / 4 * Tiles::kPanelBytes);
      panel[row * 8 + (vector ^ g)] = fetched.vectors[i / 2][i % 2];
    }
    publish_to_wgmma();
    meet(kQuery + warp / 4, 4);
    operand = swizzled_operand(shared_address(tile));
  }

  __device__ void multiply(u64 keys, Sums<Tiles::kKeys>& scores) const {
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
  using Tiles = Ring<T, kWidth>;
  static constexpr int kKeys = Tiles::kKeys;

  const Problem& problem;
  const Indexes& lengths;
  Tiles keys, values;
  u8* room_for_q;

  __device__ void produce(const TensorMap& k, const TensorMap& v) {
    k.warm(), v.warm();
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

  __device__ static void start_scoring(u32 tile, Query<T, kWidth>& query, Sums<kKeys>& scores) {
    query.multiply(swizzled_operand(tile), scores);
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
    const u32 own_turn = kTurn + warp / 4, other_turn = kTurn + 1 - warp / 4;
    const int row_in_job = 16 * warp + threadIdx.x % kWarpSize / kQuad;
    if (own_turn != kTurn) pass(other_turn, kConsumers);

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

      // If there are registers for it, the next job's q is on its way while this one ends.
      const Job finished = job;
      const float blank = sequence.blank;
      const bool more = job_index(round) < problem.jobs();
      if (more && kWidth < 256) begin(round);
      wgmma_wait<0>();
      wgmma_settle(sums);
      values.release();
      softmax.write(sums, problem, out, finished, finished.first_row + row_in_job, blank);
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
  using Tiles = Ring<T, kWidth>;
  extern __shared__ __align__(1024) u8 shared[];  // the swizzle repeats every 1024 bytes
  __shared__ typename Tiles::Barriers barriers[2];
  if (threadIdx.x < 2) Tiles::prepare(barriers[threadIdx.x]);
  __syncthreads();

  constexpr int kRingBytes = Tiles::kStages * Tiles::kBytes;
  Block<T, kWidth> block{problem,
                         lengths,
                         {shared, barriers[0]},
                         {shared + kRingBytes, barriers[1]},
                         shared + 2 * kRingBytes};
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
