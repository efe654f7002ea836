// A call of attention, and how its work is divided into jobs.
//
// The query heads of one KV head are packed as the rows of one matrix, token by token. So a key is
// read once for all of them, and a single token already gives the tensor cores several rows.
//
// Most kernels come in two forms. Only the one with kExtended has the code for a soft cap, a bias
// and pages.
#pragma once

#include "attention/segments.cuh"
#include "common/heads.cuh"
#include "ptx/dependent_launch.cuh"

// A tile of query rows, of one KV head. No value on the GPU has been read for it yet.
struct JobPlace {
  int batch, kv_head, row_tile;
};

struct Job {
  int batch, kv_head;
  Range rows;      // never of two packed sequences; empty if there is nothing to do
  int position;    // the slot of query token 0; negative if tokens outnumber keys
  Range keys;      // those that any of the rows sees. No other slot may be read: it may hold NaN
  Range unmasked;  // those that all the rows see
  float poison;    // added to each row's sum: 0, or NaN for an invalid length or start
};

// From cukern/ops/attention/problem.py.
struct Problem {
  SmallDivisor group;  // query heads for each KV head
  SmallDivisor kv_heads;
  int tokens, slots, width, value_width;
  int job_rows, row_tiles;
  int caches;         // one for each KV head of each sequence
  int band;           // caches that are worked on together, so that they stay in L2
  int splits;         // of a row's keys, which attention_merge joins if there are several
  float logit_scale;  // turns a score, as mask_scores() leaves it, into a logit
  float scale;        // logit_scale times log2(e), for exp2
  Indexes lengths;
  Mask mask;
  Bias sinks;
  Segments segments;
  Pages pages;

  __device__ u32 jobs() const { return caches * row_tiles; }

  // Later rows see more keys. Bands go through them backwards and forwards in turn, so that no job
  // is much longer than its neighbours, and the last band ends with its shortest.
  __device__ JobPlace place(u32 index) const {
    int cache = index, tile = 0;
    if (row_tiles > 1) {
      const u32 first = index / (band * row_tiles) * band, within = index - first * row_tiles;
      const u32 here = min(band, caches - first), later_bands = (caches - first - 1) / band;
      cache = first + within % here, tile = within / here;
      if (later_bands % 2 == 0) tile = row_tiles - 1 - tile;
    }
    return {cache / kv_heads, cache % kv_heads, tile};
  }

  __device__ i64 length(int batch) const { return lengths.data ? lengths(0, batch) : slots; }

  // For a sequence that is not packed. The queries are its last tokens.
  __device__ Job job(JobPlace place, i64 length) const {
    Job job = whole_sequence(place, length);
    job.rows.first = place.row_tile * job_rows;
    return narrowed(job);
  }

  // The job numbered `index`, with this block's share of its keys, in whole tiles of kKeys.
  template <int kKeys>
  __device__ Job job(u32 index) const {
    const JobPlace at = place(index);
    Job found = segments.table ? packed_job(at, length(0)) : job(at, length(at.batch));
    if (splits > 1) {
      const int share = (found.keys.size() + splits * kKeys - 1) / (splits * kKeys) * kKeys;
      const int first = min(found.keys.first + int(blockIdx.y) * share, found.keys.end);
      found.keys = found.keys & Range{first, first + share};
      found.unmasked = found.unmasked & found.keys;
    }
    return found;
  }

  // A row past the job's last stands for the last, and is never stored.
  __device__ Query query(const Job& job, int row) const {
    row = min(row, job.rows.end - 1);
    return {job.batch, row / group, job.kv_head * group.value + row % group};
  }

  __device__ Range visible(const Job& job, int row) const {
    return mask.window(job.position + query(job, row).token) & job.keys;
  }

  // Applies the soft cap, and then the masks, to a row's RowScores. Unless they are `at_edge`,
  // their keys are all among the job's unmasked ones.
  template <class T, bool kExtended, class Scores>
  __device__ void mask_scores(const Job& job, int row, bool at_edge, Scores scores) const {
    if (kExtended && mask.cap_scale) mask.cap<T>(scores);
    if (kExtended && mask.bias.data) mask.add_bias<T>(query(job, row), slots, scores);
    if (at_edge) mask.hide(visible(job, row), scores);
  }

 private:
  // A length that the cache cannot have reads nothing, and gives NaN.
  __device__ Job whole_sequence(JobPlace place, i64 length) const {
    const bool valid = u64(length) <= u64(slots);
    const Range rows{0, tokens * group.value}, keys{0, valid ? int(length) : 0};
    return {place.batch,
            place.kv_head,
            rows,
            keys.end - tokens,
            keys,
            keys,
            valid ? 0 : not_a_number()};
  }

  // Segment i has the row tiles from first_row(i) / job_rows + i on. That leaves room for all its
  // rows with no prefix sum, and at most one tile to spare.
  __device__ Job packed_job(JobPlace place, i64 length) const {
    Job job = whole_sequence(place, length);
    const auto first_row = [&](int i) {
      return min(max(segments[i].key - job.position, 0), tokens) * group.value;
    };
    // The predicate is first_tile <= row_tile, multiplied out to keep divisions from the search.
    const int i =
        segments.find([&](int i) { return first_row(i) < i64(place.row_tile - i + 1) * job_rows; });
    const int first_tile = first_row(i) / job_rows + i;
    job.rows = {first_row(i) + (place.row_tile - first_tile) * job_rows, first_row(i + 1)};
    job.keys = job.keys & segments.keys(i);
    if (!segments.is_valid(i)) job.keys = {}, job.poison = not_a_number();
    return narrowed(job);
  }

  // Keeps a tile of the rows, and the keys that those see.
  __device__ Job narrowed(Job job) const {
    job.rows.end = min(job.rows.end, job.rows.first + job_rows);
    if (job.rows.empty()) return job;
    const Range top = visible(job, job.rows.first), bottom = visible(job, job.rows.end - 1);
    job.keys = {top.first, max(bottom.end, top.first)}, job.unmasked = top & bottom;
    return job;
  }
};
