// The device's side of zero_point.py: (code - zero) * scale.
#pragma once

#include "formats/format.cuh"

template <class Scale>
struct ZeroPoint {
  static constexpr int kTileBits = 0;

  const u8* codes;
  const Scale* scales;
  const u8* zeros;  // null if they are all 8
  Divisor columns, group;
  i64 groups;  // in a row

  struct Run {
    u64 nibbles;
    float zero, scale;
  };

  template <int N>
  __device__ Run fetch(i64 first) const {
    const i64 at = first / columns * groups + first % columns / group;
    return {load_bytes<N / 2>(codes + first / 2), zeros ? zeros[at] : 8.0f, float(scales[at])};
  }

  __device__ auto decoder() const {
    return
        [](Run run, int i) { return multiply((run.nibbles >> 4 * i & 15) - run.zero, run.scale); };
  }

  __device__ float value(i64 index) const { return decoder()(fetch<1>(index), index % 2); }
  __device__ void prefetch(i64, u32) const {}
};
