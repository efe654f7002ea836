// out = activation(gate) * up. Each activation is x times a share between 0 and 1, in a form that
// keeps its relative accuracy where the share is tiny: 1 + tanh and 1 + erf would cancel there.
#include "common/rows.cuh"
#include "common/vector.cuh"
#include "ptx/dependent_launch.cuh"

constexpr int kThreads = 256;

__device__ inline float sigmoid_base_2(float x) { return 1 / (1 + exp2f(-x)); }

struct Silu {
  __device__ static float share(float x) { return sigmoid_base_2(x * kLog2E); }
};

struct Gelu {
  // The normal distribution's tail is exp(-x^2 / 2) t P(t), with t = 1 / (1 + |x| / 4). P is a
  // minimax fit up to |x| = 15, good to 7e-8. With erfcf, the kernel would be a third slower than
  // memory.
  __device__ static float share(float x) {
    constexpr float kP[] = {0.0246493164f, -0.147537813f, 0.285109699f,
                            -0.193022311f, 0.192807153f,  0.0368109383f,
                            0.102731504f,  0.0986628309f, 0.0997886509f};
    const float t = 1 / fmaf(fabsf(x), 0.25f, 1);
    float p = 0;
#pragma unroll
    for (const float coefficient : kP) p = fmaf(p, t, coefficient);
    const float tail = p * t * exp2f(x * x * (-0.5f * kLog2E));
    return x < 0 ? tail : 1 - tail;
  }
};

struct GeluTanh {  // (1 + tanh(u)) / 2 is sigmoid(2 u)
  __device__ static float share(float x) {
    constexpr float kLinear = 2 * 0.7978845608028654 * kLog2E, kCubic = 0.044715 * kLinear;
    return sigmoid_base_2(x * fmaf(x * x, kCubic, kLinear));
  }
};

// The first `vectored` elements are whole, aligned vectors in every array; the rest go one by one.
template <class T, class Activation>
__global__ void __launch_bounds__(kThreads)
    gated_activation(Rows<const T> gate, Rows<const T> up, Rows<T> out, i64 vectored) {
  constexpr int N = kPerVector<T>;
  const auto gated = [](float x, float y) {
    return multiply(multiply(x, Activation::share(x)), y);
  };
  const i64 tile = i64(blockIdx.x) * kThreads * N, first = tile + threadIdx.x * N;
  const T *const gate_at = gate.element(first), *const up_at = up.element(first);
  T* const out_at = out.element(first);
  await_earlier_kernels();

  if (first < vectored) {
    const auto x = load(gate_at), y = load(up_at);
    store(out_at, Vector<T>::of([&](int i) { return gated(x[i], y[i]); }));
  }

  const i64 end = min(tile + kThreads * N, out.size());
#pragma unroll 1
  for (i64 index = max(tile, vectored) + threadIdx.x; index < end; index += kThreads) {
    const float x = convert<float>(*gate.element(index)), y = convert<float>(*up.element(index));
    *out.element(index) = convert<T>(gated(x, y));
  }
}
