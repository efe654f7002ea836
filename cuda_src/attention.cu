// softmax(q K^T * scale) V on the tensor cores of sm_80 and later, for 16-bit types.
//
// Tiles of K and V pass through a ring in shared memory. Slots that no row of the job sees arrive
// as zeros: they may hold anything, and a weight of 0 would not cancel a NaN. The warps of a block
// share the work in one of two ways:
//
//   by rows   for a prompt: each warp has 16 rows of its own, and all read the same tile.
//   by keys   for decoding, where 16 rows are all there is: each warp fetches and takes 16 keys of
//             every tile, and waits for no other. The tiles are dealt out among gridDim.y blocks,
//             in turn, which is even for any length. Their Partials merge within the block, then
//             within its cluster, and if there are several of those, in attention_merge.
#include "cluster.cuh"
#include "partial.cuh"
#include "softmax.cuh"

#define AHEAD 4
constexpr int kTileElements = 8192;  // of K, and as many of V
constexpr int kMergeThreads = 128;

__host__ __device__ constexpr int warps_for(int width, bool by_keys) {
  return by_keys ? kTileElements / width / 16 : 8;
}

// The columns of a job's rows, in runs of one Partial.
template <class T>
struct Items {
  const Problem& problem;
  Job job;
  int per_row;  // some may lie past the width

  __device__ int count() const {
    return min(problem.job_rows, problem.rows() - job.first_row) * per_row;
  }

  __device__ void write(int item, const Partial& whole, Sequence sequence,
                        const Heads<T>& out) const {
    const int row = job.first_row + item / per_row, column = item % per_row * kPartialColumns;
    const bool sees_any = problem.visible(row, sequence.length);
    if (column >= problem.width) return;
    store(problem.head(out, job, row) + column,
          Vector<T>::of([&](int i) { return whole.result(i, sees_any, sequence.blank); }));
  }
};

#if __CUDA_ARCH__ >= 800
// The threads that fetch and read the same keys, and their ring.
template <class T, int kWidth, bool kByKeys>
struct Reader {
  static constexpr int kTileKeys = kTileElements / kWidth, kKeys = kByKeys ? 16 : kTileKeys;
  static constexpr int kThreads = (kByKeys ? 1 : warps_for(kWidth, false)) * kWarpSize;
  static constexpr int kVectors = kWidth / kPerVector<T>, kKeyBytes = kWidth * sizeof(T);
  static constexpr int kTileBytes = kTileElements * sizeof(T);

  u32 ring;  // the address of these threads' first key in stage 0

  __device__ static void sync() { kByKeys ? __syncwarp() : __syncthreads(); }

  // A key's vectors are shuffled by its number, so that the 8 rows of a matrix are in 8 banks.
  __device__ u32 address(int stage, int key, int vector) const {
    return ring + stage * 2 * kTileBytes + key * kKeyBytes + (vector ^ key % 8) * kVectorBytes;
  }

  // From the address of a vector among the first two, that of the one 16 columns on for each step.
  __device__ static u32 at_step(u32 address, int step) {
    return (address ^ step % 4 * 32) + step / 4 * 128;
  }

  __device__ void fetch(int stage, const T* k, i64 k_stride, const T* v, i64 v_stride, int keys,
                        int width) const {
    constexpr int kAtOnce = kThreads / kVectors;
    const int vector = threadIdx.x % kVectors, first = threadIdx.x % kThreads / kVectors;
    if (vector * kPerVector<T> >= width) keys = 0;
    k += first * k_stride + vector * kPerVector<T>, v += first * v_stride + vector * kPerVector<T>;
#pragma unroll
    for (int i = 0; i < kKeys; i += kAtOnce, k += kAtOnce * k_stride, v += kAtOnce * v_stride) {
      const u32 to = address(stage, first + i, vector);
      start_copy_or_zeros(to, k, first + i < keys);
      start_copy_or_zeros(to + kTileBytes, v, first + i < keys);
    }
  }

  __device__ void score(int stage, const Fragment (&q)[kWidth / 16], Sums<kKeys>& scores) const {
    const int lane = threadIdx.x % kWarpSize;
    const u32 first = address(stage, lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
#pragma unroll
      for (int i = 0; i < kKeys / 16; ++i) {
        const auto [a, b, c, d] = load_matrices<false>(at_step(first, step) + 16 * i * kKeyBytes);
        mma<T>(scores + 8 * i, q[step], a, b);
        mma<T>(scores + 8 * i + 4, q[step], c, d);
      }
    }
  }

  __device__ void mix(int stage, const Fragment (&weights)[kKeys / 16], Sums<kWidth>& sums) const {
    const int lane = threadIdx.x % kWarpSize;
    const u32 first = address(stage, lane % 16, lane / 16) + kTileBytes;
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
#pragma unroll
      for (int i = 0; i < kKeys / 16; ++i) {
        const auto [a, b, c, d] = load_matrices<true>(at_step(first, step) + 16 * i * kKeyBytes);
        mma<T>(sums + 8 * step, weights[i], a, b);
        mma<T>(sums + 8 * step + 4, weights[i], c, d);
      }
    }
  }
};

// Brings the Partials of a job's warps together. The items are dealt out among a cluster's blocks.
template <class T, int kWidth>
struct Merger {
  static constexpr int kWarps = warps_for(kWidth, true), kPerRow = kWidth / kPartialColumns;

  Items<T> items;
  int blocks;      // in the cluster
  Partial* inbox;  // [the block's items][blocks]
  int rank = blockIdx.y % blocks;
  int owned = (items.count() + blocks - 1 - rank) / blocks;

#if __CUDA_ARCH__ >= 900
  __device__ static Barrier& delivered() {
    __shared__ Barrier barrier;
    return barrier;
  }
#endif

  __device__ void prepare() const {
#if __CUDA_ARCH__ >= 900
    if (blocks == 1) return;
    if (threadIdx.x == 0) {
      delivered().init(1);
      Barrier::publish();
      delivered().arrive_expecting(owned * blocks * sizeof(Partial));
    }
    cluster_meet();  // no block may send before all are ready to receive
#endif
  }

  // Calls deliver(item, partial) once in the cluster for each item. `parts` may be the ring.
  template <class Deliver>
  __device__ void merge(const Softmax<T, 16, kWidth>& softmax, const Sums<kWidth>& sums,
                        Partial* parts, Deliver deliver) const {
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize, count = items.count();
    const float scale = items.problem.scale;
    __syncthreads();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float total = softmax.row_total(r);
      const int first = (lane / kQuad + 8 * r) * kPerRow;
      if (first >= count) continue;
#pragma unroll
      for (int i = 0; i < kPerRow; ++i) {
        Partial& part = parts[(first + i) * kWarps + warp];
        reinterpret_cast<float2*>(part.sums)[lane % kQuad] = {sums[4 * i + 2 * r],
                                                              sums[4 * i + 2 * r + 1]};
        if (lane % kQuad == i % kQuad) part.top = softmax.top[r], part.total = total;
      }
    }
    __syncthreads();

#pragma unroll 1
    for (int item = threadIdx.x; item < count; item += blockDim.x) {
      const Partial part = Partial::merge(parts + item * kWarps, kWarps, scale);
      if (blocks == 1) deliver(item, part);
#if __CUDA_ARCH__ >= 900
      if (blocks > 1)
        send_whole(item % blocks, inbox + item / blocks * blocks + rank, part, delivered());
#endif
    }
#if __CUDA_ARCH__ >= 900
    if (blocks == 1) return;
    delivered().wait_for_cluster();
#pragma unroll 1
    for (int i = threadIdx.x; i < owned; i += blockDim.x) {
      deliver(i * blocks + rank, Partial::merge(inbox + i * blocks, blocks, scale));
    }
#endif
  }
};
#endif

// The ring has `stages` tiles, at most four; the inbox follows at `inbox_offset`. With several
// clusters, `partials` is [jobs][16 rows][kWidth / 8][clusters].
template <class T, int kWidth, bool kByKeys>
__global__ void __launch_bounds__(warps_for(kWidth, kByKeys) * kWarpSize)
    attention(Problem problem, int stages, int cluster_blocks, int inbox_offset, Indexes lengths,
              Heads<const T> q, Heads<const T> k, Heads<const T> v, Heads<T> out, void* partials) {
#if __CUDA_ARCH__ >= 800
  using Read = Reader<T, kWidth, kByKeys>;
  constexpr int kKeys = Read::kKeys, kPerRow = kWidth / kPartialColumns;
  extern __shared__ __align__(128) u8 shared[];
  const Job job = problem.job(blockIdx.x);
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int first_row = job.first_row + (kByKeys ? 0 : 16 * warp), row = first_row + lane / kQuad;
  const int key_in_tile = kByKeys ? 16 * warp : 0;
  const int first_key = kByKeys ? blockIdx.y * Read::kTileKeys + key_in_tile : 0;
  const int step = (kByKeys ? gridDim.y : 1) * Read::kTileKeys;
  const Read reader{shared_address(shared) + key_in_tile * Read::kKeyBytes};
  const Merger<T, kWidth> merger{
      {problem, job, kPerRow}, cluster_blocks, reinterpret_cast<Partial*>(shared + inbox_offset)};
  const auto k_at = [&](int key) { return k.at(job.batch, key, job.kv_head); };
  const auto v_at = [&](int key) { return v.at(job.batch, key, job.kv_head); };

  admit_next_kernel();
  if constexpr (kByKeys) {
#if AHEAD
    // Nearly all of the cache is older than the kernel before this one.
    const int likely = min(lengths.data ? lengths.peek(job.batch) : problem.slots, problem.slots);
#pragma unroll 1
    for (int i = 0, key = first_key + lane % 16; i < AHEAD && key < likely; ++i, key += step) {
      prefetch_to_l2(lane < 16 ? k_at(key) : v_at(key), problem.width);
    }
#endif
    merger.prepare();
  }
  await_earlier_kernels<false>();

  const Sequence sequence = problem.sequence(lengths, job.batch);
  Queries<T, kWidth> queries;
  queries.fetch(problem, q, job, row);
  const int end = problem.visible(job.first_row + problem.job_rows - 1, sequence.length);
  const int seen_by_all = problem.visible(first_row, sequence.length);
  const auto fetch = [&](int stage, int key) {
    if (key < end) {
      reader.fetch(stage, k_at(key), k.token_stride, v_at(key), v.token_stride, end - key,
                   problem.width);
    }
    close_copy_batch();
  };
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) fetch(stage, first_key + stage * step);

  Fragment query[kWidth / 16];
  queries.arrange(query);
  Softmax<T, kKeys, kWidth> softmax(problem, row, sequence.length);
  Sums<kWidth> sums = {};
#pragma unroll 1
  for (int key = first_key, stage = 0; key < end; key += step) {
    await_copy_batches(stages - 1);
    reader.sync();
    Sums<kKeys> scores = {};
    reader.score(stage, query, scores);
    if (key + kKeys > seen_by_all) softmax.mask(scores, key);
    softmax.weigh(scores, problem.scale);
    softmax.rescale(sums);
    Fragment weights[kKeys / 16];
    softmax.round(scores, weights);
    reader.mix(stage, weights, sums);
    reader.sync();
    fetch(stage, key + stages * step);
    if (++stage == stages) stage = 0;
  }

  if constexpr (kByKeys) {
    merger.merge(softmax, sums, reinterpret_cast<Partial*>(shared), [&](int item, Partial part) {
      if (!partials) return merger.items.write(item, part, sequence, out);
      const i64 first = (i64(blockIdx.x) * 16 * kPerRow + item) * (gridDim.y / cluster_blocks);
      static_cast<Partial*>(partials)[first + blockIdx.y / cluster_blocks] = part;
    });
  } else {
    softmax.write(sums, problem, out, job, row, sequence.blank);
  }
#else
  __trap();  // no plan chooses this kernel for such a target
#endif
}

// Block (job, y) takes kMergeThreads of the job's items, each of which has `count` Partials.
template <class T>
__global__ void __launch_bounds__(kMergeThreads)
    attention_merge(Problem problem, int per_row, int count, Indexes lengths, const void* partials,
                    Heads<T> out) {
  const Items<T> items{problem, problem.job(blockIdx.x), per_row};
  const int item = blockIdx.y * kMergeThreads + threadIdx.x;
  const i64 first = (i64(blockIdx.x) * 16 * per_row + item) * count;
  await_earlier_kernels();
  if (item >= items.count()) return;
  const Sequence sequence = problem.sequence(lengths, items.job.batch);
  const auto* parts = static_cast<const Partial*>(partials) + first;
  items.write(item, Partial::merge(parts, count, problem.scale), sequence, out);
}
