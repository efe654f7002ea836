// Packed sequences: the table that attention_segments makes of `starts`, and the search in it.
// Other libraries call such a batch varlen, and its starts cu_seqlens.
#pragma once

#include "attention/mask.cuh"

constexpr int kFarthest = 1 << 29;  // beyond any position

struct alignas(8) Boundary {
  int key;    // never below the one before
  int valid;  // whether the start was in range and in order
};

// What a kernel with persistent blocks needs to deal out its jobs.
struct JobQueue {
  u32 claims;   // those made so far
  int longest;  // the most keys that a sequence has, and at least 1
};

// A table has a boundary for each start, between two sentinels at -kFarthest and kFarthest. So its
// first and its last segment are the padding around the sequences. A JobQueue follows it.
struct Segments {
  void* table;
  int count;  // of boundaries

  __device__ Boundary& operator[](int i) const { return static_cast<Boundary*>(table)[i]; }
  __device__ JobQueue& queue() const { return reinterpret_cast<JobQueue&>((*this)[count]); }

  // The keys between boundary i and the next. Padding has none.
  __device__ Range keys(int i) const {
    return i == 0 || i == count - 2 ? Range{} : Range{(*this)[i].key, (*this)[i + 1].key};
  }

  __device__ bool is_valid(int i) const { return (*this)[i].valid && (*this)[i + 1].valid; }

  // The last segment i for which `has_begun(i)`, which holds for the first.
  template <class Predicate>
  __device__ int find(Predicate has_begun) const {
    int low = 0, high = count - 1;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (has_begun(middle)) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};
