// The rows of a table that `ids` name. An id outside the table gives a row of NaN.
#include "common/heads.cuh"
#include "common/vector.cuh"
#include "formats/all.cuh"
#include "ptx/dependent_launch.cuh"

constexpr int kThreads = 256;

// A plain table, with the members of formats/format.cuh that look_up() uses.
template <class T>
struct Plain {
  const Rows<const T>& rows;

  __device__ float value(i64 index) const { return convert<float>(*rows.element(index)); }

  template <int N>
  __device__ Vector<T, N> fetch(i64 first) const {
    return load<T, N>(rows.element(first));
  }

  __device__ auto decoder() const {
    return [](const auto& vector, int i) { return vector[i]; };
  }
};

// A block writes a tile of `out`. If `vectored`, its rows are whole, aligned vectors, each of which
// the table can fetch at once.
template <class T, class Table>
__device__ void look_up(const Table& table, u64 table_rows, const Indexes& ids, const Rows<T>& out,
                        bool vectored) {
  constexpr int N = kPerVector<T>;
  const i64 tile = i64(blockIdx.x) * kThreads * N, end = min(tile + kThreads * N, out.size());
  const i64 width = out.columns.value;
  await_earlier_kernels();

  if (vectored) {
    // Decoding takes every thread, so one with nothing to fetch fetches some other vector.
    const i64 own = tile + threadIdx.x * N, first = min(own, end - N);
    const i64 row = first / out.columns, column = first - row * width;
    const u64 id = ids(0, row);
    const auto group = table.template fetch<N>(id < table_rows ? id * width + column : 0);
    const auto decode = table.decoder();
    auto vector = Vector<T>::of([&](int i) { return decode(group, i); });
    if (id >= table_rows) vector = Vector<T>::filled(not_a_number());
    if (own < end) store(out.row(row) + column, vector);
    return;
  }

#pragma unroll 1
  for (i64 index = tile + threadIdx.x; index < end; index += kThreads) {
    const i64 row = index / out.columns, column = index - row * width;
    const u64 id = ids(0, row);
    const float value = id < table_rows ? table.value(id * width + column) : not_a_number();
    out.row(row)[column] = convert<T>(value);
  }
}

template <class T, class From>
__global__ void __launch_bounds__(kThreads)
    embedding(Rows<const From> table, Indexes ids, Rows<T> out, bool vectored) {
  look_up(Plain<From>{table}, table.count, ids, out, vectored);
}

template <class T, class Weight>
__global__ void __launch_bounds__(kThreads)
    quantized_embedding(Weight weight, i64 table_rows, Indexes ids, Rows<T> out, bool vectored) {
  look_up(weight, table_rows, ids, out, vectored);
}
