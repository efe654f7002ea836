// The router of a mixture of experts: the k largest of a token's logits, and their weights.
//
// A warp takes a token, and holds its logits in registers. Each of k rounds takes out the largest
// that is left. Softmax and sigmoid both keep the logits' order, so only the weights need them.
#include "common/rows.cuh"
#include "common/select.cuh"
#include "ptx/dependent_launch.cuh"

constexpr int kWarps = 4;

__device__ inline u32 warp_maximum(u32 value) {
#if __CUDA_ARCH__ >= 800
  return redux_max(value);
#else
  return warp_reduce(value, kWarpSize, Larger());
#endif
}

// A lane has kPerLane neighbouring experts.
template <class T, int kPerLane>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    route(Rows<const T> logits, int k, bool by_sigmoid, bool normalize, float* weights,
          int* experts) {
  const i64 token = i64(blockIdx.x) * kWarps + threadIdx.y;
  const auto expert = [](int i) { return threadIdx.x * kPerLane + i; };
  const T* const row = logits.row(token);
  await_earlier_kernels();
  if (token >= logits.count) return;

  float values[kPerLane];
  u32 orders[kPerLane];  // 0 for an expert that is taken, or does not exist
  int ranks[kPerLane];   // k for one that is not taken
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const bool exists = expert(i) < logits.columns.value;
    values[i] = exists ? convert<float>(row[expert(i)]) : -infinity();
    orders[i] = exists ? SortKey::of(values[i], 0).bits >> 32 : 0;
    ranks[i] = k;
  }

  const u32 earlier_lanes = (1u << threadIdx.x) - 1;
  float peak = 0;
#pragma unroll 1
  for (int rank = 0; rank < k; ++rank) {
    u32 own = 0;
#pragma unroll
    for (const u32 order : orders) own = max(own, order);
    const u32 best = warp_maximum(own);
    if (rank == 0) peak = SortKey{u64(best) << 32}.value();
    // Of those that tie, the first lane takes its first.
    bool takes = !(__ballot_sync(kWholeWarp, own == best) & earlier_lanes);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (takes && orders[i] == best) orders[i] = 0, ranks[i] = rank, takes = false;
    }
  }

  // Scores that will be divided by their sum are relative to the largest, or all could underflow.
  const bool divides = normalize || !by_sigmoid;
  const float shift = !divides || peak == -infinity() ? 0 : by_sigmoid ? fminf(peak, 0) : peak;
  float total = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const float x = values[i];
    values[i] = by_sigmoid ? expf(fminf(x, 0) - shift) / (1 + expf(-fabsf(x))) : expf(x - shift);
    if (ranks[i] < k || !normalize) total += values[i];
  }
  total = warp_reduce(total, kWarpSize, Plus());
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (ranks[i] == k) continue;
    weights[token * k + ranks[i]] = divides && total != 0 ? values[i] / total : values[i];
    experts[token * k + ranks[i]] = expert(i);
  }
}
