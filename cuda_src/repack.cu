// Takes apart the words in which AWQ's codes, and every scheme's zero points, are stored: each word
// has a field for each of several neighbouring rows.
#include "common/rows.cuh"
#include "ptx/dependent_launch.cuh"

constexpr int kThreads = 256;

// With P = 32 / bits, row r of `words` becomes rows rP to rP + P - 1 of `out`, as far as it has
// those. Field j of a word, after `addend` is added to the word, is for the row that nibble j of
// `order` names. A byte of `out` takes one field, or if `paired` those of two neighbouring columns.
// A thread writes one byte to each of P rows, so a warp's loads and stores are both coalesced.
__global__ void __launch_bounds__(kThreads)
    split_rows(Rows<const i32> words, u32 bits, u32 order, u32 addend, bool paired, Rows<u8> out) {
  const i64 thread = i64(blockIdx.x) * kThreads + threadIdx.x;
  const i64 row = thread / out.columns, column = thread % out.columns;
  await_earlier_kernels();
  if (row >= words.count) return;

  const i32* const from = words.row(row) + (paired ? 2 * column : column);
  const u32 low = from[0] + addend, high = paired ? from[1] + addend : 0;
  const u32 fields = 32 / bits, mask = (1 << bits) - 1;
  for (u32 j = 0; j < fields; ++j) {
    const i64 to = row * fields + (order >> 4 * j & 15);
    const u8 byte = (low >> bits * j & mask) | (high >> bits * j & mask) << 4;
    if (to < out.count) out.row(to)[column] = byte;
  }
}
