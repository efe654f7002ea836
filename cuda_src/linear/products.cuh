// What a tiled kernel computes: a product with one matrix, or a grouped one (grouping.cuh). The
// main loops are the same for both. A Product has:
//
//   await_jobs()               returns once the next two may be called
//   job_count(jobs)            the jobs that there are. A grouped product's grid may have more.
//   job<kTokens>(jobs, index)  one of them, with its `strip` within its matrix, and its row of x
//   first_tiled_strip(job)     that strip among all the tiles
//   matrix_rows()              the rows of one matrix
//   tokens<kTokens>(job, x)    how many the job has
//   reads_once(jobs)           whether a tile is likely to be read by a single job
//   load_terms(job, strip), store<kTokens>(acc, terms, job, strip)
//                              the epilogue of a strip
#pragma once

#include "linear/epilogue.cuh"
#include "linear/grouping.cuh"
#include "linear/jobs.cuh"
#include "linear/tiles.cuh"
#include "ptx/dependent_launch.cuh"

template <class T>
struct DenseProduct {
  static constexpr bool kGrouped = false;
  using Job = ::Job;
  Epilogue<T> epilogue;

  __device__ void await_jobs() const {}
  __device__ u32 job_count(const Jobs& jobs) const { return jobs.row_blocks * jobs.token_blocks; }

  template <int kTokens>
  __device__ Job job(const Jobs& jobs, u32 index) const {
    return job_at<kTokens>(jobs, index);
  }

  __device__ u32 first_tiled_strip(const Job& job) const { return job.strip; }
  __device__ u32 matrix_rows() const { return epilogue.out.columns.value; }

  template <int kTokens>
  __device__ u32 tokens(const Job& job, const Rows<const T>& x) const {
    return min(u32(x.count) - job.token, u32(kTokens));
  }

  __device__ bool reads_once(const Jobs& jobs) const { return jobs.token_blocks == 1; }

  __device__ RowTerms load_terms(const Job&, u32 strip) const {
    return epilogue.load(first_row_in(strip), matrix_rows());
  }

  template <int kTokens>
  __device__ void store(const float* acc, RowTerms terms, const Job& job, u32 strip) const {
    epilogue.template store<kTokens>(acc, terms, first_row_in(strip), job.token);
  }
};

// Its matrices are whole strips, and the rows of its `out` start on vector boundaries.
template <class T>
struct GroupedProduct {
  static constexpr bool kGrouped = true;
  struct Job : ::Job {
    TokenBlock block;
  };
  Epilogue<T> epilogue;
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

  __device__ u32 first_tiled_strip(const Job& job) const {
    return job.block.expert * (matrix_rows() / kStripRows) + job.strip;
  }

  __device__ u32 matrix_rows() const { return grouping.matrix_rows; }

  template <int kTokens>
  __device__ u32 tokens(const Job& job, const Rows<const T>&) const {
    return job.block.count;
  }

  __device__ bool reads_once(const Jobs&) const { return one_block_each; }

  __device__ RowTerms load_terms(const Job& job, u32 strip) const {
    const u32 row = job.block.expert * matrix_rows() + first_row_in(strip);
    return epilogue.load(row, grouping.routing.experts * matrix_rows());
  }

  template <int kTokens>
  __device__ void store(const float* acc, RowTerms terms, const Job& job, u32 strip) const {
    const u32 row = first_row_in(strip);
    if (row >= matrix_rows()) return;
    const TokenBlock& block = job.block;
    if (grouping.activation) {
      epilogue.template store_gated<kTokens>(acc, terms, grouping.activation, row, block.first,
                                             block.count);
    } else {
      epilogue.template store_aligned<kTokens>(acc, terms, row, block.first, block.count);
    }
  }
};
