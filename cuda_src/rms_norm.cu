// out = x / sqrt(mean(x^2) + eps) * (weight + weight_shift), over each row. With kAdd, x + residual
// is rounded to T, written to `summed`, and takes the place of x.
//
// A team of threads shares a row, and member r sums the squares of vectors r, r + size, and so on,
// counted from the row's first element wherever that lies in memory. The host sizes the team from
// the width alone. So both kernels here give a row the same bits, in any batch, at any address.
#include "common/ragged.cuh"
#include "common/rows.cuh"
#include "ptx/dependent_launch.cuh"

template <class T>
__device__ float sum_of_squares(Vector<T> x) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPerVector<T>; ++i) sum = fmaf(x[i], x[i], sum);
  return sum;
}

// Squares need no sign. Without it they do not unpack the floats that are scaled later, so the
// compiler keeps a held row packed until then, in half the registers.
template <class T>
__device__ Vector<T> for_squaring(Vector<T> x) {
  if constexpr (sizeof(T) == 2) {
    for (u32& word : x.words) word &= 0x7fff7fff;
  }
  return x;
}

template <class T>
__device__ Vector<T> operator+(Vector<T> a, Vector<T> b) {
  return Vector<T>::of([&](int i) { return add(a[i], b[i]); });
}

// One team's row, and the part of the work that the kernels share.
template <class T, class W>
struct Row {
  static constexpr int N = kPerVector<T>;

  const T* x;
  const W* weight;  // may be null, which reads as zeros
  T* out;
  i64 width;  // 0 for a team past the last row: it stays, to take part in its warp's shuffles
  float eps;
  float weight_shift;
  bool cast_before_weight;

  // Finds the row's factor 1 / sqrt(mean(x^2) + eps) from each member's share of the squares, and
  // calls write(factor). If float32 could not hold the squares, it writes the row itself instead.
  template <class Write>
  __device__ void normalize(float squares, Write write) const {
    const float variance = fmaf(team::sum(squares), 1.0f / float(width), eps);
    const bool lost = width && !(variance >= 0x1p-100f && variance <= 0x1p127f);
    if (!lost) write(rsqrtf(variance));
    if (__any_sync(kWholeWarp, lost)) write_in_float64(lost ? width : 0);
  }

  __device__ Vector<T> scaled(Vector<T> values, float factor, Vector<W, N> weights) const {
    const auto normed = [&](int i) { return multiply(values[i], factor); };
    if (cast_before_weight) {
      const auto rounded = Vector<T>::of(normed);
      return Vector<T>::of([&](int i) { return weighted(rounded[i], weights[i]); });
    }
    return Vector<T>::of([&](int i) { return weighted(normed(i), weights[i]); });
  }

  // The output for one column, from its normalised value.
  __device__ T finished(float normed, i64 column) const {
    if (cast_before_weight) normed = convert<float>(convert<T>(normed));
    return convert<T>(weighted(normed, weight ? convert<float>(weight[column]) : 0));
  }

 private:
  __device__ float weighted(float normed, float w) const {
    return multiply(normed, add(w, weight_shift));
  }

  // The slow path, for elements above about 1e19, or all below 1e-15 with a tiny eps. Their squares
  // leave float32's range, which would turn a well-defined row into zeros or infinities.
  __device__ void write_in_float64(i64 columns) const {
    team::sync();  // with kAdd, other members wrote x
    double squares = 0;
#pragma unroll 1
    for (i64 at = team::rank(); at < columns; at += team::size()) {
      const double value = convert<double>(x[at]);
      squares += value * value;
    }
    const double factor = rsqrt(team::sum(squares) / double(columns) + convert<double>(eps));
#pragma unroll 1
    for (i64 at = team::rank(); at < columns; at += team::size()) {
      out[at] = finished(convert<float>(convert<double>(x[at]) * factor), at);
    }
  }
};

// For rows of whole, aligned vectors: each member holds kVectors of them in registers, so the row
// is read once. The scalars come first to share x's line of the constant cache, which is fetched
// before the wait: in a line of their own, they would miss between the sum and the stores.
template <class T, class W, bool kAdd, int kVectors>
__global__ void __launch_bounds__(team::kMaxThreads)
    rms_norm_held(float eps, float weight_shift, bool cast_before_weight, const W* weight,
                  Rows<const T> x, Rows<const T> residual, Rows<T> out, Rows<T> summed) {
  constexpr int N = kPerVector<T>;
  const i64 index = team::index();
  const int width = index < x.count ? x.columns.value : 0;
  const T* const x_row = x.row(index);
  const T* const residual_row = residual.row(index);
  T* const summed_row = summed.row(index);
  const Row<T, W> row{kAdd ? summed_row : x_row, weight, out.row(index), width, eps, weight_shift,
                      cast_before_weight};
  const auto for_each_vector = [&](auto body) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int at = (team::rank() + v * team::size()) * N;
      if (at < width) body(v, at);
    }
  };

  // The first blocks may have a while to wait. For the rest, prefetching would only add requests.
  if (blockIdx.x * gridDim.y < 256) {
    team::prefetch(x_row, width);
    if (kAdd) team::prefetch(residual_row, width);
    if (weight && index == 0) team::prefetch(weight, width);
  }
  await_earlier_kernels();

  // Each loop issues all its loads before anything waits for one.
  Vector<T> values[kVectors] = {};
  for_each_vector([&](int v, int at) { values[v] = load(x_row + at); });
  if (kAdd) {
    Vector<T> residuals[kVectors];
    for_each_vector([&](int v, int at) { residuals[v] = load(residual_row + at); });
    for_each_vector([&](int v, int at) {
      values[v] = values[v] + residuals[v];
      store(summed_row + at, values[v]);
    });
  }
  Vector<W, N> weights[kVectors] = {};
  if (weight) for_each_vector([&](int v, int at) { weights[v] = load<W, N>(weight + at); });

  float squares = 0;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) squares += sum_of_squares(for_squaring(values[v]));

  row.normalize(squares, [&](float factor) {
    for_each_vector(
        [&](int v, int at) { store(row.out + at, row.scaled(values[v], factor, weights[v])); });
  });
}

// For any width and alignment. The row is read again for each pass, normally from cache, so each
// pass can cut it into vectors where it needs to: the sum from the row's first element, and the
// stores at their own array's boundaries.
template <class T, class W, bool kAdd, class Index>
__global__ void __launch_bounds__(team::kMaxThreads)
    rms_norm_streamed(float eps, float weight_shift, bool cast_before_weight, const W* weight,
                      Rows<const T> x, Rows<const T> residual, Rows<T> out, Rows<T> summed) {
  constexpr int N = kPerVector<T>;
  constexpr int kRun = 8;  // at least the largest kVectors
  const i64 index = team::index();
  const Index width = index < x.count ? x.columns.value : 0;
  const T* const x_row = x.row(index);
  const T* const residual_row = residual.row(index);
  T* const summed_row = summed.row(index);
  const Row<T, W> row{kAdd ? summed_row : x_row, weight, out.row(index), width, eps, weight_shift,
                      cast_before_weight};

  // The loops below wait for each vector in turn, so this is what keeps memory busy.
  team::prefetch(x_row, width);
  if (kAdd) team::prefetch(residual_row, width);
  await_earlier_kernels();

  if (kAdd) {
    const int start = -phase(summed_row);
    const RowReader values(x_row, start), residuals(residual_row, start);
    write_row(
        summed_row, width, [&](Index at) { return values(at) + residuals(at); },
        [&](Index at) {
          return convert<T>(add(convert<float>(x_row[at]), convert<float>(residual_row[at])));
        });
    team::sync();
  }

  // Short runs are summed in float32, as rms_norm_held sums its only one. Adding the runs up in
  // float64 keeps the error from growing with the width.
  double squares = 0;
  const RowReader vectors(row.x, 0);
  const int step = team::size() * N;
  for (Index at = team::rank() * N; at < width;) {
    float run = 0;
#pragma unroll 1
    for (const Index end = min(at + kRun * step, width); at < end; at += step) {
      run += sum_of_squares(vectors.clipped(at, width));
    }
    squares += run;
  }

  row.normalize(squares, [&](float factor) {
    const int start = -phase(row.out);
    const RowReader values(row.x, start);
    const RowReader<W, N> weights(weight, start);
    write_row(
        row.out, width,
        [&](Index at) {
          return row.scaled(values(at), factor, weight ? weights(at) : Vector<W, N>{});
        },
        [&](Index at) { return row.finished(multiply(convert<float>(row.x[at]), factor), at); });
  });
}
