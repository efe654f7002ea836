// A team's row, for kernels that reduce a row and then write it, at any width and alignment.
//
// Member r takes vectors r, r + size, and so on, counted from the row's first element wherever that
// lies in memory, and the host sizes the team from the width alone. So sums have the same order,
// and a row has the same bits, in any batch, at any address, and in any of three forms:
//
//   Held<kVectors>   whole, aligned vectors, of which each member keeps so many in registers
//   Streamed<Index>  any row. Each pass reads it again, normally from cache.
//   Staged           narrow rows that lie end to end. A warp moves its rows through shared memory
//                    as one range, so that its accesses to global memory are whole vectors.
//
// Each TeamRow<T, Out, Form> has these members, in the order of their use:
//
//   prefetch(row)                asks L2 for x's row or a residual's, where the form gains by that
//   load()                       after await_earlier_kernels()
//   load_sum(residual, summed)   or this: writes x + residual to `summed`, which then stands for x
//   parameter<kEarly>(row)       a Parameter. With kEarly, a held row loads it at once.
//   for_each_vector(fill, body)  calls body(vector) in order. Columns past the end hold `fill`.
//   write(result)                stores each Vector<Out, N> that result(vector, place) gives. A
//                                place tells a Parameter which columns the vector has.
#pragma once

#include "common/rows.cuh"
#include "common/staging.cuh"

template <int kVectors>
struct Held {};
template <class Index>
struct Streamed {};
struct Staged {};

template <class T, class Out, class Form>
class TeamRow;

// The place of a single element, which is passed as a vector of its copies.
struct OneColumn {
  i64 column;
};

// Reads a weight or a bias at the places that write() gives. A null row reads as zeros.
template <class W, int N, class Read>
struct Parameter {
  const W* row;
  Read read;

  template <class Place>
  __device__ Vector<W, N> operator()(Place place) const {
    if constexpr (kSame<Place, OneColumn>) {
      return Vector<W, N>::filled(row ? convert<float>(row[place.column]) : 0);
    } else {
      return row ? read(place) : Vector<W, N>{};
    }
  }
};

template <class T>
__device__ Vector<T> operator+(const Vector<T>& a, const Vector<T>& b) {
  return Vector<T>::of([&](int i) { return add(a[i], b[i]); });
}

// What the forms share.
template <class T, class Out, class Index>
struct RowInMemory {
  static constexpr int N = kPerVector<T>;

  const T* x;
  Out* out;
  Index width;  // 0 for a team past the last row: it stays, to take part in its warp's shuffles

  __device__ RowInMemory(const Rows<const T>& xs, const Rows<Out>& outs)
      : x(xs.row(team::index())),
        out(outs.row(team::index())),
        width(team::index() < xs.count ? xs.columns.value : 0) {}

  // Calls body(first column) for each of the member's vectors, in a loop that is not unrolled.
  template <class Body>
  __device__ void for_each_start(Body body) const {
#pragma unroll 1
    for (Index at = team::rank() * N; at < width; at += team::size() * N) body(at);
  }

  template <class W, class Read>
  __device__ static Parameter<W, N, Read> parameter_of(const W* row, Read read) {
    return {row, read};
  }
};

// A place is a vector's number among the member's.
template <class T, class Out, int kVectors>
class TeamRow<T, Out, Held<kVectors>> : public RowInMemory<T, Out, int> {
 public:
  using TeamRow::RowInMemory::RowInMemory, TeamRow::RowInMemory::N;

  // The first blocks may have a while to wait. For the rest, prefetching would only add requests.
  __device__ void prefetch(const T* row) const {
    if (blockIdx.x * gridDim.y < 256) team::prefetch(row, this->width);
  }

  // Each loop issues all its loads before anything waits for one.
  __device__ void load() {
    for_each_held([&](int v) { vectors_[v] = ::load(this->x + start(v)); });
  }

  __device__ void load_sum(const T* residual, T* summed) {
    load();
    Vector<T> residuals[kVectors];
    for_each_held([&](int v) { residuals[v] = ::load(residual + start(v)); });
    for_each_held([&](int v) {
      vectors_[v] = vectors_[v] + residuals[v];
      store(summed + start(v), vectors_[v]);
    });
    this->x = summed;
  }

  template <bool kEarly = false, class W>
  __device__ auto parameter(const W* row) const {
    const auto read = [=](int v) { return ::load<W, N>(row + start(v)); };
    Vector<W, N> early[kVectors] = {};
    if (kEarly && row) for_each_held([&](int v) { early[v] = read(v); });
    return this->parameter_of(row, [=](int v) { return kEarly ? early[v] : read(v); });
  }

  template <class Body>
  __device__ void for_each_vector(float, Body body) const {
    for_each_held([&](int v) { body(vectors_[v]); });
  }

  template <class Result>
  __device__ void write(Result result) const {
    for_each_held([&](int v) { store(this->out + start(v), result(vectors_[v], v)); });
  }

 private:
  __device__ static int start(int v) { return (team::rank() + v * team::size()) * N; }

  template <class Body>
  __device__ void for_each_held(Body body) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (start(v) < this->width) body(v);
    }
  }

  Vector<T> vectors_[kVectors];
};

// Each pass cuts the row into vectors where it needs to: a reduction from the row's first element,
// and the stores at their own array's boundaries. A place is a first column, or a OneColumn.
template <class T, class Out, class Index>
class TeamRow<T, Out, Streamed<Index>> : public RowInMemory<T, Out, Index> {
 public:
  using TeamRow::RowInMemory::RowInMemory, TeamRow::RowInMemory::N;

  // The passes wait for each vector in turn, so this is what keeps memory busy.
  __device__ void prefetch(const T* row) const { team::prefetch(row, this->width); }

  __device__ void load() {}

  __device__ void load_sum(const T* residual, T* summed) {
    const auto residuals = parameter_for(summed, residual);
    write_to(summed, [&](const Vector<T>& x, auto place) { return x + residuals(place); });
    this->x = summed;
    team::sync();
  }

  template <bool kEarly = false, class W>
  __device__ auto parameter(const W* row) const {
    return parameter_for(this->out, row);
  }

  template <class Body>
  __device__ void for_each_vector(float fill, Body body) const {
    const RowReader reader(this->x, 0);
    this->for_each_start(
        [&](Index at) { body(reader.clipped(at, this->width, convert<T>(fill))); });
  }

  template <class Result>
  __device__ void write(Result result) const {
    write_to(this->out, result);
  }

 private:
  template <class To, class W>
  __device__ auto parameter_for(const To* target, const W* row) const {
    const RowReader<W, N> reader(row, sector_start(target));
    return this->parameter_of(row, [=](Index at) { return reader.shifted(at); });
  }

  template <class To, class Result>
  __device__ void write_to(To* target, Result result) const {
    const RowReader reader(this->x, sector_start(target));
    write_row(
        target, this->width, [&](Index at) { return result(reader(at), at); },
        [&](Index at) {
          const auto copies = Vector<T>::filled(convert<float>(this->x[at]));
          return convert<To>(result(copies, OneColumn{at})[0]);
        });
  }
};

// A team is at most a warp. Each warp has two buffers in dynamic shared memory, or three for a sum.
// A place is a first column.
template <class T, class Out>
class TeamRow<T, Out, Staged> : public RowInMemory<T, Out, int> {
 public:
  using TeamRow::RowInMemory::N;

  __device__ TeamRow(const Rows<const T>& xs, const Rows<Out>& outs)
      : TeamRow::RowInMemory(xs, outs) {
    extern __shared__ __align__(16) u8 shared[];
    const int log2_teams = __clz(blockDim.x) - __clz(kWarpSize), teams = 1 << log2_teams;
    const int columns = xs.columns.value, earlier_teams = threadIdx.y & (teams - 1);
    const i64 rows_left = xs.count - (team::index() - earlier_teams);
    before_ = earlier_teams * columns;
    in_warp_ = int(max(min(rows_left, i64(teams)), i64(0))) * columns;

    const int bytes = teams * columns * int(max(sizeof(T), sizeof(Out)));
    const int buffer_bytes = ((bytes + kVectorBytes - 1) & -kVectorBytes) + kStagingSlackBytes;
    buffers_ = shared + (threadIdx.y >> log2_teams) * buffer_bytes;
    buffer_stride_ = (blockDim.y >> log2_teams) * buffer_bytes;
  }

  __device__ void prefetch(const T*) const {}

  __device__ void load() {
    const auto x = range<T>(this->x, kInput);
    x.start_fetch(), x.finish_fetch();
    staged_ = x.in_shared() + before_;
  }

  __device__ void load_sum(const T* residual, T* summed) {
    const auto residuals = range<T>(residual, kOutput);
    residuals.start_fetch(), load(), residuals.finish_fetch();
    const RowReader reader(residuals.in_shared() + before_, 0);
    const auto sums = range<T>(summed, kSum);
    write_to(sums, [&](const Vector<T>& x, int at) { return x + reader(at); });
    this->x = summed, staged_ = sums.in_shared() + before_;
  }

  template <bool kEarly = false, class W>
  __device__ auto parameter(const W* row) const {
    return this->parameter_of(row, [reader = RowReader<W, N>(row, 0), width = this->width](int at) {
      return reader.clipped(at, width);
    });
  }

  template <class Body>
  __device__ void for_each_vector(float fill, Body body) const {
    const RowReader reader(staged_, 0);
    this->for_each_start([&](int at) {
      Vector<T> vector = reader(at);
      if (this->width - at < N) vector = vector.padded(this->width - at, Vector<T>::filled(fill));
      body(vector);
    });
  }

  template <class Result>
  __device__ void write(Result result) const {
    write_to(range<Out>(this->out, kOutput), result);
  }

 private:
  enum Buffer { kInput, kOutput, kSum };  // a residual borrows kOutput

  template <class U, class Global>
  __device__ StagedRange<U, Global> range(Global* own_row, Buffer buffer) const {
    return {own_row - before_, in_warp_, buffers_ + buffer * buffer_stride_};
  }

  template <class To, class Result>
  __device__ void write_to(const StagedRange<To>& target, Result result) const {
    const RowReader reader(staged_, 0);
    this->for_each_start([&](int at) {
      store_unaligned(target.in_shared() + before_ + at, result(reader(at), at), this->width - at);
    });
    target.flush();
  }

  int before_, in_warp_;  // the elements of the warp's earlier rows, and of all its rows
  u8* buffers_;
  int buffer_stride_;
  const T* staged_;
};
