// The blocks of GGUF's types.
//
// Each block struct has the layout of its type, and run<N>(i): its N elements from number i on,
// as one byte for each code, and the scale and offset that they share. The bytes are unpacked side
// by side in one integer. `d` is a block's scale and `m` its minimum; `low` and `high` are planes
// of its codes' bits; `c` has the scales and minimums of its sub-blocks. Every product is exact in
// float32, so a fused multiply-add changes no bit.
//
// A type of 4 bits or more goes into tiles. terms(i) has the Terms of element i, and
// set_terms(of) writes all but the codes, given of(i).
#pragma once

#include "formats/tiling.cuh"

struct GgufRun {
  u64 codes;  // signed bytes, the first in the lowest
  float scale;
  float offset = -0.0f;  // adding it changes no value, not even a zero's sign
};

// kBytes bytes in loads of at most kAlignment. Blocks lie end to end, so most types have only 2.
template <int kBytes, int kAlignment>
__device__ u64 load_in_pieces(const u8* address) {
  constexpr int kPiece = kBytes < kAlignment ? kBytes : kAlignment;
  u64 bytes = 0;
#pragma unroll
  for (int at = 0; at < kBytes; at += kPiece) bytes |= load_bytes<kPiece>(address + at) << 8 * at;
  return bytes;
}

template <int kBytes, int kAlignment>
__device__ void store_in_pieces(u8* address, u64 bytes) {
  constexpr int kPiece = kBytes < kAlignment ? kBytes : kAlignment;
#pragma unroll
  for (int at = 0; at < kBytes; at += kPiece) store_bytes<kPiece>(address + at, bytes >> 8 * at);
}

// Fields of kWidth bits. Each run of kRun bytes holds the lowest field of every byte first, then
// the next field of every byte, and so on. With a width of 4 and a run of 16:
//
//   byte          0   1  ...  15 | 16  17 ...
//   low nibble    0   1  ...  15 | 32  33 ...
//   high nibble  16  17  ...  31 | 48  49 ...
template <int kCount, int kWidth, int kRun, int kAlignment = 1>
struct alignas(kAlignment) Plane {
  static constexpr u32 kBytes = kCount * kWidth / 8, kPerRun = kRun * 8 / kWidth;
  static constexpr u32 kPieceBytes = kBytes < 8 ? kBytes : 8, kPieces = kBytes / kPieceBytes;
  u8 bytes[kBytes];

  // N fields from number i on, a multiple of N, each in a byte of its own.
  template <int N = 1>
  __device__ u64 fields(u32 i) const {
    const u8* const first = bytes + i / kPerRun * kRun + i % kRun;
    const u32 shift = i % kPerRun / kRun * kWidth;
    if constexpr (N <= kRun) {
      // No field leaves its byte, so each half can be shifted by itself.
      constexpr u32 kMask = u32(kEachByte >> (N == 1 ? 56 : 0)) * ((1 << kWidth) - 1);
      const u64 loaded = load_in_pieces<N, kAlignment>(first);
      return u64(u32(loaded >> 32) >> shift & kMask) << 32 | (u32(loaded) >> shift & kMask);
    } else {
      // The fields are the bits of one byte. The product moves bit j of four to bit 8j.
      static_assert(kWidth == 1 && kRun == 1);
      const auto spread = [](u32 bits) { return (bits & 15) * 0x00204081 & u32(kEachByte); };
      return u64(spread(*first >> 4)) << 32 | spread(*first >> shift);
    }
  }

  // Writes one of its kPieces. eight(i) has the fields from number i on in the low bits of bytes.
  template <class Eight>
  __device__ void set_piece(u32 piece, Eight eight) {
    constexpr u64 kMask = kEachByte * ((1 << kWidth) - 1);
    const u32 at = piece * kPieceBytes;
    u64 packed = 0;
#pragma unroll 1
    for (u32 n = 0; n < kPieceBytes / kWidth; ++n) {
      if constexpr (kRun >= 8) {
        packed |= (eight(at / kRun * kPerRun + n * kRun + at % kRun) & kMask) << n * kWidth;
      } else {  // the product moves bit 8j to bit 56 + j
        packed |= (eight(8 * (at + n)) & kMask) * 0x0102040810204080 >> 56 << 8 * n;
      }
    }
    store_in_pieces<kPieceBytes, kAlignment>(bytes + at, packed);
  }
};

// Each byte less kZero, as a signed byte. The detour through 128 keeps borrows from neighbours.
template <int kZero>
__device__ u64 centered(u64 codes) {
  return (codes + (128 - kZero) * kEachByte) ^ 128 * kEachByte;
}

// A table of 16 signed bytes, in which a byte permutation looks up four codes at once.
template <u64 kFirstEight, u64 kLastEight>
struct ByteTable {
  __device__ static u64 entries(u64 codes) { return u64(four(codes >> 32)) << 32 | four(codes); }

 private:
  __device__ static u32 four(u32 codes) {
    const u32 nibbles = __byte_perm(codes | codes >> 4, 0, 0x4420), places = nibbles & 0x7777;
    const u32 first = __byte_perm(u32(kFirstEight), kFirstEight >> 32, places);
    const u32 last = __byte_perm(u32(kLastEight), kLastEight >> 32, places);
    return __byte_perm(first, last, 0x3210 | (nibbles >> 1 & 0x4444));
  }
};

// -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
using Iq4Table = ByteTable<0xf6eaddcfbfad9881, 0x7159453526190d01>;
// 0, 1, 2, 3, 4, 6, 8, 12, and their negatives
using DoubledE2M1Table = ByteTable<0x0c08060403020100, 0xf4f8fafcfdfeff00>;

// The scale of 32 elements.
struct BlockScale {
  f16 d;

  __device__ Terms terms(u32) const { return {float(d)}; }

  template <class Of>
  __device__ void set_terms(Of of) {
    d = f16(of(0).scale);
  }
};

// The scale of 32 elements, and a minimum that is added to each.
struct BlockRange {
  f16 d, m;

  __device__ Terms terms(u32) const { return {float(d), negated(float(m))}; }

  template <class Of>
  __device__ void set_terms(Of of) {
    const Terms terms = of(0);
    d = f16(terms.scale), m = f16(negated(terms.minimum));
  }

  // Exactly, even for a zero.
  __device__ static float negated(float value) {
    return __uint_as_float(__float_as_uint(value) ^ 1u << 31);
  }
};

struct Q4_0 : BlockScale {
  static constexpr int kWeights = 32, kBits = 4;
  Plane<32, 4, 16, 2> low;

  template <int N>
  __device__ GgufRun run(u32 i) const {
    return {centered<8>(low.fields<N>(i)), float(d)};
  }
};

struct Q4_1 : BlockRange {
  static constexpr int kWeights = 32, kBits = 4;
  Plane<32, 4, 16, 4> low;

  template <int N>
  __device__ GgufRun run(u32 i) const {
    return {low.fields<N>(i), float(d), float(m)};
  }
};

struct Q5_0 : BlockScale {
  static constexpr int kWeights = 32, kBits = 5;
  Plane<32, 1, 1> high;
  Plane<32, 4, 16, 2> low;

  template <int N>
  __device__ GgufRun run(u32 i) const {
    return {centered<16>(low.fields<N>(i) | high.fields<N>(i) << 4), float(d)};
  }
};

struct Q5_1 : BlockRange {
  static constexpr int kWeights = 32, kBits = 5;
  Plane<32, 1, 1> high;
  Plane<32, 4, 16, 8> low;

  template <int N>
  __device__ GgufRun run(u32 i) const {
    return {low.fields<N>(i) | high.fields<N>(i) << 4, float(d), float(m)};
  }
};

struct Q8_0 : BlockScale {
  static constexpr int kWeights = 32, kBits = 8;
  Plane<32, 8, 32, 2> low;

  template <int N>
  __device__ GgufRun run(u32 i) const {
    return {low.fields<N>(i), float(d)};
  }
};

struct Q2_K {
  static constexpr int kWeights = 256, kBits = 2;
  u8 c[16];
  Plane<256, 2, 32, 4> low;
  f16 d, m;

  template <int N>
  __device__ GgufRun run(u32 i) const {
    const u32 pair = c[i / 16];
    return {low.fields<N>(i), float(d) * (pair & 15), -(float(m) * (pair >> 4))};
  }
};

struct Q3_K {
  static constexpr int kWeights = 256, kBits = 3;
  Plane<256, 1, 32, 2> high;
  Plane<256, 2, 32, 2> low;
  Plane<16, 4, 8> c_low;
  Plane<16, 2, 4> c_high;
  f16 d;

  template <int N>
  __device__ GgufRun run(u32 i) const {
    const int scale = int(c_low.fields(i / 16) | c_high.fields(i / 16) << 4) - 32;
    return {centered<4>(low.fields<N>(i) | high.fields<N>(i) << 2), float(d) * scale};
  }
};

// The start of a Q4_K or Q5_K block: six bits of scale and six of minimum for each 32 elements.
// The first four of each are the low bits of `scales` and `minimums`. The last four have their
// high two bits above those, and the rest in the low and the high nibbles of `nibbles`.
struct SixBitScales {
  struct alignas(8) {
    f16 d, m;
    u32 scales;
  } front;
  struct alignas(8) {
    u32 minimums, nibbles;
  } back;

  __device__ Terms terms(u32 i) const {
    const auto [d, m, scales] = front;
    const auto [minimums, nibbles] = back;
    const auto pick = [&](u32 own, u32 low_nibbles) {
      const u32 four = i < 128 ? own : (low_nibbles & 0x0f0f0f0f) | (own >> 2 & 0x30303030);
      return four >> i / 32 % 4 * 8 & 63;
    };
    return {float(d), float(m), pick(scales, nibbles), pick(minimums, nibbles >> 4)};
  }

  __device__ GgufRun scaled(u32 i, u64 codes) const {
    const Terms own = terms(i);
    return {codes, own.scale * own.sub_scale, -(own.minimum * own.zero)};
  }

  template <class Of>
  __device__ void set_terms(Of of) {
    u32 scales = 0, minimums = 0, nibbles = 0;
#pragma unroll 1
    for (u32 j = 0; j < 4; ++j) {
      const Terms first = of(32 * j), last = of(128 + 32 * j);
      scales |= (first.sub_scale | last.sub_scale >> 4 << 6) << 8 * j;
      minimums |= (first.zero | last.zero >> 4 << 6) << 8 * j;
      nibbles |= (last.sub_scale % 16 | last.zero % 16 << 4) << 8 * j;
    }
    const Terms common = of(0);
    front = {f16(common.scale), f16(common.minimum), scales}, back = {minimums, nibbles};
  }
};

struct Q4_K : SixBitScales {
  static constexpr int kWeights = 256, kBits = 4;
  Plane<256, 4, 32, 8> low;

  template <int N>
  __device__ GgufRun run(u32 i) const {
    return scaled(i, low.fields<N>(i));
  }
};

struct Q5_K : SixBitScales {
  static constexpr int kWeights = 256, kBits = 5;
  Plane<256, 1, 32, 8> high;
  Plane<256, 4, 32, 8> low;

  template <int N>
  __device__ GgufRun run(u32 i) const {
    return scaled(i, low.fields<N>(i) | high.fields<N>(i) << 4);
  }
};

struct Q6_K {
  static constexpr int kWeights = 256, kBits = 6;
  Plane<256, 4, 64, 2> low;
  Plane<256, 2, 32, 2> high;
  i8 c[16];
  f16 d;

  template <int N>
  __device__ GgufRun run(u32 i) const {
    return {centered<32>(low.fields<N>(i) | high.fields<N>(i) << 4), float(d) * c[i / 16]};
  }

  __device__ Terms terms(u32 i) const { return {float(d), 0, u8(c[i / 16])}; }

  template <class Of>
  __device__ void set_terms(Of of) {
    d = f16(of(0).scale);
#pragma unroll 4
    for (u32 j = 0; j < 16; ++j) c[j] = of(16 * j).sub_scale;
  }
};

// For a type with a table. Tiles have its scales rounded, so its first kBytes are kept as they are.
template <class Block, int kBytes>
struct KeptHeader {
  __device__ Terms terms(u32 i) const {
    const float scale = static_cast<const Block*>(this)->template run<1>(i).scale;
    return {scale, 0, 0, 0, load_bytes<kBytes>(this)};
  }

  template <class Of>
  __device__ void set_terms(Of of) {
    store_bytes<kBytes>(this, of(0).header);
  }
};

struct IQ4_NL : KeptHeader<IQ4_NL, 2> {
  static constexpr int kWeights = 32, kBits = 4;
  f16 d;
  Plane<32, 4, 16, 2> low;

  template <int N>
  __device__ GgufRun run(u32 i) const {
    return {Iq4Table::entries(low.fields<N>(i)), float(d)};
  }
};

struct IQ4_XS : KeptHeader<IQ4_XS, 8> {
  static constexpr int kWeights = 256, kBits = 4;
  f16 d;
  Plane<8, 2, 1> c_high;
  Plane<8, 4, 1> c_low;
  Plane<256, 4, 16, 8> low;

  template <int N>
  __device__ GgufRun run(u32 i) const {
    const int scale = int(c_low.fields(i / 32) | c_high.fields(i / 32) << 4) - 32;
    return {Iq4Table::entries(low.fields<N>(i)), float(d) * scale};
  }
};

struct MXFP4 : KeptHeader<MXFP4, 1> {
  static constexpr int kWeights = 32, kBits = 4;
  u8 exponent;
  Plane<32, 4, 16> low;

  // The scale is 2^(exponent - 128), which for 0 and 1 is a subnormal.
  template <int N>
  __device__ GgufRun run(u32 i) const {
    const u32 scale = exponent < 2 ? 1 << (21 + exponent) : (exponent - 1) << 23;
    return {DoubledE2M1Table::entries(low.fields<N>(i)), __uint_as_float(scale)};
  }
};
