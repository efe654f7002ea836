// fp8, mxfp4 and nvfp4: codes that are small floats, times a scale for each group. ExMy has x bits
// of exponent and y of mantissa, as in the OCP Microscaling Formats specification.
#pragma once

#include "formats/grouped.cuh"

// These two put a code's bits where a float16 has its own, which takes care of subnormals, and
// then make up for the difference between the exponents' biases.
__device__ inline float from_e2m1(u32 code) {
  return __half2float(__ushort_as_half((code & 8) << 12 | (code & 7) << 9)) * 0x1p14f;
}

__device__ inline float from_e4m3(u32 code) {
  const u32 magnitude = code & 0x7f;
  const float value = __half2float(__ushort_as_half((code & 0x80) << 8 | magnitude << 7)) * 0x1p8f;
  return magnitude == 0x7f ? not_a_number() : value;
}

// Tiles have no NaN among their E4M3 bytes.
__device__ inline u32 e4m3_for_tiles(u32 code) { return (code & 0x7f) == 0x7f ? kMisfit : code; }

// 2^(code - 127), which for 0 is a subnormal.
__device__ inline float from_e8m0(u32 code) {
  return code == 0xff ? not_a_number() : __uint_as_float(max(code << 23, 1u << 22));
}

struct Fp8 {
  static constexpr int kTileBits = 0;

  const u8* codes;
  const void* scales;
  Divisor columns;
  SmallDivisor group_size;
  u32 row_groups, scale_type;

  __device__ void prefetch(i64 first, u32 count) const { prefetch_to_l2(codes + first, count); }

  template <int N>
  __device__ Group fetch(i64 first) const {
    const u64 bytes = load_bytes<N>(codes + first);
    const Place place(first, columns);
    const i64 group = place.row * row_groups + place.column / group_size;
    if (scale_type != kE8M0Scales) return {bytes, load_scale(scales, scale_type, group)};
    return {bytes, from_e8m0(static_cast<const u8*>(scales)[group])};
  }

  // Only sm_89 and later convert E4M3 in one instruction, and a table is as quick.
  __device__ auto decoder() const {
    __shared__ float entries[256];
    entries[threadIdx.x] = from_e4m3(threadIdx.x);
    __syncthreads();
    return
        [](Group group, int i) { return multiply(entries[u8(group.bytes >> i * 8)], group.scale); };
  }

  __device__ float value(i64 index) const {
    const auto [code, scale] = fetch<1>(index);
    return multiply(from_e4m3(code), scale);
  }

  __device__ u32 code(Element at) const {
    return at.inside() ? e4m3_for_tiles(codes[at.index()]) : 0;
  }

  __device__ Terms terms(Element at) const { return {fetch<1>(at.index()).scale}; }

  template <class Row>
  __device__ void restore(const Row& row) const {
    u8* to = writable(codes) + row.index * row.columns;
    write_codes<8>(to, row.columns, [&](u32 column) { return row.codes(column); });
  }
};

// The members that a format of E2M1 codes has, given its `codes`, its `scales` (a byte for each
// kGroupSize elements) and scale(index). The first code is in a byte's low nibble.
template <class Weight, int kGroupSize>
struct Fp4 {
  static constexpr int kTileBits = 0;

  __device__ void prefetch(u64 first, u32 count) const {
    prefetch_to_l2(self().codes + first / 2, count / 2);
    prefetch_to_l2(self().scales + first / kGroupSize, count / kGroupSize);
  }

  template <int N>
  __device__ Group fetch(u64 first) const {
    return {load_bytes<N / 2>(self().codes + first / 2), self().scale(first)};
  }

  // One entry a lane. A shuffle of width 16 ignores the rest of its index, so needs no mask.
  __device__ auto decoder() const {
    return [entry = from_e2m1(threadIdx.x)](Group group, int i) {
      return multiply(__shfl_sync(kWholeWarp, entry, u32(group.bytes) >> i * 4, 16), group.scale);
    };
  }

  __device__ float value(u64 index) const {
    const auto [byte, scale] = fetch<1>(index);
    return multiply(from_e2m1(byte >> index % 2 * 4), scale);
  }

  __device__ u32 code(Element at) const {
    return at.inside() ? self().codes[at.index() / 2] >> at.column % 2 * 4 & 15 : 0;
  }

  template <class Row>
  __device__ void restore(const Row& row) const {
    u8* to = writable(self().codes) + row.index * row.columns / 2;
    write_codes<4>(to, row.columns / 2, [&](u32 at) { return pack_nibbles(row.codes(at)); });
  }

 private:
  __device__ const Weight& self() const { return static_cast<const Weight&>(*this); }
};

struct Mxfp4 : Fp4<Mxfp4, 32> {
  const u8* codes;
  const u8* scales;

  __device__ float scale(u64 index) const { return from_e8m0(scales[index / 32]); }
  __device__ Terms terms(Element at) const { return {scale(at.index())}; }
};

template <>
inline constexpr bool kAlwaysFetches<Mxfp4> = true;

// A global scale is for the whole weight, or after join_rows for a row. Either kind may be null.
struct Nvfp4 : Fp4<Nvfp4, 16> {
  const u8* codes;
  const u8* scales;
  const float* multipliers;
  const float* divisors;
  Divisor columns;
  bool multiplier_a_row, divisor_a_row;

  __device__ float scale(u64 index) const {
    return globally_scaled(from_e4m3(scales[index / 16]), i64(index) / columns);
  }

  __device__ Terms terms(Element at) const {
    return {globally_scaled(1, at.row), 0, e4m3_for_tiles(scales[at.index() / 16])};
  }

  __device__ float globally_scaled(float value, i64 row) const {
    const float multiplier = multipliers ? multipliers[multiplier_a_row ? row : 0] : 1;
    const float divisor = divisors ? divisors[divisor_a_row ? row : 0] : 1;
    const float scaled = multiply(value, multiplier);
    return divisors ? divide(scaled, divisor) : scaled;
  }
};

template <>
inline constexpr bool kAlwaysFetches<Nvfp4> = true;
