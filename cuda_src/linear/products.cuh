// What a tiled kernel computes: a product with one matrix, or a grouped one (grouping.cuh). The
// main loops are the same for both. A Product has its `tile_epilogue`, and:
//
//   await_jobs()               returns once the next two may be called
//   job_count(jobs)            the jobs that there are. A grouped product's grid may have more.
//   job<kTokens>(jobs, index)  one of them, with its `strip` within its matrix, and its row of x
//   earlier_rows(job)          those of the matrices before the job's
//   outputs<kTokens>(job)      its OutputTile
//   reads_once(jobs)           whether a tile is likely to be read by a single job
#pragma once

#include "linear/grouping.cuh"
#include "linear/jobs.cuh"
#include "linear/single_token.cuh"
#include "linear/tile_epilogue.cuh"
#include "ptx/dependent_launch.cuh"

// A job's first strip among all the tiles.
template <class Product, class Job>
__device__ u32 first_tiled_strip(const Product& product, const Job& job) {
  return product.earlier_rows(job) / kStripRows + job.strip;
}

template <class T>
struct DenseProduct {
  static constexpr bool kGrouped = false;
  using Job = ::Job;
  TileEpilogue<T> tile_epilogue;
  SingleToken<T> single_token;  // all zeros, unless the kernel keeps one in shared memory

  __device__ void await_jobs() const {}
  __device__ u32 job_count(const Jobs& jobs) const { return jobs.row_blocks * jobs.token_blocks; }

  template <int kTokens>
  __device__ Job job(const Jobs& jobs, u32 index) const {
    return job_at<kTokens>(jobs, index);
  }

  __device__ u32 earlier_rows(const Job&) const { return 0; }

  template <int kTokens>
  __device__ OutputTile outputs(const Job& job) const {
    const u32 tokens = tile_epilogue.epilogue.out.count;
    return {job.strip, job.token, min(tokens - job.token, u32(kTokens))};
  }

  __device__ bool reads_once(const Jobs& jobs) const { return jobs.token_blocks == 1; }
};

// Its matrices are whole strips.
template <class T>
struct GroupedProduct {
  static constexpr bool kGrouped = true;
  struct Job : ::Job {
    TokenBlock block;
  };
  TileEpilogue<T> tile_epilogue;
  Grouping grouping;
  bool one_block_each;  // whether most experts are likely to have a single token block

  __device__ void await_jobs() const {
    if (!grouping.routing_is_complete) await_earlier_kernels<false>();
  }

  __device__ u32 job_count(const Jobs& jobs) const {
    return jobs.row_blocks * grouping.routing.token_block_count();
  }

  // An expert's token blocks follow one another, so its tiles stay in L2 for all of them.
  template <int kTokens>
  __device__ Job job(const Jobs& jobs, u32 index) const {
    const TokenBlock block = grouping.routing.token_block(index / jobs.row_blocks);
    return {{index % jobs.row_blocks * jobs.strips, grouping.first_row_of_x(block)}, block};
  }

  __device__ u32 earlier_rows(const Job& job) const {
    return job.block.expert * u32(tile_epilogue.epilogue.rows);
  }

  template <int kTokens>
  __device__ OutputTile outputs(const Job& job) const {
    return {job.strip, job.block.first, job.block.count};
  }

  __device__ bool reads_once(const Jobs&) const { return one_block_each; }
};
