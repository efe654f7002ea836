// A range of global memory that starts and ends anywhere, which a warp moves to shared memory or
// from it in aligned vectors.
#pragma once

#include "common/ragged.cuh"

// What a buffer needs besides the range: for its offset, and for what a RowReader touches after it.
constexpr int kStagingSlackBytes = kSectorBytes + kVectorBytes;

// An element lies as far into the buffer as it does past the range's first sector.
template <class T, class Global = T>  // const T, for an input
class StagedRange {
 public:
  __device__ StagedRange(Global* first, int count, u8* buffer)
      : lead_(-sector_start(first)),
        count_(count),
        global_(first - lead_),
        shared_(reinterpret_cast<T*>(buffer)) {}

  __device__ T* in_shared() const { return shared_ + lead_; }

  __device__ void start_fetch() const {
    for_each_vector([&](int at) { cp_async(shared_ + at, global_ + at); });
  }

  __device__ void finish_fetch() const {
    at_the_ends([&](int at) { shared_[at] = global_[at]; });
    cp_async_wait_all();
    __syncwarp();
  }

  __device__ void flush() const {
    __syncwarp();
    for_each_vector([&](int at) { store(global_ + at, load(shared_ + at)); });
    at_the_ends([&](int at) { global_[at] = shared_[at]; });
  }

 private:
  static constexpr int N = kPerVector<T>;

  __device__ static int lane() { return (threadIdx.y * blockDim.x + threadIdx.x) % kWarpSize; }

  template <class Copy>
  __device__ void for_each_vector(Copy copy) const {
    const int own = lane() * N, step = kWarpSize * N;
#pragma unroll 2
    for (int at = own < lead_ ? own + step : own; at + N <= lead_ + count_; at += step) copy(at);
  }

  // The elements outside whole vectors, which are fewer than the lanes.
  template <class Copy>
  __device__ void at_the_ends(Copy copy) const {
    const int head = min(-lead_ & (N - 1), count_), body = (count_ - head) & -N;
    if (lane() < count_ - body) copy(lead_ + lane() + (lane() < head ? 0 : body));
  }

  int lead_, count_;
  Global* global_;
  T* shared_;
};

// Stores the first `count` elements of a vector, or all, at any address in shared memory.
template <class T, int N>
__device__ void store_unaligned(T* address, Vector<T, N> vector, int count) {
  constexpr int kWords = Vector<T, N>::kWords;
  const auto& words = vector.words;
  if constexpr (sizeof(T) == sizeof(u32)) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      if (w < count) reinterpret_cast<u32*>(address)[w] = words[w];
    }
  } else {
    // Whole words from the first boundary on, and the half word that either end may have.
    const int skew = phase(address) % 2, paired = min(count, N) - skew;
    u16* const halves = reinterpret_cast<u16*>(address);
    if (skew) halves[0] = words[0];
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      const u32 word = __funnelshift_r(words[w], w + 1 < kWords ? words[w + 1] : 0, 16 * skew);
      if (2 * w + 1 < paired) reinterpret_cast<u32*>(halves + skew)[w] = word;
      if (2 * w + 1 == paired) halves[skew + 2 * w] = word;
    }
  }
}
