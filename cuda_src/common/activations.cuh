// Activation functions. Each has apply(x), or gated(gate, up), or both.
#pragma once

#include "common/numeric.cuh"

template <class Self>
struct Activation {
  __device__ static float gated(float gate, float up) { return multiply(Self::apply(gate), up); }
};

struct Relu : Activation<Relu> {
  // A comparison of floats would take a negative subnormal for zero, and let it through.
  __device__ static float apply(float x) { return is_negative(x) ? 0 : x; }
};

// x times a share between 0 and 1, in a form that keeps its relative accuracy where the share is
// tiny: 1 + tanh and 1 + erf would cancel there.
template <class Self>
struct Smooth : Activation<Self> {
  __device__ static float apply(float x) { return multiply(x, Self::share(x)); }
};

__device__ inline float sigmoid_base_2(float x) { return 1 / (1 + exp2f(-x)); }

struct Silu : Smooth<Silu> {
  __device__ static float share(float x) { return sigmoid_base_2(x * kLog2E); }
};

struct Gelu : Smooth<Gelu> {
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

struct GeluTanh : Smooth<GeluTanh> {  // (1 + tanh(u)) / 2 is sigmoid(2 u)
  __device__ static float share(float x) {
    constexpr float kLinear = 2 * 0.7978845608028654 * kLog2E, kCubic = 0.044715 * kLinear;
    return sigmoid_base_2(x * fmaf(x * x, kCubic, kLinear));
  }
};

struct QuickGelu : Smooth<QuickGelu> {
  __device__ static float share(float x) { return sigmoid_base_2(x * (1.702f * kLog2E)); }
};

// gpt-oss's. These comparisons keep a NaN, which fminf would drop.
struct ClampedSwiglu {
  __device__ static float gated(float gate, float up) {
    constexpr float kLimit = 7;
    const float clamped_up = fabsf(up) > kLimit ? copysignf(kLimit, up) : up;
    return QuickGelu::gated(gate > kLimit ? kLimit : gate, add(clamped_up, 1));
  }
};

// Calls work(function) with the activation that has this number, from 1 on, in the order of
// GATED_ACTIVATIONS in cukern/ops/gated_activation.py.
template <class Work>
__device__ void with_activation(u32 number, Work work) {
  switch (number) {
    case 1:
      return work(Silu());
    case 2:
      return work(Gelu());
    case 3:
      return work(GeluTanh());
    case 4:
      return work(QuickGelu());
    case 5:
      return work(Relu());
    default:
      return work(ClampedSwiglu());
  }
}
