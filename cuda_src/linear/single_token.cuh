// What the tiled kernels do for a single token, where latency and shared memory's bandwidth count.
#pragma once

#include "common/rms.cuh"
#include "common/team.cuh"
#include "linear/jobs.cuh"

// The prologue: a block copies the token into shared memory once, and may normalise it there. Every
// block finds the token's norm for itself, which is quicker than one more launch.
//
//   shared memory  | the token, with zeros up to `padded_columns` | the norm's weight |
//
// The token and the weight are whole, aligned vectors. Beside the loads of tiles, a trip to L2 can
// take a microsecond, so all their copies are in flight together. All of a block's `warps` call the
// members in turn, and a thread takes the same vectors in each.
template <class T>
struct SingleToken {
  const T* x;
  u32 columns, padded_columns;
  RmsNorm<T> norm;

  // Before the dependent launch's wait. A norm's weight is seldom in L2.
  __device__ void prefetch(u32 thread, u32 warps) const {
    norm.weight.prefetch(columns, thread, warps * kWarpSize);
  }

  // Right after that wait.
  __device__ void start(u8* shared, u32 thread, u32 warps) const {
    const auto copy = [&](u8* to, const void* from, u32 bytes) {
#pragma unroll 2
      for (u32 at = thread * kVectorBytes; at < bytes; at += warps * kWarpSize * kVectorBytes) {
        cp_async(to + at, static_cast<const u8*>(from) + at);
      }
    };
    copy(shared, x, columns * sizeof(T));
    copy(weights_in(shared), norm.weight.data, norm.weight.bytes(columns));
    for_each_vector(shared, columns, padded_columns, thread, warps,
                    [](Vector<T>& v, u32) { v = {}; });
  }

  // After this, any thread may read the whole token.
  __device__ void finish(u8* shared, u32 thread, u32 warps) const {
    cp_async_wait_all();
    if (norm.enabled) {
      __shared__ float of_warp[kWarpSize];
      float squares = 0;
      for_each_vector(shared, 0, columns, thread, warps,
                      [&](Vector<T> v, u32) { squares += sum_of_squares(v); });
      squares = warp_reduce(squares, kWarpSize, Plus());
      const u32 lane = thread % kWarpSize;
      if (lane == 0) of_warp[thread / kWarpSize] = squares;
      named_barrier_sync(kTokenStaged, warps);

      squares = warp_reduce(lane < warps ? of_warp[lane] : 0.0f, kWarpSize, Plus());
      const RowNormalizer<T> normalize(norm, x, columns, squares);
      for_each_vector(shared, 0, columns, thread, warps, [&](Vector<T>& v, u32 column) {
        v = normalize.with_weights(v, norm.weight.run_in(weights_in(shared), column));
      });
    }
    named_barrier_sync(kTokenStaged, warps);
  }

 private:
  __device__ u8* weights_in(u8* shared) const { return shared + padded_columns * sizeof(T); }

  template <class Visit>
  __device__ static void for_each_vector(u8* shared, u32 first, u32 end, u32 thread, u32 warps,
                                         Visit visit) {
    constexpr int N = kPerVector<T>;
#pragma unroll 1
    for (u32 column = first + thread * N; column < end; column += warps * kWarpSize * N) {
      visit(reinterpret_cast<Vector<T>*>(shared)[column / N], column);
    }
  }
};

// 64 columns of a single token, as the B operands for a tile's four Fragments.
//
// B has 8 columns, so loading the token as one of them would waste seven eighths of each ldmatrix.
// Instead one ldmatrix loads the whole line, with Fragment f's part of it as column f of B. Each
// MMA gets zeros in the other columns, and sum_columns() adds the four at the end.
struct TokenLine {
  uint4 b;

  // Where in the line the calling lane's row of the matrices starts.
  __device__ static u32 lane_offset() {
    return (threadIdx.x % 4 * 2 + threadIdx.x / 8 % 2) * kVectorBytes;
  }

  __device__ void load(u32 lane_address) { b = load_two_matrices(lane_address); }

  template <class T>
  __device__ void multiply(float* acc, const Fragment& a, int fragment) const {
    const bool own = threadIdx.x % kWarpSize / kQuad == fragment;
    mma<T>(acc, a, own ? b.x : 0, own ? b.y : 0);
  }

  // Leaves a strip's sums where an Accumulator<8> has its first token.
  __device__ static void sum_columns(float* acc) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      acc[i] += acc[i + 1];
      acc[i] += __shfl_xor_sync(kWholeWarp, acc[i], 1);
    }
  }
};
