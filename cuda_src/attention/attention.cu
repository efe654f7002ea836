// softmax(q K^T * scale) V for decoding, in 16-bit types, on the tensor cores of sm_80 and later.
//
// A job has at most 8 rows, so both products are taken transposed: K and V are the A operands, and
// go from memory straight to the registers. The keys are split instead (split-KV). Runs of 16 go
// round the warps of gridDim.y blocks, which is even for any length, and no warp waits for another.
// Their Partials merge in the block, then in its cluster, and last, if need be, in attention_merge.
#include "attention/partial.cuh"
#include "ptx/cluster.cuh"
#include "ptx/mma.cuh"

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kRows = 8, kKeys = 16;

// The columns of a job's rows, in runs of one Partial.
template <class T, int kWidth>
struct Items {
  static constexpr u32 kPerRow = kWidth / kPartialColumns, kMost = kRows * kPerRow;
  static_assert(kMost <= kThreads);

  const Problem& problem;
  Job job;
  int count = min(problem.job_rows, problem.rows() - job.first_row) * kPerRow;

  __device__ void write(u32 item, const Partial& whole, Sequence sequence,
                        const Heads<T>& out) const {
    const int row = job.first_row + item / kPerRow, column = item % kPerRow * kPartialColumns;
    const bool sees_any = problem.visible(row, sequence.length);
    if (column >= problem.width) return;
    store(problem.head(out, job, row) + column,
          Vector<T>::of([&](int i) { return whole.result(i, sees_any, sequence.blank); }));
  }

  // Scratch memory is [jobs][clusters][kMost].
  __device__ static i64 first_partial(u32 item, int clusters) {
    return i64(blockIdx.x) * clusters * kMost + item;
  }
};

#if __CUDA_ARCH__ >= 800
// A warp's keys. With g = lane / 4 and t = lane % 4, a thread has the scores of keys g and g + 8
// for rows 2t and 2t + 1; and of those rows' accumulators, columns 8g to 8g + 7 of every 64.
template <class T, int kWidth>
struct Warp {
  const Problem& problem;
  const T *k, *v;  // the thread's first column, in slot 0
  i64 k_stride, v_stride;
  int g = threadIdx.x % kWarpSize / kQuad, t = threadIdx.x % kQuad;

  Vector<T> keys[2][kWidth / 32] = {};  // columns past the width stay zero
  Vector<T> values[4][kWidth / 64] = {};
  float row_max[2] = {kNoScore, kNoScore}, row_sum[2] = {};
  float acc[kWidth / 16][4] = {};

  // Slots from `end` on may hold NaN, which a weight of 0 would not cancel: the last is read again.
  __device__ void fetch_keys(int first, int end) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const T* key = k + min(first + g + 8 * r, end - 1) * k_stride;
#pragma unroll
      for (int i = 0; i < kWidth / 32; ++i) {
        load_once_if(8 * t + 32 * i < problem.width, key + 32 * i, keys[r][i].words);
      }
    }
  }

  __device__ void fetch_values(int first, int end) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const T* value = v + min(first + 2 * t + r / 2 * 8 + r % 2, end - 1) * v_stride;
#pragma unroll
      for (int i = 0; i < kWidth / 64; ++i) {
        load_once_if(8 * g + 64 * i < problem.width, value + 64 * i, values[r][i].words);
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

  // The online softmax: weights are relative to the largest score so far.
  __device__ void exponentiate(float (&scores)[4], int first, const int (&visible)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float &low = scores[r], &high = scores[r + 2];
      if (first + g >= visible[r]) low = -infinity();
      if (first + g + 8 >= visible[r]) high = -infinity();
      const float new_max = fmaxf(
          row_max[r], across_quads(fmaxf(low, high), [](float a, float b) { return fmaxf(a, b); }));
      const float correction = exp2f((row_max[r] - new_max) * problem.scale);
      low = exp2f((low - new_max) * problem.scale), high = exp2f((high - new_max) * problem.scale);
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
    for (int step = 0; step < kWidth / 16; ++step) {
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
      Partial part{
          {}, row_max[r], across_quads(row_sum[r], [](float a, float b) { return a + b; })};
#pragma unroll
      for (int i = 0; i < kWidth / 64; ++i) {
#pragma unroll
        for (int c = 0; c < 8; ++c) part.acc[c] = acc[4 * i + c / 2][c % 2 * 2 + r];
        const int item = (2 * t + r) * (kWidth / kPartialColumns) + 8 * i + g;
        if (item < items) parts[item] = part;
      }
    }
  }

 private:
  template <class Combine>
  __device__ static float across_quads(float value, Combine combine) {
#pragma unroll
    for (int distance = kQuad; distance < kWarpSize; distance *= 2) {
      value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
    }
    return value;
  }
};
#endif

// The blocks of a cluster, among which the items are dealt out. Before sm_90 there is only one.
struct Cluster {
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

  // Reduces across the cluster. Thread i passes the block's Partial of item i. It gets an item's
  // number, with the whole cluster's Partial of that item, or else -1.
  __device__ int merge(Partial& partial, Partial* inbox, float scale) const {
    const int i = threadIdx.x;
#if __CUDA_ARCH__ >= 900
    if (blocks.value > 1) {
      const int room = (items + blocks.value - 1) / blocks;
      send_partial(i % blocks, inbox + rank * room + i / blocks, partial);
      if (i >= owned) return -1;
      delivered().wait_for_cluster();
      partial = Partial::merge(inbox + i, blocks.value, room, scale);
    }
#endif
    return i * blocks.value + rank;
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

// A cluster is `blocks` of a job's gridDim.y. If there are several, their results go to `partials`.
// Shared memory has [kWarps][items] Partials, and then an inbox for those of other blocks.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, 1)
    attention(Problem problem, SmallDivisor blocks, Indexes lengths, Heads<const T> q,
              Heads<const T> k, Heads<const T> v, Heads<T> out, void* partials) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ Partial parts[];
  const Job job = problem.job(blockIdx.x);
  const Items<T, kWidth> items{problem, job};
  const int lane = threadIdx.x % kWarpSize, g = lane / kQuad, t = lane % kQuad;
  const int first = (blockIdx.y * kWarps + threadIdx.x / kWarpSize) * kKeys;
  const int step = gridDim.y * kWarps * kKeys;
  const int column = 8 * t + threadIdx.x / kWarpSize * 32;
  const T* const from_q = problem.head(q, job, min(job.first_row + g, problem.rows() - 1)) + column;
  const T* const keys = k.at(job.batch, 0, job.kv_head);
  const T* const values = v.at(job.batch, 0, job.kv_head);
  Warp<T, kWidth> warp{problem, keys + 8 * t, values + 8 * g, k.token_stride, v.token_stride};
  const Cluster cluster{blocks, items.count};

  // The length is seldom the work of the very last kernel, and nor is most of the cache.
  const int likely = min(lengths.data ? lengths.peek(job.batch) : problem.slots, problem.slots);
  const int ahead = min(likely, first + (likely >= 16 * step ? 4 : 1) * step);
#pragma unroll 1
  for (int key = first + lane % kKeys; key < ahead; key += step) {
    const T* head = lane < kKeys ? keys + key * k.token_stride : values + key * v.token_stride;
#pragma unroll
    for (int at = 0; at < kWidth; at += 64) {
      if (at < problem.width) prefetch_line(head + at);
    }
  }
  cluster.prepare();
  await_earlier_kernels<false>();
  admit_next_kernel();  // any sooner, and its first requests would be in the way of these

  // The first keys are asked for together with the length, and again if that was not as guessed.
  const auto fetch = [&](int end) {
    if (first < end) warp.fetch_keys(first, end), warp.fetch_values(first, end);
  };
  const Vector<T> of_q = column < problem.width ? load(from_q) : Vector<T>{};
  fetch(likely);
  const Sequence sequence = problem.sequence(lengths, job.batch);
  const int end = sequence.length;
  if (end != likely) fetch(end);
  __shared__ Vector<T> query[kWarps][kWarpSize];  // row g, columns 8t to 8t + 7 of every 32
  query[threadIdx.x / kWarpSize][lane] = of_q;
  __syncthreads();

  const int row = job.first_row + 2 * t;
  const int visible[] = {problem.visible(row, end), problem.visible(row + 1, end)};
#pragma unroll 1
  for (int key = first; key < end; key += step) {
    float scores[4];
    warp.multiply_qk(query, scores);
    if (key + step < end) warp.fetch_keys(key + step, end);
    warp.exponentiate(scores, key, visible);
    warp.multiply_pv(scores);
    if (key + step < end) warp.fetch_values(key + step, end);
  }
  warp.write(parts + threadIdx.x / kWarpSize * items.count, items.count);
  __syncthreads();

  if (threadIdx.x >= items.count) return;
  Partial merged = Partial::merge(parts + threadIdx.x, kWarps, items.count, problem.scale);
  const int item = cluster.merge(merged, parts + kWarps * items.count, problem.scale);
  if (item < 0) return;
  if (!partials) return items.write(item, merged, sequence, out);
  const i64 first_partial = items.first_partial(item, int(gridDim.y) / blocks);
  static_cast<Partial*>(partials)[first_partial + int(blockIdx.y) / blocks * items.kMost] = merged;
#else
  __trap();  // no plan chooses this kernel for such a target
#endif
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads)
    attention_merge(Problem problem, int clusters, Indexes lengths, const void* partials,
                    Heads<T> out) {
  const Items<T, kWidth> items{problem, problem.job(blockIdx.x)};
  const auto* parts =
      static_cast<const Partial*>(partials) + items.first_partial(threadIdx.x, clusters);
  await_earlier_kernels();
  if (threadIdx.x >= items.count) return;
  const Sequence sequence = problem.sequence(lengths, items.job.batch);
  items.write(threadIdx.x, Partial::merge(parts, clusters, items.kMost, problem.scale), sequence,
              out);
}
