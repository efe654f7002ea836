// One id from each row of logits, by temperature, top-k, top-p and min-p.
//
// The draw is an exponential race, which is the Gumbel-max trick without its logarithms: each id
// has an exponential variate, from the seed and the id alone, and the id with the largest weight /
// variate wins. That takes no sort and no prefix sum. Top-p is by rejection: if the ids before the
// winner already weigh p of the total, the race is run again among only those. The variates stay
// the same, so the last winner is that of a race among just the ids that top-p keeps.
#include "common/heads.cuh"
#include "common/philox.cuh"
#include "common/select.cuh"
#include "ptx/dependent_launch.cuh"

constexpr int kNothing = -1;

// A setting's value for each row, or if that array is null, `common` for all.
template <class F>
struct Setting {
  F common;
  Indexes of_row;  // for floats, their bits

  __device__ F operator()(i64 row) const {
    if (!of_row.data) return common;
    const i64 bits = of_row(0, row);
    if constexpr (kSame<F, float>) {
      return of_row.wide ? convert<float>(__longlong_as_double(bits)) : __int_as_float(bits);
    } else {
      return bits;
    }
  }
};

// The ids that come before a place in the order of SortKey.
struct Cutoff {
  float logit;
  int id;

  __device__ bool admits(float other_logit, int other_id) const {
    return other_logit > logit || (other_logit == logit && other_id < id);
  }
};

// In (0, 1), and exact where it is small, which is where an unlikely id wins.
__device__ inline float uniform(u32 word) {
  return fminf(fmaf(float(word), 0x1p-32f, 0x1p-33f), 1 - 0x1p-24f);
}

// -log(1 - u), which is at least u. For a small u, 1 - u would lose its bits.
__device__ inline float exponential_variate(float u) {
  const float series = u * fmaf(u, fmaf(u, fmaf(u, 1 / 4.f, 1 / 3.f), 1 / 2.f), 1);
  return u < 0x1p-5f ? series : -__logf(1 - u);
}

// A row's distribution. An id's weight is its probability relative to that of the likeliest.
template <class T>
struct Distribution {
  static constexpr int N = kPerVector<T>, kPerCounter = 4;

  const RowScanner<T>& row;
  team::Reducer& reduce;
  SortKey likeliest;
  float scale;  // log2(e) / temperature

  __device__ float weight(float logit) const { return exp2f((logit - likeliest.value()) * scale); }

  // The winner among the likeliest id and those that `cutoff` admits and `min_p` keeps.
  __device__ int race(u64 seed, Cutoff cutoff, float min_p) const {
    // Starting from the likeliest id's score, few others are near enough to need their variates.
    int winner = likeliest.column();
    const Philox own(seed, winner / kPerCounter);
    u32 word = 0;
#pragma unroll
    for (int i = 0; i < kPerCounter; ++i) word = i <= winner % kPerCounter ? own.words[i] : word;
    float best = 1 / exponential_variate(uniform(word));

    row.template for_each_vector<1>([&](int at, const Vector<T>& logits) {
#pragma unroll
      for (int first = 0; first < N; first += kPerCounter) {
        float peak = logits[first];
#pragma unroll
        for (int i = 1; i < kPerCounter; ++i) peak = fmaxf(peak, logits[first + i]);
        if (peak < cutoff.logit) continue;
        const Philox random(seed, u32(at + first) / kPerCounter);
        const auto& words = random.words;
        const u32 lowest = min(min(words[0], words[1]), min(words[2], words[3]));
        if (!(weight(peak) > best * uniform(lowest))) continue;
#pragma unroll
        for (int i = 0; i < kPerCounter; ++i) {
          const float logit = logits[first + i], w = weight(logit);
          const float score = w / exponential_variate(uniform(words[i]));
          if (score > best && w >= min_p && cutoff.admits(logit, at + first + i)) {
            best = score, winner = at + first + i;
          }
        }
      }
    });
    return SortKey{reduce(SortKey::of(best, winner).bits, Larger())}.column();
  }

  // Whether the ids that `cutoff` admits weigh less than `share` of all those from `floor` on.
  __device__ bool weighs_less(Cutoff cutoff, float share, float floor) const {
    float admitted = 0, total = 0;
    row.template for_each_vector<1>([&](int at, const Vector<T>& logits) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float w = weight(logits[i]);
        if (logits[i] >= floor) total += w;
        if (cutoff.admits(logits[i], at + i)) admitted += w;
      }
    });
    const float2 sums = reduce.sums(admitted, total);
    return sums.x < share * sums.y;
  }
};

template <class T>
__global__ void __launch_bounds__(team::kMaxThreads, 2)
    sample(Rows<const T> logits, Rows<i64> ids, Indexes seeds, Setting<float> temperatures,
           Setting<i64> top_ks, Setting<float> top_ps, Setting<float> min_ps) {
  const i64 index = blockIdx.x;
  const int width = logits.columns.value;
  const T* const logit_row = logits.row(index);
  const RowScanner row(logit_row, width);
  team::Reducer reduce;
  team::prefetch(logit_row, width);
  await_earlier_kernels();

  const i64 seed = seeds(0, index), top_k = top_ks(index);
  const float temperature = temperatures(index), top_p = top_ps(index), min_p = min_ps(index);
  const auto peak = row.peak();
  const SortKey likeliest = {reduce(SortKey::of(peak.value, peak.column).bits, Larger())};

  const auto choose = [&] {
    const bool valid = temperature >= 0 && temperature < infinity() && top_k >= 0 && top_p >= 0 &&
                       top_p <= 1 && min_p >= 0 && min_p <= 1;
    if (!valid || !(likeliest.value() > -infinity())) return kNothing;
    if (temperature == 0 || likeliest.value() == infinity()) return likeliest.column();

    float floor = -infinity();  // the k-th largest logit, so that its equals are kept too
    if (top_k > 0 && top_k < width) {
      floor = floor_of_top(top_k, peak.value, reduce);
      const auto for_each_key = [&](auto visit) {
        row.template for_each_from<1>(floor, peak, visit);
      };
      const SortKey kth = {radix_select(top_k, top_k, SortKey::kLowestValueBit<T>, for_each_key)};
      floor = fmaxf(floor, kth.value());
    }

    const float scale = fmaxf(fminf(kLog2E / temperature, kLargestFloat), kSmallestNormal);
    const Distribution<T> distribution{row, reduce, likeliest, scale};
    for (Cutoff cutoff = {floor, width};;) {
      const int winner = distribution.race(seed, cutoff, min_p);
      if (top_p == 1 || winner == likeliest.column()) return winner;
      cutoff = {convert<float>(logit_row[winner]), winner};
      if (distribution.weighs_less(cutoff, top_p, floor)) return winner;
    }
  };
  const int id = choose();
  if (team::rank() == 0) *ids.row(index) = id;
}
