// Tile decoders: from a tile in shared memory (tiles.cuh) to the tensor cores' A Fragments.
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

// The values of 4-bit codes, in the type of x.
struct LookupTable {
  u16 entries[16];
};

// 4-bit codes into a table. One load turns a byte into its two values, from a table of all 256
// bytes in which each lane has a copy of its own, in its own bank.
template <class T, int kScaleSets>
struct TableDecoder {
  static constexpr int kTileBytes = kCodeBytes<4> + kScaleSets * kScaleSetBytes;
  static constexpr int kEntryBytes = kWarpSize * sizeof(u32);
  static constexpr int kSharedBytes = 256 * kEntryBytes;

  struct Tile {
    u32 codes[4];
    Pair<T> scales[kScaleSets];  // of the thread's two rows
  };

  u32 lookup, codes_offset, scales_offset;

  // A block's first `threads` threads call this, and must then synchronise.
  __device__ static TableDecoder prepare(u8* shared, const u16 (&table)[16], u32 threads) {
#pragma unroll 4
    for (u32 i = threadIdx.x; i < kSharedBytes / kVectorBytes; i += threads) {
      const u32 byte = i / (kEntryBytes / kVectorBytes);
      const u32 pair = table[byte >> 4] | u32(table[byte & 15]) << 16;  // the high nibble is first
      reinterpret_cast<uint4*>(shared)[i] = {pair, pair, pair, pair};
    }
    const u32 lane = threadIdx.x % kWarpSize;
    return {pinned(shared_address(shared) + lane * sizeof(u32)), pinned(lane * kVectorBytes),
            pinned(lane / 4 * sizeof(u32))};
  }

  __device__ bool in_first_lane() const { return codes_offset == 0; }

  __device__ Tile load(const u8* tile) const {
    const auto [a, b, c, d] = *reinterpret_cast<const uint4*>(tile + codes_offset);
    Tile loaded{{a, b, c, d}};
#pragma unroll
    for (int set = 0; set < kScaleSets; ++set) {
      const u8* scales = tile + kCodeBytes<4> + set * kScaleSetBytes;
      const Vector<f16, 2> stored{*reinterpret_cast<const u32*>(scales + scales_offset)};
      loaded.scales[set] =
          kSame<T, f16> ? Pair<T>{stored.words[0]} : Pair<T>::of(stored[0], stored[1]);
    }
    return loaded;
  }

  __device__ void decode(const Tile& tile, int fragment, Fragment& values) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // A dot product of bytes picks byte i, multiplies it and adds the base, in one instruction.
      const u32 address = __dp4a(tile.codes[fragment], u32(kEntryBytes) << 8 * i, lookup);
      const Pair<T> pair{load_shared(address)};
      values[i] = (pair * tile.scales[fragment * kScaleSets / 4].spread(i % 2)).bits;
    }
  }
};

// Signed 8-bit codes, which both types hold exactly. A code goes into the mantissa of a magic
// number whose last place is worth 1, and that number is then subtracted.
template <class T>
struct Int8Decoder {
  static constexpr int kTileBytes = kCodeBytes<8>, kSharedBytes = 0;

  struct Tile {
    u32 codes[8];
  };

  u32 codes_offset;

  __device__ static Int8Decoder prepare(u8*, const u16 (&)[16], u32) {
    return {pinned(threadIdx.x % kWarpSize * kVectorBytes)};
  }

  __device__ bool in_first_lane() const { return codes_offset == 0; }

  __device__ Tile load(const u8* tile) const {
    const auto* vectors = reinterpret_cast<const uint4*>(tile + codes_offset);
    const uint4 first = vectors[0], second = vectors[kWarpSize];
    return {{first.x, first.y, first.z, first.w, second.x, second.y, second.z, second.w}};
  }

  __device__ void decode(const Tile& tile, int fragment, Fragment& values) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 codes = tile.codes[2 * fragment + i / 2] >> i % 2 * 8;
      const auto biased = [&](u32 mask, u32 magic) { return Pair<T>{and_xor(codes, mask, magic)}; };
      if constexpr (kSame<T, f16>) {  // (1024 + 128 + code) - (1024 + 128)
        values[i] = (biased(0x00ff00ff, 0x64806480) - Pair<T>{0x64806480}).bits;
      } else {  // with seven bits of mantissa: (128 + the low seven) - (128, or 256 if negative)
        values[i] = (biased(0x007f007f, 0x43004300) - biased(0x00800080, 0x43004300)).bits;
      }
    }
  }
};
