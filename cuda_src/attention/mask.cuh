// The rule that every attention kernel shares: which keys a query sees, and what is done to their
// scores before the softmax.
#pragma once

#include "common/numeric.cuh"

// From `first` up to `end`, which is not included.
struct Range {
  int first, end;

  __device__ int size() const { return end - first; }
  __device__ bool empty() const { return end <= first; }
  __device__ bool has(int i) const { return first <= i && i < end; }
  __device__ int clamp(int i) const { return min(max(i, first), end - 1); }
  __device__ bool covers(Range other) const { return first <= other.first && other.end <= end; }

  __device__ Range operator-(int shift) const { return {first - shift, end - shift}; }
  __device__ Range operator&(Range other) const {
    return {max(first, other.first), min(end, other.end)};
  }
};

// One head of one token.
struct Query {
  int batch, token, head;
};

// Terms for the scores, broadcast to (batch, heads, tokens, keys): in T, in float32, or as bools
// that stand for 0 and -inf.
struct Bias {
  const void* data;
  i64 batch_stride, head_stride, token_stride;  // in bytes
  int key_stride, itemsize;

  // Passes `use` the address of a query's term for `key`, with the type that the terms have.
  template <class T, class Use>
  __device__ void with_address(Query query, int key, Use use) const {
    const void* const address = static_cast<const u8*>(data) + query.batch * batch_stride +
                                query.head * head_stride + query.token * token_stride +
                                i64(key) * key_stride;
    if (itemsize == 1) {
      use(static_cast<const u8*>(address));
    } else if (itemsize == sizeof(T)) {
      use(static_cast<const T*>(address));
    } else {
      use(static_cast<const float*>(address));
    }
  }

  template <class Stored>
  __device__ static float term(Stored stored) {
    if constexpr (kSame<Stored, u8>) {
      return stored ? 0 : -infinity();
    } else {
      return convert<float>(stored);
    }
  }

  // Calls use(i, term) for each of a RowScores, whose first term is at `first`. A key that is not
  // among the `slots` gets the nearest one's.
  template <class Stored, class Scores, class Use>
  __device__ void for_each_term(const Stored* first, int slots, Scores scores, Use use) const {
    constexpr int kRun = Scores::kRun, kCount = Scores::kCount;
    struct alignas(kRun * sizeof(Stored)) Run {
      Stored at[kRun];
    };
    const Range offsets = Range{0, slots} - scores.first_key;
    const bool whole =
        key_stride == sizeof(Stored) && reinterpret_cast<u64>(first) % sizeof(Run) == 0;
    if (kRun > 1 && whole && offsets.covers({0, scores.offset(kCount - 1) + 1})) {
#pragma unroll
      for (int i = 0; i < kCount; i += kRun) {
        const Run run = *reinterpret_cast<const Run*>(first + scores.offset(i));
#pragma unroll
        for (int j = 0; j < kRun; ++j) use(i + j, term(run.at[j]));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const i64 bytes = i64(offsets.clamp(scores.offset(i))) * key_stride;
        use(i, term(*reinterpret_cast<const Stored*>(reinterpret_cast<const u8*>(first) + bytes)));
      }
    }
  }
};

// A thread's kCount scores of one query. They come in runs of kRun adjacent keys. The runs start
// kKeyStep keys apart, and kRegisterStep apart in the thread's array.
template <int kCount_, int kRun_, int kKeyStep, int kRegisterStep>
struct RowScores {
  static constexpr int kCount = kCount_, kRun = kRun_;

  float* data;
  int first_key;

  __device__ float& operator[](int i) const { return data[i / kRun * kRegisterStep + i % kRun]; }
  __device__ static constexpr int offset(int i) { return i / kRun * kKeyStep + i % kRun; }

  // A bit for each score whose key comes before `key`.
  __device__ u32 before(int key) const {
    const u32 distance = max(key - first_key, 0);
    const u32 count = distance / kKeyStep * kRun + min(distance % kKeyStep, u32(kRun));
    return count < 32 ? (1u << count) - 1 : ~0u;
  }
};

// The hardware's tanh is good enough for a 16-bit result only.
template <class T>
__device__ float tanh_for(float x) {
  if constexpr (kSame<T, float>) {
    const float e = expm1f(-2 * fabsf(x));
    return copysignf(e / (e + 2), x);
  } else {
    return approximate_tanh(x);
  }
}

// From cukern/ops/attention/problem.py. A score stays a bare dot product, or a bare tanh, unless a
// bias must be added to it. The factor that it still lacks goes into the softmax's exponent.
struct Mask {
  int behind, ahead;  // how many keys a query sees on each side of its own
  float cap_scale;    // scale / softcap, or 0 for no cap
  float bias_scale;   // of a score, before its bias is added
  Bias bias;

  __device__ Range window(int position) const { return {position - behind, position + ahead + 1}; }

  // `Scores` is a RowScores, here and below.
  template <class T, class Scores>
  __device__ void cap(Scores scores) const {
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i) scores[i] = tanh_for<T>(scores[i] * cap_scale);
  }

  // Makes -inf of the scores of all keys but the `visible`, even of a NaN.
  template <class Scores>
  __device__ static void hide(Range visible, Scores scores) {
    const u32 seen = scores.before(visible.end) & ~scores.before(visible.first);
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i) {
      if (!(seen & 1u << i)) scores[i] = -infinity();
    }
  }

  // A term of -inf hides its key.
  template <class T, class Scores>
  __device__ void add_bias(Query query, int slots, Scores scores) const {
    bias.with_address<T>(query, scores.first_key, [&](auto* first) {
      bias.for_each_term(first, slots, scores, [&](int i, float term) {
        scores[i] = term == -infinity() ? term : fmaf(scores[i], bias_scale, term);
      });
    });
  }
};
