// The arithmetic of rms_norm, for the kernels that normalise a row on the way to other work.
#pragma once

#include "common/parameters.cuh"

// Squares need no sign. Without it they do not unpack the floats that are scaled later, so the
// compiler keeps a held row packed until then, in half the registers.
template <class T>
__device__ float sum_of_squares(Vector<T> x) {
  if constexpr (sizeof(T) == 2) {
    for (u32& word : x.words) word &= 0x7fff7fff;
  }
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPerVector<T>; ++i) sum = fmaf(x[i], x[i], sum);
  return sum;
}

// The squares of elements above about 1e19 overflow float32, and with a tiny eps those below 1e-15
// lose their bits. That would turn a well-defined row into zeros or infinities. A variance, with
// its eps, shows whether the row must be normalised in float64 instead.
constexpr float kLeastVariance = 0x1p-100f, kMostVariance = 0x1p127f;

// The sum of the squares of a thread's vectors, where `threads` divide a row among them.
template <class T>
__device__ float share_of_squares(const T* row, u32 columns, u32 thread, u32 threads) {
  CompensatedSum squares;
#pragma unroll 1
  for (u32 at = thread * kPerVector<T>; at < columns; at += threads * kPerVector<T>) {
    squares += sum_of_squares(load_padded(row, at, columns));
  }
  return squares.high;
}

// From cukern/ops/fused_norm.py.
template <class T>
struct RmsNorm {
  Parameters<T> weight;
  float eps, weight_shift;
  bool cast_before_weight;
  bool enabled;
};

// Normalises the elements of one row, given the sum of its squares.
template <class T>
class RowNormalizer {
 public:
  using Floats = typename Parameters<T>::Floats;

  __device__ RowNormalizer(const RmsNorm<T>& norm, const T* row, u32 columns, float squares)
      : norm_(norm), columns_(columns) {
    const float variance = fmaf(squares, 1.0f / float(columns), norm.eps);
    factor_ = rsqrtf(variance);
    if (!(variance < kLeastVariance || variance > kMostVariance)) return;

    // This is rare, so each thread takes the whole row. The factor may be beyond float32's range,
    // and is split in two. One of them is a power of two, which rounds nothing.
    double sum = 0;
#pragma unroll 1
    for (u32 at = 0; at < columns; ++at) {
      const double value = convert<double>(row[at]);
      sum += value * value;
    }
    rescale_ = variance < 1 ? 0x1p64f : 0x1p-64f;
    const double factor = rsqrt(sum / double(columns) + convert<double>(norm.eps));
    factor_ = convert<float>(factor / convert<double>(rescale_));
  }

  __device__ T operator()(T x, u32 column) const {
    const float normed = multiply(multiply(convert<float>(x), rescale_), factor_);
    return convert<T>(multiply(norm_.cast_before_weight ? rounded_to<T>(normed) : normed,
                               add(norm_.weight[column], norm_.weight_shift)));
  }

  // The same for the vector that starts at `column`. Zeros past the row's end stay so.
  __device__ Vector<T> operator()(Vector<T> x, u32 column) const {
    return with_weights(x, norm_.weight.run(column, columns_));
  }

  __device__ Vector<T> with_weights(Vector<T> x, Floats weights) const {
    Floats values = widened(x);
    if (rescale_ != 1) values = Floats::of([&](int i) { return multiply(values[i], rescale_); });
    values = Floats::of([&](int i) { return multiply(values[i], factor_); });
    if (norm_.cast_before_weight) values = widened(Vector<T>::of([&](int i) { return values[i]; }));
    return Vector<T>::of(
        [&](int i) { return multiply(values[i], add(weights[i], norm_.weight_shift)); });
  }

 private:
  const RmsNorm<T>& norm_;
  u32 columns_;
  float factor_, rescale_ = 1;
};
