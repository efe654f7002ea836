// The tables of cukern/quantized/formats/codebook.py, and the nearest code to a number.
//
// A search would take a step for each bit of the code. Instead, the compiler cuts [-1, 1] into bins
// so fine that none holds two thresholds between codes: finding the bin leaves one comparison.
#pragma once

#include "common/numeric.cuh"

template <int kSize>
struct Table {
  float values[kSize];
  u8 ascending[kSize];  // the codes in order of value; of two equal ones, only the first
  int ranks;

  // Above this, a number is nearer to the next rank.
  __host__ __device__ constexpr float threshold(int rank) const {
    return rank + 1 < ranks ? (values[ascending[rank]] + values[ascending[rank + 1]]) / 2 : 2;
  }
};

struct Nf4 {
  static constexpr int kBits = 4;

  __host__ __device__ static constexpr Table<16> table() {
    return {
        {-1, -0.6961928f, -0.52507305f, -0.3949175f, -0.28444138f, -0.18477343f, -0.091050036f, 0,
         0.0795803f, 0.1609302f, 0.2461123f, 0.33791524f, 0.44070983f, 0.562617f, 0.72295684f, 1},
        {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},
        16};
  }
};

struct Fp4 {
  static constexpr int kBits = 4;

  __host__ __device__ static constexpr Table<16> table() {
    Table<16> table{{0, 0.0625f, 8, 12, 4, 6, 2, 3, 0, -0.0625f, -8, -12, -4, -6, -2, -3},
                    {11, 10, 13, 12, 15, 14, 9, 0, 1, 6, 7, 4, 5, 2, 3},
                    15};
    for (float& value : table.values) value = float(value / 12.0);
    return table;
  }
};

struct Dynamic8 {
  static constexpr int kBits = 8;

  // Each of seven decades has twice the values of the one below: the middles of its equal parts.
  __host__ __device__ static constexpr Table<256> table() {
    Table<256> table{{}, {}, 256};
    for (int parts = 1, divisor = 1000000; parts <= 64; parts *= 2, divisor /= 10) {
      for (int part = 0; part < parts; ++part) {
        const float value = (edge(part, parts) + edge(part + 1, parts)) / 2 * float(1.0 / divisor);
        table.values[127 + (parts + part)] = value;
        table.values[127 - (parts + part)] = -value;
      }
    }
    table.values[255] = 1;
    for (int code = 0; code < 256; ++code) table.ascending[code] = code;
    return table;
  }

 private:
  // Of equal parts of [0.1, 1], counted from the nearer end, which gives the bits of bitsandbytes.
  __host__ __device__ static constexpr float edge(int i, int parts) {
    const double step = (1 - 0.1f) / parts;
    return float(2 * i < parts ? 0.1f + step * i : 1 - step * (parts - i));
  }
};

// Not const, here and below: loads of a constant may move above await_earlier_kernels(), and the
// tests could not tell them from loads that must not.
template <class Format>
__device__ Table<1 << Format::kBits> table_of = Format::table();

// For 16 codes, 32 equal bins are enough: each lane of a warp keeps one.
struct EqualBins {
  static constexpr int kPerUnit = 15, kFromZero = 16;  // x lies in bin floor(15 x + 16)

  struct alignas(8) Bin {
    float threshold;  // the first from the bin's start on
    u32 code;         // at its start
  } bins[kWarpSize] = {};

  __host__ __device__ constexpr EqualBins(const Table<16>& table) {
    for (int bin = 0, rank = 0; bin < kWarpSize; ++bin) {
      while (double(table.threshold(rank)) * kPerUnit + kFromZero < bin) ++rank;
      bins[bin] = {table.threshold(rank), table.ascending[rank]};
    }
  }

  // The function from a number to its code. Whole warps must call it.
  template <int kThreads>
  __device__ auto encoder() const {
    return [mine = bins[threadIdx.x % kWarpSize]](float x) {
      // Adding 2^23 leaves the integer part in the lowest bits, and a shuffle reads only those.
      const u32 bin = __float_as_uint(__fmaf_rd(x, kPerUnit, 0x1p23f + kFromZero));
      const bool above = x > __shfl_sync(kWholeWarp, mine.threshold, bin);
      return __shfl_sync(kWholeWarp, mine.code, bin + above);
    };
  }
};

// dynamic8 crowds towards zero as floats do, so its bins are a float's sign, exponent and first six
// bits of fraction. A bin holds the number that, added to the float's bits, carries them into the
// next code just past the threshold.
struct FloatBins {
  static constexpr int kBins = 3072, kBitsInBin = 17;

  alignas(16) u32 carries[kBins] = {};

  __host__ __device__ constexpr FloatBins(const Table<256>& table) {
    int code = 0, threshold = constant_key(table.threshold(0));
    for (int bin = 0; bin < kBins; ++bin) {
      const int first = (bin - kBins / 2) * (1 << kBitsInBin), last = first + (1 << kBitsInBin) - 1;
      while (threshold < first) threshold = constant_key(table.threshold(++code));
      const int stays = threshold < last ? threshold : last;
      carries[bin] = u32(((code + 1) << kBitsInBin) - (stays + 1)) << (24 - kBitsInBin);
    }
  }

  // Stages the bins in shared memory, and returns the function from a number to its code. The whole
  // block must call this.
  template <int kThreads>
  __device__ auto encoder() const {
    __shared__ uint4 near[kBins / 4];
#pragma unroll
    for (int i = 0; i < kBins / 4; i += kThreads) {
      near[i + threadIdx.x] = reinterpret_cast<const uint4*>(carries)[i + threadIdx.x];
    }
    __syncthreads();
    return [](float x) {
      const int bits = __float_as_int(multiply(x, 0x1p-104f));
      const int key = bits ^ (bits >> 31 & 0x7fffffff);
      const u32 carry = reinterpret_cast<const u32*>(near)[kBins / 2 + (key >> kBitsInBin)];
      return ((u32(key) << (24 - kBitsInBin)) + carry) >> 24;
    };
  }

 private:
  // A key is an integer in the order of x: the bits of x * 2^-104, inverted if it is negative. That
  // factor drops the exponents below the least threshold, which would need 13,000 more bins.
  __host__ __device__ static constexpr int constant_key(float x) {
    double fraction = (x < 0 ? -x : x) * 0x1p22;
    int exponent = 1;
    for (; fraction >= 2; fraction /= 2) ++exponent;
    const int bits = (exponent << 23) + int((fraction - 1) * 0x1p23);
    return x < 0 ? ~bits : bits;
  }
};

__host__ __device__ constexpr EqualBins bins_for(const Table<16>& table) { return table; }
__host__ __device__ constexpr FloatBins bins_for(const Table<256>& table) { return table; }

template <class Format>
__device__ decltype(bins_for(Format::table())) bins_of = bins_for(Format::table());
