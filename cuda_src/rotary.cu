// Turns each pair (a, b) of a head into (a cos - b sin, b cos + a sin), by its token's position.
// With a cache, the same launch turns the heads of k into it, and copies those of v. A position may
// have several axes, such as a patch's row and column, and each pair then follows one of them.
//
// A thread moves two runs of one head: vectors if every array allows, or else single elements.
// Products and sums are rounded one by one, so both ways give NumPy's bits.
//
// With kNormed, the heads of q and k may be RMS-normalised first. A head then has a team within one
// warp, whose size depends only on its width, and whose threads take its pairs of runs in turn.
#include "common/heads.cuh"
#include "common/rms.cuh"
#include "common/team.cuh"
#include "ptx/dependent_launch.cuh"

constexpr int kThreads = 256;

// The blocks that must fit a multiprocessor, to keep memory busy. sm_75 has room for only four.
#if __CUDA_ARCH__ >= 800
constexpr int kResident = 5;
#else
constexpr int kResident = 4;
#endif

// A norm takes more registers, and so do several axes.
template <bool kNormed, bool kAxes>
constexpr int kLeastBlocks = kNormed ? 3 : (kAxes ? 4 : kResident);

// From cukern/ops/rotary.py.
struct Rotation {
  Divisor per_head, heads, tokens;  // threads; and the heads of q, k and v together
  i64 threads;
  i64 slots;      // of a sequence
  int run_pairs;  // of a head
  int q_heads, kv_heads, width, value_width, pairs;
  Pages pages;
};

// (batch, tokens, axes), and the axis that each pair follows.
struct Positions {
  Indexes of_sequence;  // the first sequence's, by token and axis
  i64 batch_stride;     // in bytes
  int axes;
  u32 axis_of_pairs[16];  // two bits each

  __device__ i64 operator()(i64 batch, i64 token, int axis) const {
    Indexes own = of_sequence;
    own.data = static_cast<const u8*>(own.data) + batch * batch_stride;
    return own(token, axis);
  }
};

// Where a token finds its angles in a table of cosines or sines. Without kAxes, it has one axis.
template <bool kAxes>
struct TokenAngles {
  const Positions& positions;
  i64 batch, token;
  i64 position;  // on the first axis

  template <class W>
  __device__ W of_pair(const Rows<const W>& table, int pair) const {
    return row(table, axes_from(pair))[pair];
  }

  // The table's entries for N pairs. `first` is a multiple of N.
  template <int N, class W>
  __device__ Vector<W, N> of_pairs(const Rows<const W>& table, int first) const {
    const u32 axes = axes_from(first);
    // The XOR compares each pair's two-bit axis with the next pair's.
    const bool on_one_axis = (axes ^ axes >> 2) % (1 << 2 * (N - 1)) == 0;
    if (on_one_axis) return load<W, N>(row(table, axes) + first);
    return Vector<W, N>::of([&](int i) { return row(table, axes >> 2 * i)[first + i]; });
  }

 private:
  // The axes of this pair and the next ones, from the lowest bits up.
  __device__ u32 axes_from(u32 pair) const {
    return kAxes && positions.axes > 1 ? positions.axis_of_pairs[pair / 16] >> pair % 16 * 2 : 0;
  }

  template <class W>
  __device__ const W* row(const Rows<const W>& table, u32 axes) const {
    return table.data + (axes % 4 ? positions(batch, token, axes % 4) : position) * table.stride;
  }
};

struct Point {
  float a, b;

  __device__ Point turned(float cos, float sin) const {
    return {subtract(multiply(a, cos), multiply(b, sin)), add(multiply(b, cos), multiply(a, sin))};
  }
};

// The runs of one thread, which start at the columns `first` and `second`.
template <class T, bool kVectors>
struct Runs {
  Vector<T> runs[2];

  __device__ void read(int i, const T* from) { runs[i] = load(from); }
  __device__ void write(int i, T* to) const { store(to, runs[i]); }

  __device__ void fill(T value) {
    runs[0] = runs[1] = Vector<T>::of([&](int) { return value; });
  }

  template <bool kInterleaved, bool kAxes, class W>
  __device__ void turn(TokenAngles<kAxes> own, const Rows<const W>& cos, const Rows<const W>& sin,
                       int first, int second) {
    constexpr int N = kPerVector<T>;
    const auto angles = [&](const Rows<const W>& table) {
      if (!kInterleaved) return own.template of_pairs<N>(table, first);
      const auto low = own.template of_pairs<N / 2>(table, first / 2);
      const auto high = own.template of_pairs<N / 2>(table, second / 2);
      Vector<W, N> both;
#pragma unroll
      for (int w = 0; w < low.kWords; ++w) {
        both.words[w] = low.words[w], both.words[w + low.kWords] = high.words[w];
      }
      return both;
    };
    const auto c = angles(cos), s = angles(sin);
    float turned[2 * N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int a = kInterleaved ? 2 * i : i, b = a + (kInterleaved ? 1 : N);
      const Point point = Point{runs[a / N][a % N], runs[b / N][b % N]}.turned(c[i], s[i]);
      turned[a] = point.a, turned[b] = point.b;
    }
    runs[0] = Vector<T>::of([&](int i) { return turned[i]; });
    runs[1] = Vector<T>::of([&](int i) { return turned[N + i]; });
  }
};

template <class T>
struct Runs<T, false> {
  T runs[2];

  __device__ void read(int i, const T* from) { runs[i] = *from; }
  __device__ void write(int i, T* to) const { *to = runs[i]; }
  __device__ void fill(T value) { runs[0] = runs[1] = value; }

  template <bool kInterleaved, bool kAxes, class W>
  __device__ void turn(TokenAngles<kAxes> own, const Rows<const W>& cos, const Rows<const W>& sin,
                       int first, int) {
    const int pair = kInterleaved ? first / 2 : first;
    const auto [a, b] = Point{convert<float>(runs[0]), convert<float>(runs[1])}.turned(
        convert<float>(own.of_pair(cos, pair)), convert<float>(own.of_pair(sin, pair)));
    runs[0] = convert<T>(a), runs[1] = convert<T>(b);
  }
};

// Where a thread's two runs start in a head. The first threads of a head take the turned columns,
// and the others the rest. In either part, a thread's runs lie half the part apart, so that a
// warp's accesses are adjacent.
template <int kRun, bool kInterleaved>
struct RunColumns {
  int first, second;
  bool turned;

  __device__ RunColumns(const Rotation& rotation, int run_pair) {
    const int at = run_pair * kRun, pairs = rotation.pairs;
    turned = at < pairs;
    first = turned ? at : at + pairs;
    second = at + (turned ? pairs : rotation.run_pairs * kRun);
    if (kInterleaved && kRun == 1) first = 2 * at, second = first + 1;
  }
};

// Without `slots`, a token's position is its slot.
template <class T, class W, bool kInterleaved, bool kVectors, bool kNormed, bool kAxes>
__global__ void __launch_bounds__(kThreads, kLeastBlocks<kNormed, kAxes>)
    rotary(Rotation rotation, const __grid_constant__ Positions positions, Indexes slots,
           Rows<const W> cos, Rows<const W> sin, Heads<const T> q, Heads<const T> k,
           Heads<const T> v, Heads<T> out, Heads<T> k_cache, Heads<T> v_cache, RmsNorm<T> q_norm,
           RmsNorm<T> k_norm) {
  using Columns = RunColumns<kVectors ? kPerVector<T> : 1, kInterleaved>;
  const i64 index = i64(blockIdx.x) * kThreads + threadIdx.x;
  const bool exists = index < rotation.threads;
  if (!exists && !kNormed) return;  // a team's shuffles need the whole warp
  const i64 row = (exists ? index : 0) / rotation.per_head, item = row / rotation.heads;
  const i64 batch = item / rotation.tokens, token = item % rotation.tokens;

  int head = row % rotation.heads;
  const bool cached = head >= rotation.q_heads;
  if (cached) head -= rotation.q_heads;
  const bool of_v = cached && head >= rotation.kv_heads;
  if (of_v) head -= rotation.kv_heads;
  const T* const from = (of_v ? v : cached ? k : q).at(batch, token, head);
  T* to = (of_v ? v_cache : cached ? k_cache : out).at(batch, cached ? 0 : token, head);
  const int width = of_v ? rotation.value_width : rotation.width;

  const int member = index % rotation.per_head, members = rotation.per_head.value;
  const RmsNorm<T> norm = cached ? k_norm : q_norm;
  const bool normed = kNormed && exists && norm.enabled && !of_v;
  const Columns own(rotation, member);
  if (own.first >= width && !kNormed) return;
  if (normed) norm.weight.prefetch(width, member, members);
  await_earlier_kernels();

  const i64 position = positions(batch, token, 0);
  i64 slot = slots.data ? slots(batch, token) : position;
  Runs<T, kVectors> runs;
  const auto read = [&](Columns columns) {
    runs.read(0, from + columns.first);
    if (columns.second < width) runs.read(1, from + columns.second);
  };
  float squares = 0;
  if (normed) squares = share_of_squares(from, width, member, members);
  if (!kNormed) read(own);

  bool known = u64(position) < u64(cos.count) && u64(slot) < u64(rotation.slots);
  bool negative = position < 0 || slot < 0;
#pragma unroll 1
  for (int axis = 1; kAxes && axis < positions.axes; ++axis) {
    const i64 other = positions(batch, token, axis);
    known &= u64(other) < u64(cos.count), negative |= other < 0;
  }
  if (const Pages& pages = rotation.pages; pages.table.data && known) {
    const u64 page = pages.page(batch, slot);
    known = pages.has(page), slot = int(slot) % pages.size;
    if (cached && known) {
      to += (i64(page) - batch) * (of_v ? v_cache.batch_stride : k_cache.batch_stride);
    }
  }

  const auto turn_and_write = [&](Columns columns) {
    if (!known) {
      if (cached) return;
      runs.fill(negative ? padding<T>() : convert<T>(not_a_number()));
    } else if (columns.turned && !of_v) {
      runs.template turn<kInterleaved>(TokenAngles<kAxes>{positions, batch, token, position}, cos,
                                       sin, columns.first, columns.second);
    }
    const i64 slot_stride = of_v ? v_cache.token_stride : k_cache.token_stride;
    T* const target = cached ? to + slot * slot_stride : to;
    runs.write(0, target + columns.first);
    if (columns.second < width) runs.write(1, target + columns.second);
  };
  if constexpr (kNormed) {
    squares = warp_reduce(squares, members, Plus());
    const RowNormalizer<T> normalize(norm, from, width, normed ? squares : width);
    __syncwarp();  // `out` may be q, of which the team has now read all that it shares
#pragma unroll 1
    for (int run_pair = member; exists && run_pair < rotation.run_pairs; run_pair += members) {
      const Columns columns(rotation, run_pair);
      if (columns.first >= width) continue;
      read(columns);
      if (normed) runs.runs[0] = normalize(runs.runs[0], columns.first);
      if (normed && columns.second < width) runs.runs[1] = normalize(runs.runs[1], columns.second);
      turn_and_write(columns);
    }
  } else {
    turn_and_write(own);
  }
}
