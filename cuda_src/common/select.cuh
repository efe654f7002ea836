// Finding the largest elements of a row, for top_k and sample. A team has at least a whole warp.
#pragma once

#include "common/ragged.cuh"

// An element and its column as one integer, which is larger for a larger element, and of two equal
// ones for that in the lower column. NaN is above infinity, and -0 equals +0.
struct SortKey {
  u64 bits;

  __device__ static SortKey of(float value, int column) {
    const u32 word = __float_as_uint(value);
    const u32 order = isnan(value) ? ~0u : is_negative(value) ? -word : word | kSign;
    return {u64(order) << 32 | ~u32(column)};
  }

  __device__ int column() const { return ~u32(bits); }

  // A key below that of -infinity gives -infinity.
  __device__ float value() const {
    const u32 order = max(u32(bits >> 32), -__float_as_uint(-infinity()));
    return __uint_as_float(order & kSign ? order ^ kSign : -order);
  }

  // The lowest bit in which the keys of two unequal values of T can differ.
  template <class T>
  static constexpr int kLowestValueBit = sizeof(T) == 4 ? 32 : (kSame<T, f16> ? 45 : 48);

 private:
  static constexpr u32 kSign = 0x80000000;
};

// A member's share of its team's row: vectors rank, rank + size, and so on, counted from the row's
// first element. Each pass reads them again, from cache.
template <class T>
class RowScanner {
 public:
  static constexpr int N = kPerVector<T>;

  struct Peak {
    float value;  // NaN if any element is
    int column;   // the lowest that has it, if it is above -infinity
  };

  __device__ RowScanner(const T* row, int width) : row_(row), width_(width) {}

  // Calls visit(first column, vector), in order. Past the row's end a vector holds -infinity.
  // An aligned row has kInFlight loads in flight, for as many copies of the visit's code.
  template <int kInFlight, class Visit>
  __device__ void for_each_vector(Visit visit) const {
    const int step = team::size() * N, aligned_end = phase(row_) ? 0 : width_ & -N;
    int at = team::rank() * N;
    while (kInFlight > 1 && at < aligned_end) {
      Vector<T> vectors[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (at + i * step < aligned_end) vectors[i] = load(row_ + at + i * step);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (at < aligned_end) visit(at, vectors[i]), at += step;
      }
    }
    if (at >= width_) return;

    // Any others are loaded one step ahead of their visit.
    const RowReader reader(row_, 0);
    Vector<T> next = {};
#pragma unroll 1
    for (int visited = width_; at < width_ || visited < width_; visited = at, at += step) {
      const Vector<T> vector = next;
      if (at < width_) next = reader.clipped(at, width_, convert<T>(-infinity()));
      if (visited < width_) visit(visited, vector);
    }
  }

  __device__ Peak peak() const {
    Peak peak = {-infinity(), 0};
    Vector<T> holder = {};
    bool has_nan = false;
    for_each_vector<5>([&](int at, const Vector<T>& vector) {
      const float largest = largest_number(vector);
#pragma unroll
      for (int i = 0; i < N; ++i) has_nan |= isnan(vector[i]);
      if (largest > peak.value) peak = {largest, at}, holder = vector;
    });
    int place = 0;
#pragma unroll
    for (int i = N - 1; i >= 0; --i) place = holder[i] == peak.value ? i : place;
    return {has_nan ? not_a_number() : peak.value, peak.column + place};
  }

  // Calls visit(key) for each element that is not below `floor`. Few are expected to be.
  template <int kInFlight, class Visit>
  __device__ void for_each_from(float floor, Peak own, Visit visit) const {
    if (own.value < floor) return;
    for_each_vector<kInFlight>([&](int at, const Vector<T>& vector) {
      u32 places = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) places |= u32(!(vector[i] < floor)) << i;
#pragma unroll 1
      for (; places; places &= places - 1) {
        const int column = at + __ffs(places) - 1;
        if (column < width_) visit(SortKey::of(vector.at(column - at), column));
      }
    });
  }

 private:
  const T* row_;
  int width_;
};

// A value that at least k elements of the row reach, and in most rows not many more, from each
// member's peak. Each block ranks the peaks of groups of its lanes, and proposes a value that
// k / blocks of them reach. The least of those proposals is the result.
__device__ inline float floor_of_top(int k, float own_peak, team::Reducer& reduce) {
  constexpr int kGroupsForEach = 4;  // so that few of the largest elements share a group
  __shared__ __align__(kVectorBytes) float peaks[team::kMaxThreads];
  const int share = (k - 1) / gridDim.y + 1;
  int lanes = kWarpSize / 4, groups = blockDim.x / lanes;
  while (lanes > 1 && groups < kGroupsForEach * share) lanes /= 2, groups *= 2;
  const float group_peak = warp_reduce(fminf(own_peak, infinity()), lanes, Larger());  // not NaN
  if ((threadIdx.x & (lanes - 1)) == 0) peaks[threadIdx.x >> (__ffs(lanes) - 1)] = group_peak;
  team::sync_in_block();

  // The least peak that fewer than `share` others exceed.
  float floor = share > groups ? -infinity() : infinity();
  if (threadIdx.x < groups) {
    const float own = peaks[threadIdx.x];
    int higher = 0;
#pragma unroll 2
    for (int first = 0; first < groups; first += 4) {
      const Vector<float> four = load(peaks + first);
#pragma unroll
      for (int i = 0; i < 4; ++i) higher += four[i] > own;
    }
    if (higher < share) floor = fminf(floor, own);
  }
  return reduce(floor, infinity(), [](float own, int width) {
    return warp_reduce(own, width, [](float a, float b) { return fminf(a, b); });
  });
}

// A radix select, from the top byte down: the bits of a key that at least `k` of the team's keys
// reach. It stops once no more than `most` do, or else at the byte that has `lowest_bit`.
// for_each_key(visit) must give each member's keys.
template <class ForEachKey>
__device__ u64 radix_select(int k, int most, int lowest_bit, ForEachKey for_each_key) {
  constexpr int kDigitBits = 8, kBins = 1 << kDigitBits, kLaneBins = kBins / kWarpSize;
  struct alignas(kVectorBytes) Bins {
    int counts[kLaneBins];
  };
  struct Bucket {
    int digit, above, count;
  };
  // Other blocks may still be reading one histogram while this one clears the other.
  __shared__ Bins histograms[2][kWarpSize];
  __shared__ Bucket chosen;

  u64 prefix = 0;
  for (int shift = 64 - kDigitBits, above = 0;; shift -= kDigitBits) {
    Bins* const histogram = histograms[shift / kDigitBits % 2];
    const int lane = threadIdx.x;
    if (lane < kWarpSize) histogram[lane] = {};
    team::sync_in_block();
    for_each_key([&](SortKey key) {
      const u64 digit = (key.bits - prefix) >> shift;  // a key below the prefix wraps round
      if (digit < kBins) atomicAdd(&histogram[digit / kLaneBins].counts[digit % kLaneBins], 1);
    });
    team::sync();

    if (lane < kWarpSize) {
      Bins bins = {};
      int in_lane = 0;
#pragma unroll 2
      for (u32 block = 0; block < gridDim.y; ++block) {
        const Bins part = *team::in_block(histogram + lane, block);
#pragma unroll
        for (int i = 0; i < kLaneBins; ++i) {
          bins.counts[i] += part.counts[i], in_lane += part.counts[i];
        }
      }
      int from_lane_on = in_lane;
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const int more = __shfl_down_sync(kWholeWarp, from_lane_on, distance);
        if (lane + distance < kWarpSize) from_lane_on += more;
      }
      int higher = above + from_lane_on - in_lane;
#pragma unroll
      for (int i = kLaneBins - 1; i >= 0; higher += bins.counts[i--]) {
        const int count = bins.counts[i];
        if (higher < k && k <= higher + count) chosen = {lane * kLaneBins + i, higher, count};
      }
    }
    team::sync_in_block();

    prefix |= u64(chosen.digit) << shift;
    above = chosen.above;
    if (above + chosen.count <= most || shift <= lowest_bit) break;
  }
  team::sync();  // no block may exit while its histogram is being read
  return prefix;
}
