// The arrays of a call of attention, and where a query or a key lies in them.
#pragma once

#include "attention/problem.cuh"

// A head of the greatest width, filled with one byte. 0xff makes NaN in every type.
struct alignas(16) FilledHead {
  u8 bytes[512 * sizeof(float)];

  constexpr FilledHead(u8 byte) : bytes{} {
    for (u8& each : bytes) each = byte;
  }
};

// A page that the cache lacks has NaN for keys and zeros for values. So just the queries that see
// it give NaN.
static __device__ const FilledHead kMissingKey(0xff), kMissingValue(0);

enum Cache { kKeyCache, kValueCache };

// From cukern/ops/attention/problem.py.
template <class T>
struct Arrays {
  Heads<const T> q, k, v;
  Heads<T> out;
  Heads<float> partials;  // with split-KV: see partial.cuh

  __device__ const T* query(Query at) const { return q.at(at.batch, at.token, at.head); }
  __device__ T* result(Query at) const { return out.at(at.batch, at.token, at.head); }

  // The head of a key or a value, which is in `page`.
  __device__ const T* paged(Cache cache, const Pages& pages, u64 page, int key, int head) const {
    const void* const missing = cache == kKeyCache ? &kMissingKey : &kMissingValue;
    if (!pages.has(page)) return static_cast<const T*>(missing);
    return pages.at(cache == kKeyCache ? k : v, page, key, head);
  }

  // The head of one of a job's keys or values.
  template <bool kExtended>
  __device__ const T* cached(Cache cache, const Pages& pages, const Job& job, int key) const {
    if (!kExtended) return (cache == kKeyCache ? k : v).at(job.batch, key, job.kv_head);
    return paged(cache, pages, pages.page(job.batch, key), key, job.kv_head);
  }

  // cached() for any key of a tile. It gives null for one that is not among the job's keys.
  template <bool kExtended>
  __device__ const T* cached_or_null(Cache cache, const Pages& pages, const Job& job,
                                     int key) const {
    return job.keys.has(key) ? cached<kExtended>(cache, pages, job, key) : nullptr;
  }
};
