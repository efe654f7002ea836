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

    __device__ float operator[](int i) const { return multiply(code(codes, i) - zero, scale); }
  };

  // Neighbours of any groups. Their values take fewer registers than their scales and zero points.
  template <int N>
  struct Values {
    float values[N];

    __device__ float operator[](int i) const { return values[i]; }
  };

  __device__ void prefetch(i64 first, u32 count) const {
    prefetch_to_l2(codes + u64(first) / (8 / kBits), count / (8 / kBits));
  }

  template <int N>
  __device__ auto fetch(i64 first) const {
    return run_at<N>({first, columns}, load_bytes<N * kBits / 8>(codes + u64(first) / (8 / kBits)));
  }

  __device__ auto decoder() const {
    return [](const auto& run, int i) { return run[i]; };
  }

  __device__ float value(i64 index) const {
    const Place place(index, columns);
    const i64 row_bytes = (columns.value * kBits + 31) / 32 * 4;
    const u8 byte = codes[place.row * row_bytes + u32(place.column) / (8 / kBits)];
    return run_at<1>(place, byte >> u32(place.column) % (8 / kBits) * kBits)[0];
  }

 private:
  __device__ static int code(u64 packed, int i) { return packed >> i * kBits & (1 << kBits) - 1; }

  template <int N>
  __device__ auto run_at(Place place, u64 packed) const {
    constexpr int kMiddle = 1 << (kBits - 1);
    const i64 row_start = place.row * row_groups;
    if constexpr (!kShuffled) {
      const i64 group = row_start + place.column / group_size;
      return Run{packed, zeros ? zeros[group] : kMiddle, load_scale(scales, scale_type, group)};
    } else {
      struct alignas(N * sizeof(u16)) Numbers {
        u16 of[N];
      };
      const auto numbers = *reinterpret_cast<const Numbers*>(groups + place.column);
      return with_scales(scales, scale_type, [&](const auto* typed) {
        Values<N> run;
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const u32 group = min(u32(numbers.of[i]), row_groups - 1);
          const int zero = zeros ? (zeros + row_start)[group] : kMiddle;
          const float value = multiply(code(packed, i) - zero, float((typed + row_start)[group]));
          run.values[i] = group == numbers.of[i] ? value : not_a_number();
        }
        return run;
      });
    }
  }
};
