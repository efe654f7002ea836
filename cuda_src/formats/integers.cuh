// The integers of GPTQ, AWQ and compressed-tensors: (code - zero point) * scale.
#pragma once

#include "formats/grouped.cuh"

// The first code is in a byte's low bits, and each row's codes fill whole words of 32 bits. If
// kShuffled (GPTQ's act-order), `groups` has each column's group, so neighbours share no scale.
template <int kBits, bool kShuffled>
struct Integers {
  static constexpr int kTileBits = 0;

  const u8* codes;
  const void* scales;
  const u8* zeros;  // null if every zero point is 2^(kBits - 1)
  const u16* groups;
  Divisor columns;
  SmallDivisor group_size;
  u32 row_groups, scale_type;

  // Neighbouring codes of one group.
  struct Run {
    u64 codes;
    int zero;
    float scale;

    __device__ float operator[](int i) const {
      return multiply(int(codes >> i * kBits & (1 << kBits) - 1) - zero, scale);
    }
  };

  // Neighbours of any groups. Their values take fewer registers than their scales and zero points.
  template <int N>
  struct Values {
    float values[N];

    __device__ float operator[](int i) const { return values[i]; }
  };

  template <int N>
  struct alignas(N * sizeof(u16)) GroupNumbers {
    u16 of[N];
  };

  __device__ void prefetch(u64 first, u32 count) const {
    const Place place(first, columns);
    const i64 group = place.row * row_groups + place.column / group_size;
    const u32 spanned = int(count) / group_size, bytes = scale_type == kFloatScales ? 4 : 2;
    prefetch_to_l2(codes + first / (8 / kBits), count / (8 / kBits));
    prefetch_to_l2(static_cast<const u8*>(scales) + group * bytes, spanned * bytes);
    if (zeros) prefetch_to_l2(zeros + group, spanned);
  }

  template <int N>
  __device__ auto fetch(i64 first) const {
    return run_at<N>({first, columns}, codes_at<N>(first));
  }

  __device__ auto decoder() const {
    return [](const auto& run, int i) { return run[i]; };
  }

  __device__ float value(i64 index) const {
    const Place place(index, columns);
    return run_at<1>(place, stored_code(place.row, place.column))[0];
  }

  __device__ u32 code(Element at) const {
    return at.column / (8 / kBits) < row_bytes() ? stored_code(at.row, at.column) ^ kSign : 0;
  }

  __device__ Terms terms(Element at) const {
    const Run group = in_group(at.row, int(at.column) / group_size);
    return {group.scale, 0, 0, u32(group.zero)};
  }

  template <class Row>
  __device__ void restore(const Row& row) const {
    write_codes<kBits>(writable(codes) + row.index * row_bytes(), row_bytes(), [&](u32 column) {
      return kBits == 4 ? pack_nibbles(row.codes(column)) : row.codes(column) ^ kSign * kEachByte;
    });
    for (u32 group = threadIdx.x % kWarpSize; zeros && group < row_groups; group += kWarpSize) {
      writable(zeros)[row.index * row_groups + group] = row.terms(group * group_size.value).zero;
    }
  }

  // The pieces of fetch(), for a kernel that shares them among rows.
  template <int N>
  __device__ u64 codes_at(u64 first) const {
    return load_bytes<N * kBits / 8>(codes + first / (8 / kBits));
  }

  template <int N>
  __device__ GroupNumbers<N> groups_at(int column) const {
    return *reinterpret_cast<const GroupNumbers<N>*>(groups + column);
  }

  // `packed` with the zero point and the scale of a row's group. One that is no group gives NaN.
  __device__ Run in_group(i64 row, u32 number, u64 packed = 0) const {
    const i64 group = row * row_groups + (kShuffled ? min(number, row_groups - 1) : number);
    const int zero = zeros ? zeros[group] : 1 << (kBits - 1);
    const float scale = load_scale(scales, scale_type, group);
    return {packed, zero, kShuffled && number >= row_groups ? not_a_number() : scale};
  }

 private:
  static constexpr u32 kSign = kBits == 8 ? 0x80 : 0;  // flipped, since tiles have signed bytes

  __device__ i64 row_bytes() const { return (columns.value * kBits + 31) / 32 * 4; }

  __device__ u32 stored_code(i64 row, u32 column) const {
    const u8 byte = codes[row * row_bytes() + column / (8 / kBits)];
    return byte >> column % (8 / kBits) * kBits & (1 << kBits) - 1;
  }

  template <int N>
  __device__ auto run_at(Place place, u64 packed) const {
    if constexpr (kShuffled) {
      const auto numbers = groups_at<N>(place.column);
      Values<N> run;
#pragma unroll
      for (int i = 0; i < N; ++i) run.values[i] = in_group(place.row, numbers.of[i], packed)[i];
      return run;
    } else {
      return in_group(place.row, place.column / group_size, packed);
    }
  }
};
