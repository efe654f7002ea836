// A weight of any format is one struct, which its Format in cukern/quantized/formats declares and
// fills. Kernels take it as the template parameter Weight. An index counts elements in row-major
// order. `dequantize` and the general matmul use only these members:
//
//   value(index)            one element, as a float
//   fetch<N>(first)         the codes and scales of N = 4 or 8 elements, in a type of its choice.
//                           Kernels call it only where Format.can_fetch() allows.
//   decoder()               the function from what fetch() gave, and a place in it, to a float.
//                           It may stage a table: a whole block of 256 threads calls decoder(),
//                           and whole warps call the function.
//   prefetch(first, count)  may ask L2 for the parts of those elements
//   kTileBits               the bits of a code if the general matmul reads tiles, or else 0
//
// A weight with kTileBits also has scale(index), and fetches a Group. One of bitsandbytes' has
// block_scale(block), for join_rows. tiling.cuh has the members of one that goes into tiles.
#pragma once

#include "common/numeric.cuh"
#include "common/rows.cuh"
#include "ptx/memory.cuh"

// Whether can_fetch() is always true, so that a kernel needs no second path through value().
template <class Weight>
inline constexpr bool kAlwaysFetches = false;

// Calls `fetch` with the weight, for it to fetch several runs. A weight that branches on its type
// overloads this and branches once, so that the loads of all the runs are in flight together.
template <class Weight, class Fetch>
__device__ void fetch_together(const Weight& weight, Fetch fetch) {
  fetch(weight);
}

// Up to eight neighbouring codes, the first in the lowest byte, and the scale that they share.
struct Group {
  u64 bytes;
  float scale;
};

template <int kBytes>
__device__ u64 load_bytes(const void* address) {
  if constexpr (kBytes == 8) return *static_cast<const u64*>(address);
  if constexpr (kBytes == 4) return *static_cast<const u32*>(address);
  if constexpr (kBytes == 2) return *static_cast<const u16*>(address);
  if constexpr (kBytes <= 1) return *static_cast<const u8*>(address);
}

template <int kBytes>
__device__ void store_bytes(void* address, u64 bytes) {
  if constexpr (kBytes == 8) *static_cast<u64*>(address) = bytes;
  if constexpr (kBytes == 4) *static_cast<u32*>(address) = bytes;
  if constexpr (kBytes == 2) *static_cast<u16*>(address) = bytes;
  if constexpr (kBytes == 1) *static_cast<u8*>(address) = bytes;
}
