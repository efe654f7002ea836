// How a warp of the decoding kernel finds its runs of 16 keys in the cache.
#pragma once

#include "attention/arrays.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/mma.cuh"

constexpr int kRunKeys = 16;

// With g = lane / 4 and t = lane % 4, a thread loads two of a run's keys, from column 8t on, and
// four of its values, from column 8g on.
struct RunLane {
  int g = threadIdx.x % kWarpSize / kQuad, t = threadIdx.x % kQuad;

  __device__ int key(int r) const { return g + 8 * r; }
  __device__ int value(int r) const { return 2 * t + r / 2 * 8 + r % 2; }
};

// A run goes by the number of its first key. look_up() starts to load its pages, and locate() waits
// for them, a step later. Then key() and value() give the thread's addresses. Past the job's last
// key they are that one's again: later slots may hold NaN, which a weight of 0 would not cancel.
template <class T, bool kExtended>
struct Runs {
  const Problem& problem;
  const Arrays<T>& arrays;
  const Job& job;
  RunLane lane;
  const T *keys[2], *values[4];

  __device__ void look_up(int) {}

  __device__ void locate(int run) {
    const auto head = [&](Cache cache, int i) {
      return arrays.template cached<false>(cache, problem.pages, job,
                                           min(run + i, job.keys.end - 1));
    };
#pragma unroll
    for (int r = 0; r < 2; ++r) keys[r] = head(kKeyCache, lane.key(r)) + 8 * lane.t;
#pragma unroll
    for (int r = 0; r < 4; ++r) values[r] = head(kValueCache, lane.value(r)) + 8 * lane.g;
  }

  // Does as much of locate() as needs no load, for a warp's first run.
  __device__ void precompute(int run) {
    locate(run);
    for (const T* each : keys) compute_here(each);
    for (const T* each : values) compute_here(each);
  }

  __device__ const T* key(int r) const { return keys[r]; }
  __device__ const T* value(int r) const { return values[r]; }
};

// Where there may be pages, each lane finds one of a run's keys or values, for the whole warp.
template <class T>
struct Runs<T, true> {
  const Problem& problem;
  const Arrays<T>& arrays;
  const Job& job;
  RunLane lane;
  u64 page;
  const T* own_head;

  __device__ void precompute(int) {}
  __device__ void look_up(int run) { page = problem.pages.page(job.batch, own_key(run)); }

  __device__ void locate(int run) {
    const auto in = [&](Cache cache) {
      return arrays.paged(cache, problem.pages, page, own_key(run), job.kv_head);
    };
    own_head = threadIdx.x % kWarpSize < kRunKeys ? in(kKeyCache) : in(kValueCache);
  }

  __device__ const T* key(int r) const { return head_from(lane.key(r)) + 8 * lane.t; }
  __device__ const T* value(int r) const {
    return head_from(kRunKeys + lane.value(r)) + 8 * lane.g;
  }

  __device__ const T* head_from(int other) const {
    return reinterpret_cast<const T*>(
        __shfl_sync(kWholeWarp, reinterpret_cast<u64>(own_head), other));
  }

  __device__ int own_key(int run) const {
    return min(run + int(threadIdx.x % kRunKeys), job.keys.end - 1);
  }
};

// Asks L2 for a warp's run of a cache without pages, if the job has that run.
template <int kWidth, class T>
__device__ void prefetch_run(const Problem& problem, const Arrays<T>& arrays, const Job& job,
                             int run) {
  const int lane = threadIdx.x % kWarpSize, key = run + lane % kRunKeys;
  if (key >= job.keys.end) return;
  const int width = lane < kRunKeys ? problem.width : problem.value_width;
  const T* head = lane < kRunKeys ? arrays.k.at(job.batch, key, job.kv_head)
                                  : arrays.v.at(job.batch, key, job.kv_head);
#pragma unroll
  for (int at = 0; at < kWidth; at += 64) {
    if (at < width) prefetch_line(head + at);
  }
}

// How many of a warp's runs to prefetch at the start. With a dependent launch, those requests are
// in the way of the last kernel's, so a short call makes fewer.
__device__ inline int early_runs(const Job& job, int step) {
  return !kDependentLaunch || job.keys.size() >= 16 * step ? 4 : 2;
}
