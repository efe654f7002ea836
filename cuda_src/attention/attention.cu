// softmax(q K^T * scale) V for decoding, in 16-bit types, on the tensor cores of sm_80 and later.
//
// A job has at most 8 rows, so both products are taken transposed: K and V are the A operands, and
// go from memory straight to the registers. The keys are split instead (split-KV). Runs of 16 go
// round the warps of gridDim.y blocks, which is even for any length, and no warp waits for another.
// Their Partials merge in the block, then in its cluster, and last, if need be, in attention_merge.
#include "attention/partial.cuh"
#include "attention/runs.cuh"
#include "common/pipeline.cuh"
#include "ptx/cluster.cuh"
#include "ptx/mma.cuh"

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kRows = 8;

#if __CUDA_ARCH__ >= 800
// A warp's keys. With g = lane / 4 and t = lane % 4, a thread has the scores of keys g and g + 8
// for rows 2t and 2t + 1; and of those rows' accumulators, columns 8g to 8g + 7 of every 64.
template <class T, int kWidth, int kValueWidth>
struct Warp {
  using Lanes = RowLanes<kQuad, kWarpSize / kQuad>;

  const Problem& problem;
  int g = threadIdx.x % kWarpSize / kQuad, t = threadIdx.x % kQuad;

  Vector<T> keys[2][kWidth / 32];  // with zeros past the width
  Vector<T> values[4][kValueWidth / 64];
  float row_max[2] = {kNoScore, kNoScore}, row_sum[2] = {};
  float acc[kValueWidth / 16][4] = {};

  template <class Runs>
  __device__ void fetch_keys(const Runs& runs) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const T* key = runs.key(r);
#pragma unroll
      for (int i = 0; i < kWidth / 32; ++i) {
        keys[r][i] = load_or_zeros(8 * t + 32 * i < problem.width, key + 32 * i);
      }
    }
  }

  template <class Runs>
  __device__ void fetch_values(const Runs& runs) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const T* value = runs.value(r);
#pragma unroll
      for (int i = 0; i < kValueWidth / 64; ++i) {
        values[r][i] = load_or_zeros(8 * g + 64 * i < problem.value_width, value + 64 * i);
      }
    }
  }

  // Any 16 columns will do for an MMA, if the query's are the same. Two chains of them overlap.
  __device__ void multiply_qk(const Vector<T> (*query)[kWarpSize], float (&scores)[4]) const {
    float chains[2][4] = {};
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
      const int i = step / 2, w = step % 2 * 2;
      const auto &low = keys[0][i].words, &high = keys[1][i].words;
      const Vector<T> row = query[i][g * kQuad + t];
      mma<T>(chains[step % 2], {low[w], high[w], low[w + 1], high[w + 1]}, row.words[w],
             row.words[w + 1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = chains[0][i] + chains[1][i];
  }

  template <bool kExtended>
  __device__ void mask(const Job& job, int run, float (&scores)[4]) const {
    const bool at_edge = !job.unmasked.covers({run, run + kRunKeys});
    if (!kExtended && !at_edge) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const RowScores<2, 1, 8, 2> of_row{scores + r, run + g};
      problem.mask_scores<T, kExtended>(job, job.rows.first + 2 * t + r, at_edge, of_row);
    }
  }

  // The online softmax. Memory is the limit here, so the maximum never lags.
  __device__ void exponentiate(float (&scores)[4]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float &low = scores[r], &high = scores[r + 2];
      const float new_max = fmaxf(row_max[r], Lanes::max(fmaxf(low, high)));
      const float correction = exp2f((row_max[r] - new_max) * problem.scale);
      low = weight_of<T>(low, new_max, problem.scale);
      high = weight_of<T>(high, new_max, problem.scale);
      row_max[r] = new_max, row_sum[r] = row_sum[r] * correction + (low + high);
#pragma unroll
      for (auto& four : acc) four[r] *= correction, four[r + 2] *= correction;
    }
  }

  // V's pairs run along its columns, and an MMA's along the keys: so even columns are picked out as
  // its rows 0 to 7, and odd ones as the rest.
  __device__ void multiply_pv(const float (&weights)[4]) {
    const auto pairs = Vector<T, 4>::of([&](int i) { return weights[i]; });
    const u32 low = transposed(pairs.words[0]), high = transposed(pairs.words[1]);
#pragma unroll
    for (int step = 0; step < kValueWidth / 16; ++step) {
      const auto picked = [&](int r, bool odd) {
        const auto word = [&](int key) { return values[key][step / 4].words[step % 4]; };
        return __byte_perm(word(r), word(r + 1), odd ? 0x7632 : 0x5410);
      };
      mma<T>(acc[step], {picked(0, false), picked(0, true), picked(2, false), picked(2, true)}, low,
             high);
    }
  }

  __device__ void write(Partial* parts, int items) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      Partial part{{}, row_max[r], Lanes::sum(row_sum[r])};
#pragma unroll
      for (int i = 0; i < kValueWidth / 64; ++i) {
#pragma unroll
        for (int c = 0; c < 8; ++c) part.acc[c] = acc[4 * i + c / 2][c % 2 * 2 + r];
        const int item = (2 * t + r) * (kValueWidth / kPartialColumns) + 8 * i + g;
        if (item < items) parts[item] = part;
      }
    }
  }

 private:
  __device__ static Vector<T> load_or_zeros(bool exists, const T* address) {
    Vector<T> vector{};
    load_once_if(exists, address, vector.words);
    return vector;
  }
};
#endif

// The blocks of a cluster, among which the items are dealt out. Before sm_90 there is only one.
struct Cluster {
  static constexpr int kMostBlocks = 8;

  const SmallDivisor& blocks;
  int items;
  int rank = int(blockIdx.y) % blocks, owned = (items + blocks.value - 1 - rank) / blocks;

  __device__ void prepare() const {
#if __CUDA_ARCH__ >= 900
    if (blocks.value == 1) return;
    if (threadIdx.x == 0) {
      delivered().init(1);
      Barrier::fence_init();
      delivered().arrive_expecting(owned * blocks.value * sizeof(Partial));
    }
    cluster_sync_relaxed();  // no block may send before all are ready to receive
#endif
  }

  // The item that this thread finishes, if there is such a one.
  __device__ int item() const { return threadIdx.x * blocks.value + rank; }

  // Reduces across the cluster. Thread i passes the block's Partial of item i. If this is true, it
  // gets the whole cluster's Partial of its own item().
  __device__ bool merge(Partial& partial, Partial* inbox, float scale) const {
#if __CUDA_ARCH__ >= 900
    if (blocks.value > 1) {
      const int i = threadIdx.x;
      const int room = (items + blocks.value - 1) / blocks;
      send_partial(i % blocks, inbox + rank * room + i / blocks, partial);
      if (i >= owned) return false;
      delivered().wait_for_cluster();
      partial = Partial::merge<kMostBlocks>(scale, [&](int from) {
        return from < blocks.value ? inbox[from * room + i] : Partial::none();
      });
    }
#endif
    return true;
  }

#if __CUDA_ARCH__ >= 900
 private:
  __device__ static Barrier& delivered() {
    __shared__ Barrier barrier;
    return barrier;
  }

  __device__ static void send_partial(u32 receiver, const Partial* slot, const Partial& partial) {
    float4 fours[sizeof(Partial) / sizeof(float4)];
    memcpy(fours, &partial, sizeof partial);
    const auto* to = reinterpret_cast<const float4*>(slot);
    for (const float4 four : fours) send(receiver, to++, four, delivered());
  }
#endif
};

// A cluster is `blocks` of a job's gridDim.y, and one of the problem's splits. An item is 8 columns
// of a row. Shared memory has [kWarps][items] Partials, and then an inbox for other blocks'.
//
// A warp has one run in flight, which keeps memory busy only if most multiprocessors have a block.
// Otherwise it also asks L2 for the run that is `lookahead` steps on.
template <class T, int kWidth, int kValueWidth, bool kExtended>
__global__ void __launch_bounds__(kThreads, 1)
    attention(SmallDivisor blocks, int lookahead, const __grid_constant__ Arrays<T> arrays,
              const __grid_constant__ Problem problem) {
#if __CUDA_ARCH__ >= 800
  constexpr int kItemsPerRow = kValueWidth / kPartialColumns;
  static_assert(kRows * kItemsPerRow <= kThreads);
  extern __shared__ Partial parts[];
  const int warp_number = uniform(threadIdx.x / kWarpSize), lane = threadIdx.x % kWarpSize;
  const int first_offset = (blockIdx.y * kWarps + warp_number) * kRunKeys;
  const int step = gridDim.y * kWarps * kRunKeys;

  // The length is seldom the work of the very last kernel, and nor is most of the cache.
  const JobPlace place = problem.place(blockIdx.x);
  const int likely = problem.lengths.data ? problem.lengths.peek(place.batch) : problem.slots;
  Job job = problem.job(place, likely);
  const bool is_dense = !kExtended || !problem.pages.table.data;
#pragma unroll 1
  for (int i = 0; is_dense && i < early_runs(job, step) && i * step < job.keys.size(); ++i) {
    prefetch_run<kWidth>(problem, arrays, job, job.keys.first + first_offset + i * step);
  }
  const int items = job.rows.size() * kItemsPerRow, column = lane % kQuad * 8 + warp_number * 32;
  const T* const from_q = arrays.query(problem.query(job, job.rows.first + lane / kQuad)) + column;
  const Cluster cluster{blocks, items};

  // A short call is a chain of latencies, so all that can be is worked out before the wait.
  const int column_out = cluster.item() % kItemsPerRow * kPartialColumns;
  const Query query_out = problem.query(job, job.rows.first + cluster.item() / kItemsPerRow);
  Runs<T, kExtended> runs{problem, arrays, job};
  runs.precompute(job.keys.first + first_offset);
  if (problem.sinks.data) prefetch_line(problem.sinks.data);
  if (cluster.item() < items) prefetch_line(arrays.result(query_out));
  cluster.prepare();
  await_earlier_kernels<false>();
  admit_next_kernel();  // any sooner, and its first requests would be in the way of these

  // The first keys, or with kExtended their pages, are asked for together with the length; and
  // again if that was not as guessed.
  Warp<T, kWidth, kValueWidth> warp{problem};
  const auto fetch_first = [&] {
    const int run = job.keys.first + first_offset;
    if (run >= job.keys.end) return;
    if (kExtended) runs.locate(run), runs.look_up(run + step);
    warp.fetch_keys(runs), warp.fetch_values(runs);
  };
  const auto guess = [&] {
    if (!kExtended) return fetch_first();
    if (first_offset < job.keys.size()) runs.look_up(job.keys.first + first_offset);
  };
  const Vector<T> of_q = column < problem.width ? load(from_q) : Vector<T>{};
  guess();
  if (const i64 length = problem.length(job.batch); length != likely) {
    job = problem.job(place, length);
    runs.precompute(job.keys.first + first_offset);
    guess();
  }
  if (kExtended) fetch_first();
  warp.row_sum[0] = warp.row_sum[1] = job.poison;
  __shared__ Vector<T> query[kWarps][kWarpSize];  // row g, columns 8t to 8t + 7 of every 32
  query[warp_number][lane] = of_q;
  __syncthreads();

#pragma unroll 1
  for (int run = job.keys.first + first_offset; run < job.keys.end; run += step) {
    const int next = run + step;
    if (is_dense && lookahead) prefetch_run<kWidth>(problem, arrays, job, run + lookahead * step);
    float scores[4];
    warp.multiply_qk(query, scores);
    if (next < job.keys.end) {
      runs.locate(next), runs.look_up(next + step);
      warp.fetch_keys(runs);
    }
    warp.template mask<kExtended>(job, run, scores);
    warp.exponentiate(scores);
    warp.multiply_pv(scores);
    if (next < job.keys.end) warp.fetch_values(runs);
  }
  warp.write(parts + warp_number * items, items);
  __syncthreads();

  // Neighbouring threads read neighbouring Partials, which lie in different banks.
  if (threadIdx.x >= items) return;
  Partial merged =
      Partial::merge<kWarps>(problem.scale, [&](int i) { return parts[i * items + threadIdx.x]; });
  if (!cluster.merge(merged, parts + kWarps * items, problem.scale)) return;
  merged.write<true>(problem, arrays, query_out, column_out, int(blockIdx.y) / blocks);
#else
  __trap();  // no plan chooses this kernel for such a target
#endif
}
