// Tile decoders: from a tile (tiles.cuh) to the tensor cores' A Fragments. Each has these members:
//
//   kTileBytes, kSharedBytes      of a tile, and of what the decoder keeps in shared memory
//   prepare(shared, params, thread, threads)
//                                 fills that. The threads must synchronise before they decode.
//   Decoder(shared, params)       a whole warp makes one
//   load(source, tile)            a lane's part of a tile into a Tile, which is words in registers.
//                                 It only calls source.read(offset, words), and does not wait.
//   decode(tile, place, fragment, values)
//                                 one of a Tile's four Fragments. A Tile of zeros gives zeros.
#pragma once

#include "common/vector.cuh"
#include "linear/tiles.cuh"
#include "ptx/mma.cuh"

// Two neighbouring values of a 16-bit type, as the arithmetic instructions take them.
template <class T>
struct Pair {
  u32 bits;

  __device__ static Pair of(float low, float high) {
    return {Vector<T, 2>::of([&](int i) { return i ? high : low; }).words[0]};
  }

  // Broadcasts one half to both. The instruction that uses the result does this at no cost.
  __device__ Pair spread(int half) const {
    return from(half ? Native{native().y, native().y} : Native{native().x, native().x});
  }

  __device__ Pair operator*(Pair other) const { return from(__hmul2(native(), other.native())); }
  __device__ Pair operator-(Pair other) const { return from(__hsub2(native(), other.native())); }

 private:
  __device__ static __half2 native_of(f16);
  __device__ static __nv_bfloat162 native_of(bf16);
  using Native = decltype(native_of(T()));

  __device__ Native native() const { return reinterpret_cast<const Native&>(bits); }
  __device__ static Pair from(Native pair) { return {reinterpret_cast<const u32&>(pair)}; }
};

// Pins `value` to a register. The compiler would otherwise rematerialize it in every iteration,
// from a read of threadIdx that takes as long as a load.
__device__ inline u32 pinned(u32 value) {
  return __shfl_sync(kWholeWarp, value, threadIdx.x % kWarpSize);
}

struct DecoderParams {
  u16 table[16];  // the values of 4-bit codes, in the tensor cores' type
  u32 columns, block_size;
};

// Where a tile lies in the weight.
struct Place {
  u32 strip, column;
};

// 4-bit codes into a table. One load turns a byte into its two values, from a table of all 256
// bytes in which each lane has a copy of its own, in its own bank.
template <class T, int kScaleSets>
struct TableDecoder {
  using Values = Pair<Operand<T>>;
  static constexpr int kTileBytes = kCodeBytes<4> + kScaleSets * kScaleSetBytes;
  static constexpr int kEntryBytes = kWarpSize * sizeof(u32);
  static constexpr int kSharedBytes = 256 * kEntryBytes;

  struct Tile {
    u32 codes[4], scales[kScaleSets][1];

    // Those of the thread's two rows.
    __device__ Values scales_in(int set) const {
      const Vector<f16, 2> stored{scales[set][0]};
      return kSame<Operand<T>, f16> ? Values{stored.words[0]} : Values::of(stored[0], stored[1]);
    }
  };

  u32 lookup, codes_offset, scales_offset;

  __device__ static void prepare(u8* shared, const DecoderParams& params, u32 thread, u32 threads) {
#pragma unroll 4
    for (u32 i = thread; i < kSharedBytes / kVectorBytes; i += threads) {
      const u32 byte = i / (kEntryBytes / kVectorBytes);  // its high nibble is first
      const u32 pair = params.table[byte >> 4] | u32(params.table[byte & 15]) << 16;
      reinterpret_cast<uint4*>(shared)[i] = {pair, pair, pair, pair};
    }
  }

  __device__ TableDecoder(const u8* shared, const DecoderParams&)
      : lookup(pinned(shared_address(shared) + threadIdx.x % kWarpSize * sizeof(u32))),
        codes_offset(pinned(threadIdx.x % kWarpSize * kVectorBytes)),
        scales_offset(pinned(threadIdx.x % kWarpSize / kQuad * sizeof(u32))) {}

  __device__ bool in_first_lane() const { return codes_offset == 0; }

  template <class Source>
  __device__ void load(Source source, Tile& tile) const {
    source.read(codes_offset, tile.codes);
#pragma unroll
    for (int set = 0; set < kScaleSets; ++set) {
      source.read(kCodeBytes<4> + set * kScaleSetBytes + scales_offset, tile.scales[set]);
    }
  }

  // A dot product of bytes picks byte i, multiplies it and adds the base, in one instruction.
  __device__ Values look_up(u32 codes, int i) const {
    return {load_shared(__dp4a(codes, u32(kEntryBytes) << 8 * i, lookup))};
  }

  __device__ void decode(const Tile& tile, Place, int fragment, Fragment& values) const {
    const Values scales = tile.scales_in(fragment * kScaleSets / 4);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = (look_up(tile.codes[fragment], i) * scales.spread(i % 2)).bits;
    }
  }
};

// For blocks of 64 or more that run on from one row into the next, so that a tile's row may
// straddle two of them. It has scale set 0 up to the end of the first, and set 1 from there on.
template <class T>
struct StraddlingDecoder : TableDecoder<T, 2> {
  using Base = TableDecoder<T, 2>;
  using typename Base::Tile;
  using typename Base::Values;

  // Each half of a word is for one of the lane's two rows. A block has at most 4096 elements.
  static constexpr u32 kBoth = 0x10001;
  u32 columns, mask;
  u32 row_offsets;  // within their blocks, in strip 0

  __device__ StraddlingDecoder(const u8* shared, const DecoderParams& params)
      : Base(shared, params), columns(params.columns), mask(params.block_size - 1) {
    const u32 start = first_row_in(0) * columns;
    row_offsets = (start & mask) | ((start + columns) & mask) << 16;
  }

  __device__ void decode(const Tile& tile, Place place, int fragment, Fragment& values) const {
    // Columns count from 8 before the lane's first, so none is negative. Small integers have the
    // order of the float16 with their bits, and those can be compared two at a time.
    const u32 tile_offset = (place.strip * kStripRows * columns + place.column) & mask;
    const u32 offsets = (row_offsets + tile_offset * kBoth) & mask * kBoth;
    const Pair<f16> block_ends{(mask + 1 + 8 - threadIdx.x % kQuad * 2) * kBoth - offsets};
    const Values before = tile.scales_in(0), after = tile.scales_in(1);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 r = i % 2, column = 8 + 16 * fragment + i / 2 * 8;
      const u32 past = at_least_mask(column | (column + 1) << 16, block_ends.spread(r).bits);
      const Values scales{(before.spread(r).bits & ~past) | (after.spread(r).bits & past)};
      values[i] = (this->look_up(tile.codes[fragment], i) * scales).bits;
    }
  }
};

// Signed 8-bit codes, which both types hold exactly. A code goes into the mantissa of a magic
// number whose last place is worth 1, and that number is then subtracted.
template <class T>
struct Int8Decoder {
  using Values = Pair<Operand<T>>;
  static constexpr int kTileBytes = kCodeBytes<8>, kSharedBytes = 0;

  struct Tile {
    u32 codes[2][4];
  };

  u32 codes_offset;

  __device__ static void prepare(u8*, const DecoderParams&, u32, u32) {}

  __device__ Int8Decoder(const u8*, const DecoderParams&)
      : codes_offset(pinned(threadIdx.x % kWarpSize * kVectorBytes)) {}

  __device__ bool in_first_lane() const { return codes_offset == 0; }

  template <class Source>
  __device__ void load(Source source, Tile& tile) const {
    source.read(codes_offset, tile.codes[0]);
    source.read(codes_offset + kTileBytes / 2, tile.codes[1]);
  }

  __device__ void decode(const Tile& tile, Place, int fragment, Fragment& values) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 codes = tile.codes[fragment / 2][fragment % 2 * 2 + i / 2] >> i % 2 * 8;
      const auto biased = [&](u32 mask, u32 magic) { return Values{and_xor(codes, mask, magic)}; };
      if constexpr (kSame<Operand<T>, f16>) {  // (1024 + 128 + code) - (1024 + 128)
        values[i] = (biased(0x00ff00ff, 0x64806480) - Values{0x64806480}).bits;
      } else {  // with seven bits of mantissa: (128 + the low seven) - (128, or 256 if negative)
        values[i] = (biased(0x007f007f, 0x43004300) - biased(0x00800080, 0x43004300)).bits;
      }
    }
  }
};
