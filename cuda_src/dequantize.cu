// Codes and scales to floats, with the roundings of bitsandbytes.
//
// Most of the traffic is the output, so the work is cut by it: a thread turns 2 to 8 bytes of codes
// into one 16-byte store. Loads so small cannot keep memory busy, so each block asks L2 for the
// codes of a later one.
#include "ptx.cuh"
#include "rows.cuh"
#include "vector.cuh"

constexpr int kThreads = 256;
// About as many blocks as a GPU runs at once. Any further, and the output evicts the codes unread.
constexpr int kTilesAhead = 1024;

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

// nf4, fp4 and dynamic8: table[code] * scale, with one scale a block. If Scale is u8, the scales
// are nested: codes themselves, into a second table, in blocks of their own.
template <int kBits, class Scale>
struct Blockwise {
  const u8* codes;
  const Scale* scales;
  const float* table;
  const float* nested_scales;
  const float* nested_table;
  const float* nested_offset;
  u32 log2_block_size;
  u32 log2_nested_block_size;

  __device__ void prefetch(u64 first, u32 count) const {
    prefetch_to_l2(codes + first / (8 / kBits), count / (8 / kBits));
    prefetch_to_l2(scales + (first >> log2_block_size), count >> log2_block_size);
  }

  template <int N>
  __device__ Group fetch(u64 first) const {
    const u64 bytes = load_bytes<N * kBits / 8>(codes + first / (8 / kBits));
    const u64 block = first >> log2_block_size;
    if constexpr (kSame<Scale, float>) {
      return {bytes, scales[block]};
    } else {
      const float nested_scale = nested_scales[block >> log2_nested_block_size];
      return {bytes, add(multiply(nested_table[scales[block]], nested_scale), *nested_offset)};
    }
  }

  // Moves the table close, and returns the function from a group and a place in it to the value.
  // The whole block must call this, and whole warps the function.
  __device__ auto decoder() const {
    if constexpr (kBits == 4) {
      // One entry a lane. A shuffle of width 16 ignores the rest of its index, so needs no mask.
      return [entry = table[threadIdx.x % 16]](Group group, int i) {
        const u32 code = u32(group.bytes) >> (i ^ 1) * 4;  // the even element is the high nibble
        return multiply(__shfl_sync(kWholeWarp, entry, code, 16), group.scale);
      };
    } else {
      __shared__ float entries[256];
#pragma unroll
      for (int i = 0; i < 256; i += kThreads) entries[i + threadIdx.x] = table[i + threadIdx.x];
      __syncthreads();
      return [](Group group, int i) {
        return multiply(entries[u8(group.bytes >> i * 8)], group.scale);
      };
    }
  }

  __device__ float value(i64 index) const {
    const auto [byte, scale] = fetch<1>(index);
    return multiply(table[kBits == 8 ? byte : index % 2 ? byte & 15 : byte >> 4], scale);
  }
};

// int8: (code * scale) * (1 / 127), with one scale a row.
struct Rowwise {
  const i8* codes;
  const float* scales;
  Divisor columns;

  __device__ void prefetch(i64 first, u32 count) const { prefetch_to_l2(codes + first, count); }

  template <int N>
  __device__ Group fetch(i64 first) const {
    return {load_bytes<N>(codes + first), scales[first / columns]};
  }

  __device__ auto decoder() const {
    return [](Group group, int i) {
      return multiply(multiply(i8(group.bytes >> i * 8), group.scale), 1.0f / 127);
    };
  }

  __device__ float value(i64 index) const { return decoder()(fetch<1>(index), 0); }
};

// Writes this block's tile of `out`. The first `vectored` elements are whole, aligned vectors that
// have one scale each; the rest go one by one.
template <class Format, class T>
__device__ void expand(const Format& format, const Rows<T>& out, i64 vectored) {
  constexpr int N = kPerVector<T>;
  constexpr int kTile = kThreads * N;
  const i64 tile = i64(blockIdx.x) * kTile;
  const int last = min(vectored - tile, i64(kTile)) - N;
  const int offset = threadIdx.x * N;
  const i64 ahead = tile + kTilesAhead * kTile;
  if (threadIdx.x == 0 && ahead + kTile <= vectored) format.prefetch(ahead, kTile);
  await_earlier_kernels();

  if (tile < vectored) {
    // Decoding takes every thread, so one past the end fetches the last vector again.
    const Group group = format.template fetch<N>(tile + u32(min(offset, last)));
    const auto decode = format.decoder();
    const auto vector = Vector<T>::of([&](int i) { return decode(group, i); });
    if (offset <= last) store(out.element(tile + offset), vector);
  }

  const i64 end = min(tile + kTile, out.size());
#pragma unroll 1
  for (i64 index = max(tile, vectored) + threadIdx.x; index < end; index += kThreads) {
    *out.element(index) = convert<T>(format.value(index));
  }
}

template <class T, int kBits, class Scale>
__global__ void __launch_bounds__(kThreads)
    dequantize_blockwise(const u8* codes, const Scale* scales, const float* table,
                         const float* nested_scales, const float* nested_table,
                         const float* nested_offset, Rows<T> out, u32 log2_block_size,
                         u32 log2_nested_block_size, i64 vectored) {
  expand(Blockwise<kBits, Scale>{codes, scales, table, nested_scales, nested_table, nested_offset,
                                 log2_block_size, log2_nested_block_size},
         out, vectored);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    dequantize_rowwise(const i8* codes, const float* scales, Rows<T> out, i64 vectored) {
  expand(Rowwise{codes, scales, out.columns}, out, vectored);
}
