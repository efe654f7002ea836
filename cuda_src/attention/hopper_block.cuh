// A block of attention_hopper, less its consumers: the shared memory, the pipelines, the schedule
// of jobs, and the producer warps.
#pragma once

#include "attention/arrays.cuh"
#include "attention/tile.cuh"
#include "common/pipeline.cuh"
#include "ptx/cluster.cuh"
#include "ptx/tma.cuh"

constexpr int kConsumers = 8, kProducers = 4;  // warps
constexpr int kGroupRows = 64;                 // of a warpgroup
constexpr int kPageBoxKeys = 16;               // of a copy by TMA, from a paged cache
constexpr int kMostClaimed = 8;                // jobs that a block takes at once
constexpr int kMostClaimedKeys = 1536;         // of those jobs together, if there are several
enum Producer { kOfKeys = 2, kOfValues };      // after one for each warpgroup's q

// Consecutive jobs.
struct Claim {
  u32 first, count;
};

template <int kStages>
struct Barriers {
  Barrier full[kStages], empty[kStages];

  // Sets the arrival counts of the full and of the empty barriers.
  __device__ void init(u32 producers, u32 consumers) {
    for (Barrier& each : full) each.init(producers);
    for (Barrier& each : empty) each.init(consumers);
  }
};

// A warp's view of a pipeline, from either end.
template <int kStages>
struct Pipeline {
  Barriers<kStages>& barriers;
  PipelineState state;

  // Waits until the next stage is empty, and has `fill(stage, full)` start on it.
  template <class Fill>
  __device__ void produce(Fill fill) {
    barriers.empty[state.stage].wait(state.parity ^ 1);
    fill(state.stage, barriers.full[state.stage]);
    state.advance(kStages);
  }

  // Waits until the next stage is full, and gives its number.
  __device__ u32 await() const {
    barriers.full[state.stage].wait(state.parity);
    return state.stage;
  }

  // Releases a stage that the lanes have read with their own loads, and so every lane arrives.
  __device__ void release_by_all() {
    barriers.empty[state.stage].arrive();
    state.advance(kStages);
  }

  // One lane arrives for its warp: at the producers of both blocks, if they are `paired`.
  __device__ void release(bool paired) {
    Barrier& empty = barriers.empty[state.stage];
    if (!paired && elected()) empty.arrive();
    if (const u32 lane = threadIdx.x % kWarpSize; paired && lane < 2) arrive_in_block(lane, empty);
    state.advance(kStages);
  }
};

// Shared memory has a tile of q for each warpgroup, then the stages of K, and then those of V.
template <class T, int kWidth, int kValueWidth, bool kExtended>
struct Block {
  static constexpr int kKeys = kValueWidth < 256 ? 128 : 80, kStages = kWidth <= 128 ? 3 : 2;
  // Where there are too few registers for q, wgmma reads it from shared memory for every tile.
  static constexpr bool kQueryInRegisters = kWidth <= (kExtended ? 64 : 128);
  using QueryTile = Tile<kGroupRows, kWidth>;
  using KeyTile = Tile<kKeys, kWidth>;
  using ValueTile = Tile<kKeys, kValueWidth>;

  struct Control {
    Barriers<kStages> keys, values;
    Barriers<1> queries[2];
    Barriers<2> jobs;
    Job job[2];  // the present one and the next. One with no rows is the end
    Job claimed[kMostClaimed];
  };

  const Problem& problem;
  const Arrays<T>& arrays;
  Control& control;
  u32 shared;
  bool has_maps;     // for TMA. A paged cache has none, unless its pages are whole boxes
  int most_claimed;  // jobs, however short they are

  __device__ bool paged() const { return kExtended && problem.pages.table.data; }

  // L2 cannot keep up with TMA on heads that start inside a 32-byte sector, as those of 72
  // do. So for them, a cluster of two blocks may take a job of twice the rows. Each block then
  // loads half of every tile, and multicasts it to both.
  static constexpr bool kMayPair = kWidth == 96;
  __device__ bool paired() const { return kMayPair && problem.job_rows > 2 * kGroupRows; }
  __device__ u32 rank() const { return paired() ? blockIdx.x % 2 : 0; }
  __device__ int first_row() const { return rank() * 2 * kGroupRows; }  // of this block, in a job

  __device__ void init_barriers() const {
    control.keys.init(paged() ? kWarpSize : 1, kConsumers << paired());
    control.values.init(paged() ? kWarpSize : 1, kConsumers << paired());
    for (auto& each : control.queries) each.init(kWarpSize, kConsumers / 2 * kWarpSize);
    control.jobs.init(1, (kConsumers + kProducers) * kWarpSize);
    Barrier::fence_init();
  }

  __device__ QueryTile query_tile(u32 group) const { return QueryTile{shared}.after(group); }
  __device__ KeyTile key_tile(u32 stage) const { return KeyTile{query_tile(2).start}.after(stage); }
  __device__ ValueTile value_tile(u32 stage) const {
    return ValueTile{key_tile(kStages).start}.after(stage);
  }

  // A job has at least one tile. The last ends with its last key, so that only the first can hold
  // slots that must not be read; or in a paged cache, with that key's box.
  __device__ Range tiled_keys(const Job& job) const {
    const int end = job.keys.end + (paged() ? -job.keys.end & kPageBoxKeys - 1 : 0);
    const int tiles = max((end - job.keys.first + kKeys - 1) / kKeys, 1);
    return {int(uniform(end - tiles * kKeys)), int(uniform(end))};
  }

  // The block's next jobs. Jobs grow or shrink steadily, so every other round is dealt out
  // backwards. Those of packed sequences have any length, and go to whichever block is free.
  // Finding a short one takes longer than doing it, so if all are short a block takes several.
  __device__ Claim claim_jobs(u32 round) const {
    const u32 dealt = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (!problem.segments.table) return {dealt >> paired(), 1};
    JobQueue& queue = problem.segments.queue();
    const u32 count = min(max(kMostClaimedKeys / queue.longest, 1), most_claimed);
    const u32 earlier = threadIdx.x % kWarpSize == 0 ? atomicAdd(&queue.claims, 1) : 0;
    return {__shfl_sync(kWholeWarp, earlier, 0) * count, count};
  }

  // Has each lane work out one of the claimed jobs, until any has rows. Gives the mask of those
  // lanes, which is 0 when no jobs are left.
  __device__ u32 find_jobs(u32& round) const {
    const u32 lane = threadIdx.x % kWarpSize;
    while (true) {
      const auto [first, count] = claim_jobs(round++);
      if (first >= problem.jobs()) return 0;
      Job job = {};
      if (lane < count && first + lane < problem.jobs()) {
        control.claimed[lane] = job = problem.job<kKeys>(first + lane);
      }
      if (const u32 found = __ballot_sync(kWholeWarp, !job.rows.empty())) return found;
    }
  }

  // Fills a pipeline's next stage by cp.async, with head_of(i) as its row i. A load would queue
  // behind the copies, so all the heads are found first.
  template <int kDepth, int kRows, int kColumns, class Head>
  __device__ static void gather(Pipeline<kDepth>& pipeline, Tile<kRows, kColumns> first_tile,
                                int width, Head head_of) {
    constexpr int kPasses = (kRows + kWarpSize - 1) / kWarpSize;
    const T* heads[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) heads[i] = head_of(i * kWarpSize + threadIdx.x % kWarpSize);
    pipeline.produce([&](u32 stage, Barrier& full) {
#pragma unroll
      for (int i = 0; i < kPasses; ++i) {
        const int first = i * kWarpSize;
        first_tile.after(stage).gather(first, min(kRows - first, kWarpSize), heads[i], width);
      }
      full.arrive_after_copies();
    });
  }

  __device__ void produce_queries(u32 group) const {
    Pipeline<1> pipeline{control.queries[group]};
    for_each_job(group == 0, [&](const Job& job) {
      gather(pipeline, query_tile(group), problem.width, [&](int i) {
        const T* head =
            arrays.query(problem.query(job, job.rows.first + first_row() + group * kGroupRows + i));
        if (!kQueryInRegisters) prefetch_to_l2(head, problem.width);  // its tile is freed late
        return head;
      });
    });
  }

  // Has TMA copy a box of each panel, to `row` and on. A map has the slots on two axes, which add
  // up. With `first` on one, the slots before it have a negative index on the other, and are zeros.
  template <class CacheTile>
  __device__ void copy(const TensorMap& map, CacheTile tile, int row, Barrier& full, int page,
                       int head, int slot, int first) const {
#pragma unroll
    for (int panel = 0; panel < CacheTile::kPanels; ++panel) {
      const u32 to = tile.start + panel * CacheTile::kPanelBytes + row * kPanelRowBytes;
      const int at[] = {panel * kPanelColumns, slot - first, first, head, page};
      paired() ? map.multicast(to, at, full, 0b11) : map.copy(to, at, full);
    }
  }

  template <class CacheTile>
  __device__ void copy_dense(Pipeline<kStages>& pipeline, CacheTile first_tile,
                             const TensorMap& map, const Job& job, int key) const {
    pipeline.produce([&](u32 stage, Barrier& full) {
      if (!elected()) return;
      const int row = rank() * kKeys / 2;
      full.arrive_expecting(CacheTile::kBytes);
      copy(map, first_tile.after(stage), row, full, job.batch, job.kv_head, key + row,
           job.keys.first);
    });
  }

  // Each of the first lanes copies a box. This does nothing, and is false, unless the whole tile
  // may be read and the cache has all its pages.
  template <class CacheTile>
  __device__ bool copy_pages(Pipeline<kStages>& pipeline, CacheTile first_tile,
                             const TensorMap& map, const Job& job, int key) const {
    if (!has_maps || !job.keys.covers({key, key + kKeys})) return false;
    const int row = threadIdx.x % kWarpSize * kPageBoxKeys;
    const u64 page = problem.pages.page(job.batch, key + row % kKeys);
    if (!__all_sync(kWholeWarp, problem.pages.has(page))) return false;
    pipeline.produce([&](u32 stage, Barrier& full) {
      if (row >= kKeys) return full.arrive();
      full.arrive_expecting(CacheTile::kBytes / kKeys * kPageBoxKeys);
      copy(map, first_tile.after(stage), row, full, page, job.kv_head,
           (key + row) % problem.pages.size, 0);
    });
    return true;
  }

  template <Cache kCache, class CacheTile>
  __device__ void produce_cache(Barriers<kStages>& barriers, CacheTile first_tile,
                                const TensorMap& map, int width) const {
    Pipeline<kStages> pipeline{barriers};
    for_each_job(false, [&](const Job& job) {
      const Range tiled = tiled_keys(job);
#pragma unroll 1
      for (int key = tiled.first; key < tiled.end; key += kKeys) {
        if (!paged()) {
          copy_dense(pipeline, first_tile, map, job, key);
        } else if (!copy_pages(pipeline, first_tile, map, job, key)) {
          gather(pipeline, first_tile, width, [&](int i) {
            return arrays.template cached_or_null<kExtended>(kCache, problem.pages, job, key + i);
          });
        }
      }
    });
  }

  // Has a warp do its part of each job. A warp that `schedules` finds the jobs too.
  template <class Work>
  __device__ void for_each_job(bool schedules, Work work) const {
    Pipeline<2> scheduled{control.jobs}, jobs{control.jobs};
    for (u32 round = 0, pending = 0;; jobs.release_by_all()) {
      if (schedules) {
        scheduled.produce([&](u32 stage, Barrier& full) {
          if (!pending) pending = find_jobs(round);
          const u32 lane = pending ? __ffs(pending) - 1 : 0;
          if (threadIdx.x % kWarpSize == lane) {
            control.job[stage] = pending ? control.claimed[lane] : Job{};
            full.arrive();
          }
          pending &= pending - 1;
        });
      }
      __syncwarp();
      const Job& job = control.job[jobs.await()];
      if (uniform(job.rows.empty())) return;
      work(job);
    }
  }

  __device__ void produce(u32 role, const TensorMap& k, const TensorMap& v) const {
    if (role == kOfKeys) {
      produce_cache<kKeyCache>(control.keys, key_tile(0), k, problem.width);
    } else if (role == kOfValues) {
      produce_cache<kValueCache>(control.values, value_tile(0), v, problem.value_width);
    } else {
      produce_queries(role);
    }
    cp_async_wait_all();
  }
};
