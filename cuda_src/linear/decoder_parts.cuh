// What the two halves of a tile decoder (decoders.cuh) share.
#pragma once

#include "common/pair.cuh"
#include "linear/tiles.cuh"
#include "ptx/mma.cuh"

// From cukern/ops/quantized_linear/decoding.py.
struct DecoderParams {
  u16 table[16];  // the levels of 4-bit codes, in the tensor cores' type
  // A power of two, twice over. bfloat16 scales are multiplied by it where there is no table to do
  // that, so that weights stay small, and sums of a large x do not overflow.
  u32 unit;
  u32 columns, block_size;
  // In the weight as it is stored, modulo 2^32: the elements from one of the tiles' pairs of rows
  // to the next, and from a pair's first row to its second.
  u32 pair_stride, within_pair;
  Tiles tiles;
};

// Where a tile lies in the weight.
struct TilePlace {
  u32 strip, column;
};

// Pins `value` to a register. The compiler would otherwise rematerialize it in every iteration,
// from a read of threadIdx that takes as long as a load.
__device__ inline u32 pinned(u32 value) {
  return __shfl_sync(kWholeWarp, value, threadIdx.x % kWarpSize);
}

constexpr u32 kBothHalves = 0x10001;

// A number whose last place is worth 1, twice over: 1024 in float16, and 128 in bfloat16. A small
// integer becomes a float by going into its mantissa, after which the number is subtracted.
template <class T>
constexpr u32 kMagic = (kSame<T, f16> ? 0x6400 : 0x4300) * kBothHalves;

// Bytes 0 and 2 of a word as signed integers, which both types hold exactly.
template <class T>
__device__ Pair<T> from_signed_bytes(u32 bytes) {
  const auto biased = [&](u32 mask, u32 magic) { return Pair<T>{and_xor(bytes, mask, magic)}; };
  if constexpr (kSame<T, f16>) {  // (1024 + 128 + byte) - (1024 + 128)
    constexpr u32 kZero = kMagic<T> + 128 * kBothHalves;
    return biased(0x00ff00ff, kZero) - Pair<T>{kZero};
  } else {  // with seven bits of mantissa: (128 + the low seven) - (128, or 256 if negative)
    return biased(0x007f007f, kMagic<T>) - biased(0x00800080, kMagic<T>);
  }
}

// Bytes `first` and `first` + 2 of a word as E4M3 floats other than NaN. Their bits go where the
// type has its own, which takes care of subnormals. The exponents' biases differ, so the result is
// 2^-8 of the value in float16, and 2^-120 of it in bfloat16.
template <class T>
__device__ Pair<T> from_e4m3_bytes(u32 bytes, int first) {
  constexpr int kUp = kSame<T, f16> ? 7 : 4;
  const u32 signs = first ? bytes : bytes << 8;
  return {(signs & 0x80008000) | (signs >> (8 - kUp) & 0x007f007f << kUp)};
}
