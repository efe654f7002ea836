// Puts an array in one of bitsandbytes' formats in its place in a joined one: its codes as they
// are, and its scales in float32, one for each of the joined array's blocks. The parts of other
// formats need only be copied.
#include "common/vector.cuh"
#include "formats/all.cuh"
#include "ptx/dependent_launch.cuh"

constexpr int kThreads = 256;  // at least as many as a table has entries

// `joined_codes` and `joined_scales` are this array's share. With 4 bits it may share its first
// byte with the array before, and leave half its last one zero. The first `vectored` bytes are
// whole, aligned vectors on both sides. A block of the weight is 2^log2_split joined blocks.
template <class Weight>
__global__ void __launch_bounds__(kThreads)
    join_rows(Weight weight, u32 log2_split, const float* table, const float* first_table,
              u32 entries, i64 bytes, i64 vectored, bool starts_mid_byte, bool ends_mid_byte,
              Rows<u8> joined_codes, Rows<float> joined_scales, float* joined_table) {
  const auto* const from = reinterpret_cast<const u8*>(weight.codes);
  const i64 thread = i64(blockIdx.x) * kThreads + threadIdx.x, threads = i64(gridDim.x) * kThreads;
  await_earlier_kernels();

  if (const i64 at = thread * kVectorBytes; at < vectored) {
    store(joined_codes.data + at, load(from + at));
  }
#pragma unroll 1
  for (i64 at = vectored + thread; at < joined_codes.columns.value; at += threads) {
    const u8 own = at < bytes ? from[at] : 0;
    u8& to = joined_codes.data[at];
    const u8 byte = starts_mid_byte ? (at ? from[at - 1] << 4 : to & 0xf0) | own >> 4 : own;
    to = ends_mid_byte && at + 1 == joined_codes.columns.value ? byte & 0xf0 : byte;
  }

  // The host cannot compare the tables without waiting for the GPU.
  if (thread - threadIdx.x >= joined_scales.columns.value && blockIdx.x) return;
  const bool has_entry = threadIdx.x < entries;
  const float entry = has_entry ? first_table[threadIdx.x] : 0;
  const bool foreign =
      __syncthreads_or(has_entry && __float_as_uint(entry) != __float_as_uint(table[threadIdx.x]));
  if (thread < entries) joined_table[thread] = entry;
#pragma unroll 1
  for (i64 block = thread; block < joined_scales.columns.value; block += threads) {
    joined_scales.data[block] = foreign ? not_a_number() : weight.block_scale(block >> log2_split);
  }
}

// Arrays with shuffled groups can be joined only if they agree on each column's group. Where
// `groups` does not agree with `joined`, the column gets a number that is no group's, and so NaN.
__global__ void __launch_bounds__(kThreads) join_groups(const u16* groups, Rows<u16> joined) {
  const i64 column = i64(blockIdx.x) * kThreads + threadIdx.x;
  await_earlier_kernels();
  if (column < joined.columns.value && groups[column] != joined.data[column]) {
    joined.data[column] = 0xffff;
  }
}
