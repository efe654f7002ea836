// softmax(q K^T * scale) V for prefill without tensor cores: any GPU and dtype, in plain float32.
//
// It is a flash kernel whose two products are register-tiled, as in an SGEMM. K and V pass through
// shared memory one panel at a time, of 64 keys and 64 columns. A thread has a few rows, and of
// those 8 of a panel's keys, and then 8 of its columns. Between the products, the weights go
// through shared memory too, since a thread needs all of its rows'.
#include "attention/partial.cuh"

constexpr int kThreads = 128;
constexpr int kSide = 64;                            // a panel's keys, and its columns
constexpr int kRowVectors = kSide / 4;               // a row's vectors, of four floats each
constexpr int kTeam = 8, kTeams = kThreads / kTeam;  // a team is the lanes that share rows
constexpr int kPerThread = kSide / kTeam;            // a thread's keys or columns of a panel

// Rows of 64 floats, swizzled so that 8 rows of one column lie in different banks.
struct Panel {
  static constexpr u32 kRowBytes = kSide * sizeof(float);
  u8* start;

  // A vector of row `row + skip`. `skip` is a multiple of 8, and so leaves the swizzle as it is.
  __device__ Vector<float>& at(u32 row, u32 skip, u32 vector) const {
    const u32 offset = (row * kRowBytes + row % 8 * kVectorBytes) ^ vector * kVectorBytes;
    return *reinterpret_cast<Vector<float>*>(start + offset + skip * kRowBytes);
  }
};

template <class T, int kWidth>
struct Thread {
  static constexpr int kPanels = kWidth / kSide, kRows = kWidth <= 128 ? 4 : 2;
  static constexpr int kJobRows = kTeams * kRows;

  const Problem& problem;
  const Arrays<T>& arrays;
  const Job& job;
  bool dense;  // whether K and V are whole, aligned vectors, and not in pages
  u8* shared;
  Panel cached{shared}, weights{shared + kSide * Panel::kRowBytes};

  // A 16-byte load from shared memory takes half the cycles if lanes 1 or 2 apart share addresses.
  // So bit 0 of a lane's number is part of its team's, and bit 1 of its rank in the team.
  int team = threadIdx.x / 16 * 2 + threadIdx.x % 2, rank = threadIdx.x / 2 % kTeam;
  using Team = RowLanes<2, kTeam>;

  float row_max[kRows];
  CompensatedSum row_sum[kRows], acc[kPanels][kRows][kPerThread];

  __device__ int row(int r) const { return team + kTeams * r; }
  __device__ Panel queries(int panel) const {
    return {weights.start + (1 + panel) * kJobRows * Panel::kRowBytes};
  }

  // Fills kCount rows of a panel from the columns `first` and on of head_of(row), an element at a
  // time. A null head gives zeros, as do columns from `width` on.
  template <int kCount, class Head>
  __device__ static void gather(Panel panel, int first, int width, Head head_of) {
    const u32 top = threadIdx.x / kTeam, left = threadIdx.x % kTeam;
#pragma unroll 1
    for (int row = 0; row < kCount; row += kTeams) {
      const T* const head = head_of(top + row);
#pragma unroll
      for (int vector = 0; vector < kRowVectors; vector += kTeam) {
        const int column = first + 4 * (left + vector), count = head ? width - column : 0;
        panel.at(top, row, left + vector) = Vector<float>::of(
            [&](int i) { return i < count ? convert<float>(head[column + i]) : 0; });
      }
    }
  }

  // gather() for `count` keys that lie `stride` apart, four elements at a time.
  __device__ void copy(const T* heads, i64 stride, int count, int first, int width) const {
    const int top = threadIdx.x / kRowVectors, vector = threadIdx.x % kRowVectors,
              column = first + 4 * vector;
    const T* from = heads + top * stride + column;
    count = column < width ? count - top : 0;
#pragma unroll
    for (int row = 0; row < kSide; row += 8, from += 8 * stride) {
      Vector<float>& to = cached.at(top, row, vector);
      if constexpr (kSame<T, float> && !AsyncCopy::kThroughRegisters) {
        AsyncCopy{}.start(true, shared_address(&to), from, row < count);
      } else {
        const auto loaded = row < count ? load<T, 4>(from) : Vector<T, 4>{};
        to = Vector<float>::of([&](int i) { return loaded[i]; });
      }
    }
    cp_async_wait_all();
  }

  __device__ void fetch(Cache cache, int first_key, int panel, int width) const {
    __syncthreads();  // all have done with the last panel
    if (dense) {
      const Heads<const T>& heads = cache == kKeyCache ? arrays.k : arrays.v;
      copy(heads.at(job.batch, first_key, job.kv_head), heads.token_stride,
           job.keys.end - first_key, panel * kSide, width);
    } else {
      gather<kSide>(cached, panel * kSide, width, [&](int i) {
        return arrays.template cached_or_null<true>(cache, problem.pages, job, first_key + i);
      });
    }
    __syncthreads();
  }

  __device__ void multiply_qk(int panel, float (&scores)[kRows][kPerThread]) const {
    const int vectors = min((problem.width - panel * kSide + 3) / 4, kRowVectors);
#pragma unroll 2
    for (int vector = 0; vector < vectors; ++vector) {
      Vector<float> of_q[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) of_q[r] = queries(panel).at(team, kTeams * r, vector);
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        const Vector<float> of_k = cached.at(rank, kTeam * i, vector);
#pragma unroll
        for (int j = 0; j < 4 * kRows; ++j) {
          scores[j % kRows][i] += of_q[j % kRows][j / kRows] * of_k[j / kRows];
        }
      }
    }
  }

  // Makes weights of a row's scores, and leaves them in shared memory.
  __device__ void exponentiate(int r, int first_key, float (&scores)[kPerThread]) {
    const bool at_edge = !job.unmasked.covers({first_key, first_key + kSide});
    const RowScores<kPerThread, 1, kTeam, 1> of_row{scores, first_key + rank};
    problem.mask_scores<T, true>(job, job.rows.first + row(r), at_edge, of_row);
    float peak = kNoScore;
#pragma unroll
    for (const float score : scores) peak = fmaxf(peak, score);
    peak = Team::max(peak);
    if (const float correction = update_max(row_max[r], peak, problem.scale); correction != 1) {
      row_sum[r] *= correction;
#pragma unroll
      for (int i = 0; i < kPanels * kPerThread; ++i)
        acc[i / kPerThread][r][i % kPerThread] *= correction;
    }
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const float weight = weight_of<T>(scores[i], row_max[r], problem.scale);
      weights.at(team, kTeams * r, (rank + kTeam * i) / 4).words[rank % 4] =
          __float_as_uint(weight);
      row_sum[r].low += weight;
    }
    row_sum[r].carry();
  }

  // The thread's columns of a panel are two vectors, half a row apart.
  __device__ void multiply_pv(CompensatedSum (&sums)[kRows][kPerThread]) const {
#pragma unroll 1
    for (int first = 0; first < kSide; first += 8) {
      Vector<float> of_p[kRows];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
#pragma unroll
        for (int r = 0; r < kRows && i % 4 == 0; ++r) {
          of_p[r] = weights.at(team, kTeams * r, (first + i) / 4);
        }
        const Vector<float>* const left = &cached.at(i, first, rank);
        const Vector<float> of_v[] = {left[0], left[kTeam]};
#pragma unroll
        for (int j = 0; j < kRows * kPerThread; ++j) {
          sums[j / kPerThread][j % kPerThread].low +=
              of_p[j / kPerThread][i % 4] * of_v[j % kPerThread / 4][j % 4];
        }
      }
    }
#pragma unroll
    for (int j = 0; j < kRows * kPerThread; ++j) sums[j / kPerThread][j % kPerThread].carry();
  }

  // Neighbours in a team swap vectors, so that each has 8 adjacent columns.
  __device__ void epilogue(int r) const {
    const float sum = Team::sum(row_sum[r].high);
    const int own_row = job.rows.first + row(r), odd = rank % 2;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      Partial partial{{}, row_max[r], sum + job.poison};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float left = acc[panel][r][i].high, right = acc[panel][r][i + 4].high;
        const float other = __shfl_xor_sync(kWholeWarp, odd ? left : right, 2);
        partial.acc[i] = odd ? other : left, partial.acc[i + 4] = odd ? right : other;
      }
      const int column = panel * kSide + odd * kSide / 2 + rank / 2 * kPartialColumns;
      if (!job.rows.has(own_row)) continue;
      partial.write<false>(problem, arrays, problem.query(job, own_row), column, blockIdx.y);
    }
  }

  __device__ void run() {
    for (int panel = 0; panel * kSide < problem.width; ++panel) {
      gather<kJobRows>(queries(panel), panel * kSide, problem.width,
                       [&](int i) { return arrays.query(problem.query(job, job.rows.first + i)); });
    }
#pragma unroll
    for (float& each : row_max) each = kNoScore;

#pragma unroll 1
    for (int first = job.keys.first; first < job.keys.end; first += kSide) {
      float scores[kRows][kPerThread] = {};
#pragma unroll 1
      for (int panel = 0; panel < kPanels && panel * kSide < problem.width; ++panel) {
        fetch(kKeyCache, first, panel, problem.width);
        multiply_qk(panel, scores);
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) exponentiate(r, first, scores[r]);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        if (panel * kSide >= problem.value_width) break;
        fetch(kValueCache, first, panel, problem.value_width);
        multiply_pv(acc[panel]);
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) epilogue(r);
  }
};

// Shared memory has a panel of K or V, one of weights, and then those of q.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, 2)
    attention_ffma(const __grid_constant__ Problem problem,
                   const __grid_constant__ Arrays<T> arrays, bool dense) {
  extern __shared__ __align__(kVectorBytes) u8 shared[];
  await_earlier_kernels();
  const Job job = problem.job<kSide>(blockIdx.x);
  if (!job.rows.empty()) Thread<T, kWidth>{problem, arrays, job, dense, shared}.run();
}
