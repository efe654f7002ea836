// The half of a tile decoder (decoders.cuh) that turns codes into their levels, before any scale.
//
//   kBits, kSharedBytes          of a code, and of what it keeps in shared memory
//   prepare(shared, params, thread, threads)
//                                fills that. The threads must synchronise before they decode.
//   Codes(shared)                a whole warp makes one
//   load(source, words)          a lane's codes of one tile into Words
//   levels(words, fragment, i)   word i of one of the tile's four Fragments
#pragma once

#include "linear/decoder_parts.cuh"

// The base of the code decoders below. It loads a lane's codes, of any width.
template <int kCodeBits>
struct CodeLoader {
  static constexpr int kBits = kCodeBits, kSharedBytes = 0;

  template <int kMore, bool = kMore != 0>
  struct WordsWith {
    u32 low[4], high[kMore];  // `high` is a plane, or the second half of 8-bit codes
  };
  template <int kMore>
  struct WordsWith<kMore, false> {
    u32 low[4];
  };
  using Words = WordsWith<kBits - 4>;

  u32 low_offset, high_offset;

  __device__ static void prepare(u8*, const DecoderParams&, u32, u32) {}

  __device__ explicit CodeLoader(const u8*)
      : low_offset(pinned(threadIdx.x % kWarpSize * kVectorBytes)),
        high_offset(kCodeBytes<4> + low_offset / 4 * (kBits - 4)) {}

  __device__ bool in_first_lane() const { return low_offset == 0; }

  template <class Source>
  __device__ void load(Source source, Words& words) const {
    source.read(low_offset, words.low);
    if constexpr (kBits == 8) source.read(kCodeBytes<4> + low_offset, words.high);
    if constexpr (kBits % 4) source.read(high_offset, words.high);
  }

  // Of 8-bit codes: the word that has words i and i ^ 1 of a Fragment.
  __device__ static u32 bytes_of(const Words& words, int fragment, int i) {
    const int word = fragment % 2 * 2 + i / 2;
    return fragment < 2 ? words.low[word] : words.high[word];
  }
};

// 4-bit codes into a table. One load turns a byte into its two levels, from a table of all 256
// bytes in which each lane has a copy of its own, in its own bank.
template <class T>
struct TableCodes : CodeLoader<4> {
  static constexpr int kEntryBytes = kWarpSize * sizeof(u32), kSharedBytes = 256 * kEntryBytes;

  u32 lookup;

  __device__ static void prepare(u8* shared, const DecoderParams& params, u32 thread, u32 threads) {
#pragma unroll 4
    for (u32 i = thread; i < kSharedBytes / kVectorBytes; i += threads) {
      const u32 byte = i / (kEntryBytes / kVectorBytes);  // its high nibble is first
      const u32 pair = params.table[byte >> 4] | u32(params.table[byte & 15]) << 16;
      reinterpret_cast<uint4*>(shared)[i] = {pair, pair, pair, pair};
    }
  }

  __device__ explicit TableCodes(const u8* shared)
      : CodeLoader(shared),
        lookup(pinned(shared_address(shared) + threadIdx.x % kWarpSize * sizeof(u32))) {}

  // A dot product of bytes picks byte i, multiplies it and adds the base, in one instruction.
  __device__ Pair<T> levels(const Words& words, int fragment, int i) const {
    return {load_shared(__dp4a(words.low[fragment], u32(kEntryBytes) << 8 * i, lookup))};
  }
};

// Integers of 4, 5, 6 or 8 bits. A level is counted from the middle of their range.
template <class T, int kBits>
struct IntegerCodes : CodeLoader<kBits> {
  using CodeLoader<kBits>::CodeLoader;
  using typename CodeLoader<kBits>::Words;
  static constexpr u32 kMiddle = 1 << (kBits - 1);

  // kMagic plus each code, for fewer than 8 bits.
  __device__ static Pair<T> biased(const Words& words, int fragment, int i) {
    const int r = i % 2;
    u32 bytes = words.low[fragment] >> 4 * r;
    if constexpr (kBits > 4) {  // four codes get their high bits at once
      const int up = (2 * fragment + r) * (kBits - 4), shift = up % 8;
      const u32 plane = words.high[up / 8];
      const u32 high = shift < 4 ? plane << (4 - shift) : plane >> (shift - 4);
      bytes = select_bits(0x0f0f0f0f, bytes, high);
    }
    return {and_xor(bytes >> i / 2 * 8, (2 * kMiddle - 1) * kBothHalves, kMagic<T>)};
  }

  __device__ Pair<T> levels(const Words& words, int fragment, int i) const {
    if constexpr (kBits == 8) {
      return from_signed_bytes<T>(this->bytes_of(words, fragment, i) >> i % 2 * 8);
    } else {
      return biased(words, fragment, i) - Pair<T>{kMagic<T> + kMiddle * kBothHalves};
    }
  }
};

// 4-bit integers that keep kMagic, for ZeroPointScales to subtract with the zero point.
template <class T>
struct BiasedCodes : IntegerCodes<T, 4> {
  using IntegerCodes<T, 4>::IntegerCodes;

  __device__ Pair<T> levels(const CodeLoader<4>::Words& words, int fragment, int i) const {
    return this->biased(words, fragment, i);
  }
};

template <class T>
struct E4m3Codes : CodeLoader<8> {
  using CodeLoader::CodeLoader;

  __device__ Pair<T> levels(const Words& words, int fragment, int i) const {
    return from_e4m3_bytes<T>(bytes_of(words, fragment, i), i % 2);
  }
};

// Plain 16-bit weights, which are their own levels. A tile has each Fragment in turn, 16 bytes a
// lane.
template <class T>
struct PlainCodes : CodeLoader<16> {
  using CodeLoader::CodeLoader;

  struct Words {
    Fragment fragments[4];
  };

  template <class Source>
  __device__ void load(Source source, Words& words) const {
#pragma unroll
    for (int f = 0; f < 4; ++f) source.read(f * kCodeBytes<4> + low_offset, words.fragments[f]);
  }

  __device__ Pair<T> levels(const Words& words, int fragment, int i) const {
    return {words.fragments[fragment][i]};
  }
};
