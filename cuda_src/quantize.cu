// Floats to codes and scales, with the roundings of cukern/reference/quantize.py.
//
// A thread takes a run of neighbouring elements, so that few shuffles tell it the scale of their
// block, and it has whole words of codes to store.
#include "common/pairwise.cuh"
#include "common/ragged.cuh"
#include "common/rows.cuh"
#include "formats/codebook_encoder.cuh"
#include "ptx/dependent_launch.cuh"

constexpr int kThreads = 256;
// So a block of threads covers the largest block size. Runs of 32 float32 lose an eighth of the
// speed: each load of a warp then touches 32 cache lines.
constexpr int kRun = 16;
constexpr int kTile = kThreads * kRun;

// The largest magnitude, as the bits of a float. As integers these have the order of their values,
// with NaN above infinity, where fmaxf would drop it.
template <class T, int N>
__device__ u32 largest(const Vector<T, N>& x) {
  Vector<T> top = {};
  u32& word = top.words[0];
  for (const u32 each : x.words) {
    word = sizeof(T) == 2 ? __vmaxu2(word, each & 0x7fff7fff) : max(word, each & 0x7fffffff);
  }
  if constexpr (sizeof(T) == 2) word = max(word & 0xffff, word >> 16);
  return __float_as_uint(top[0]);
}

// Takes a block's elements to [-top, top], given its largest(). A block that has a NaN or an
// infinity gets the scale NaN, so that it decodes to nothing but NaN.
struct Normalizer {
  static constexpr u32 kInfinity = 0x7f800000, kNan = 0x7fc00000;

  bool finite;
  float scale;
  float boost;  // exact, and lifts a tiny scale to where its reciprocal cannot overflow
  float factor;

  __device__ Normalizer(u32 magnitude, float top) {
    finite = magnitude < kInfinity;
    scale = __uint_as_float(finite ? magnitude : kNan);
    boost = scale < 0x1p-100f ? 0x1p64f : 1;
    factor = finite && magnitude ? multiply(reciprocal(multiply(scale, boost)), top) : 0;
  }

  __device__ float operator()(float x) const { return multiply(multiply(x, boost), factor); }
};

// Drops the lowest kBits of `words`, and puts `bits` on top. In this way a loop that is not
// unrolled can fill or empty registers, which it could not index.
template <int kBits, int N>
__device__ void shift_in(u32 (&words)[N], u32 bits) {
#pragma unroll
  for (int w = 0; w < N; ++w) {
    words[w] = __funnelshift_rc(words[w], w + 1 < N ? words[w + 1] : bits, kBits);
  }
}

// A run's codes, as they lie in memory.
template <int kBits>
struct Codes {
  static constexpr int kPerWord = 32 / kBits;
  u32 words[kRun / kPerWord] = {};

  template <class Code>
  __device__ explicit Codes(Code code) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int place = (kBits == 4 ? i ^ 1 : i) % kPerWord;  // an even element is a high nibble
      words[i / kPerWord] += code(i) << place * kBits;
    }
  }

  // Stores them all, or else the bytes that hold the first `count`.
  __device__ void write(u8* address, i64 count) {
    if (count < kRun) {
#pragma unroll 1
      for (; count > 0; count -= 8 / kBits) {
        *address++ = words[0];
        shift_in<8>(words, 0);
      }
    } else if constexpr (kBits == 4) {
      *reinterpret_cast<u64*>(address) = u64(words[1]) << 32 | words[0];
    } else {
      store(address, Vector<u8>{words[0], words[1], words[2], words[3]});
    }
  }
};

// Where this thread's run starts.
__device__ inline i64 run_start() { return i64(blockIdx.x) * kTile + threadIdx.x * kRun; }

// This thread's run, with zeros past the end. The first `vectored` elements lie in aligned runs.
template <class T>
__device__ Vector<T, kRun> fetch(const Rows<const T>& x, i64 vectored) {
  const i64 first = run_start();
  if (first + kRun <= vectored) return load<T, kRun>(x.element(first));
  Vector<T, kRun> run = {};
  if (first >= x.size()) return run;
#pragma unroll 1
  for (i64 at = first; at < first + kRun; ++at) {
    const T value = at < x.size() ? *x.element(at) : T{};
    u32 bits = 0;
    memcpy(&bits, &value, sizeof value);
    shift_in<8 * sizeof(T)>(run.words, bits);
  }
  return run;
}

// Quantizes this thread's run of an array of `size` elements. The whole block must call this.
template <class Format, class T, class Encoder>
__device__ void write_run(Vector<T, kRun> run, Encoder encode, i64 size, u32 log2_block_size,
                          u8* codes, float* scales, float* table) {
  constexpr int kBits = Format::kBits;
  const int sharers = (1 << log2_block_size) / kRun;
  u32 magnitude = warp_reduce(largest(run), sharers, Larger());
  if (sharers > kWarpSize) {
    __shared__ u32 of_warp[kThreads / kWarpSize];
    const int warp = threadIdx.x / kWarpSize;
    if (threadIdx.x % kWarpSize == 0) of_warp[warp] = magnitude;
    __syncthreads();
#pragma unroll 1
    for (int i = 1; i < sharers / kWarpSize; ++i) magnitude = max(magnitude, of_warp[warp ^ i]);
  }

  const Normalizer normalize(magnitude, 1);
  if (!normalize.finite) run = {};
  Codes<kBits> encoded([&](int i) { return encode(normalize(run[i])); });
  const i64 first = run_start();
  encoded.write(codes + first / (8 / kBits), size - first);
  if (first < size && (threadIdx.x & (sharers - 1)) == 0) {
    scales[first >> log2_block_size] = normalize.scale;
  }
  if (blockIdx.x == 0 && threadIdx.x < 1 << kBits) {
    table[threadIdx.x] = table_of<Format>.values[threadIdx.x];
  }
}

template <class T, class Format>
__global__ void __launch_bounds__(kThreads)
    quantize_blockwise(Rows<const T> x, i64 vectored, u32 log2_block_size, u8* codes, float* scales,
                       float* table) {
  await_earlier_kernels();
  const auto run = fetch(x, vectored);
  const auto encode = bins_of<Format>.template encoder<kThreads>();
  write_run<Format>(run, encode, x.size(), log2_block_size, codes, scales, table);
}

// Nested scales are centred on their mean. Each block sums a tile: of the scales, and then of such
// sums for as long as they fill more than one.
template <class Term>
__global__ void __launch_bounds__(kThreads) sum_tiles(const Term* terms, i64 count, double* sums) {
  const i64 first = i64(blockIdx.x) * kTile;
  if (threadIdx.x == 0) prefetch_to_l2(terms + first, min(count - first, i64(kTile)));
  await_earlier_kernels();
  const double sum = block_sum_in_pairs<kThreads, kRun>(terms + first, count - first);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// The scales, less their mean, to codes. Each block finishes the sum for itself.
template <class Format>
__global__ void __launch_bounds__(kThreads)
    quantize_scales(Rows<const float> scales, const double* sums, i64 sum_count,
                    u32 log2_block_size, u8* codes, float* nested_scales, float* table,
                    float* offset) {
  await_earlier_kernels();
  const i64 size = scales.size();
  const auto run = fetch(scales, size);
  const auto encode = bins_of<Format>.template encoder<kThreads>();
  const double sum = block_sum_in_pairs<kThreads, kRun>(sums, sum_count);
  const float mean = convert<float>(sum / double(max(size, i64(1))));
  const i64 left = size - run_start();
  const auto centred =
      Vector<float, kRun>::of([&](int i) { return i < left ? subtract(run[i], mean) : 0; });
  write_run<Format>(centred, encode, size, log2_block_size, codes, nested_scales, table);
  if (run_start() == 0) *offset = mean;
}

// int8. A team reads its row twice, the second time from cache: for the scale, and for the codes.
template <class T, class Index>
__global__ void __launch_bounds__(team::kMaxThreads)
    quantize_rowwise(Rows<const T> x, i8* codes, float* scales) {
  const i64 index = team::index();
  const Index width = index < x.count ? x.columns.value : 0;
  const T* const x_row = x.row(index);
  i8* const code_row = codes + index * width;
  team::Reducer reduce;
  team::prefetch(x_row, width);
  await_earlier_kernels();

  u32 magnitude = 0;
  const RowReader vectors(x_row, 0);
#pragma unroll 1
  for (Index at = team::rank() * kPerVector<T>; at < width; at += team::size() * kPerVector<T>) {
    magnitude = max(magnitude, largest(vectors.clipped(at, width)));
  }
  const Normalizer normalize(reduce(magnitude, Larger()), 127);
  if (index < x.count && team::rank() == 0) scales[index] = normalize.scale;

  // In a row that is not finite the factor is 0, and the conversion takes NaN to 0 too.
  const auto encode = [&](float value) { return u32(u8(__float2int_rn(normalize(value)))); };
  const RowReader<T, kRun> runs(x_row, sector_start(code_row));
  write_row(
      code_row, width,
      [&](Index at) {
        const auto run = runs(at);
        const auto [a, b, c, d] = Codes<8>([&](int i) { return encode(run[i]); }).words;
        return Vector<i8>{a, b, c, d};
      },
      [&](Index at) { return i8(encode(convert<float>(x_row[at]))); });
}
