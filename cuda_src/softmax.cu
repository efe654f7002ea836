// out = softmax(x * scale) over each row, or its logarithm.
//
// It is the online softmax: each thread sums its exponentials relative to its largest element so
// far. So the row takes one pass and one reduction, which rescales the sums as it combines them.
#include "common/team_row.cuh"
#include "ptx/dependent_launch.cuh"

// `scale` is positive.
template <class T, class Out, class Form>
__global__ void __launch_bounds__(team::kMaxThreads)
    softmax(float scale, bool log, Rows<const T> x, Rows<Out> out) {
  constexpr int N = kPerVector<T>;
  team::Reducer reduce;
  TeamRow<T, Out, Form> row(x, out);
  row.prefetch(row.x);
  await_earlier_kernels();
  row.load();

  const float scale_base_2 = scale * kLog2E;
  const auto exponential = [&](float value, float peak) {
    return exp2f(multiply(subtract(value, peak), scale_base_2));
  };

  // From -inf, masked elements would give inf - inf. The maximum drops a NaN, but the sum keeps it.
  float own_max = -kLargestFloat;
  CompensatedSum own_sum;
  row.for_each_vector(-infinity(), [&](const Vector<T>& values) {
    const float peak = fmaxf(own_max, largest_number(values));
    float sum = exponential(values[0], peak);
#pragma unroll
    for (int i = 1; i < N; ++i) sum = add(sum, exponential(values[i], peak));
    own_sum *= exponential(own_max, peak);
    own_sum += sum, own_max = peak;
  });

  const auto across_lanes = [&](float2 own, int width) {
    const float peak = warp_reduce(own.x, width, Larger());
    return float2{peak, warp_reduce(multiply(own.y, exponential(own.x, peak)), width, Plus())};
  };
  const float2 whole =
      reduce(float2{own_max, own_sum.high}, float2{-kLargestFloat, 0}, across_lanes);
  const float row_max = whole.x, row_sum = whole.y;
  // The sum is 0 if every element is masked. That row gives zeros, or for the logarithm, -inf.
  const float factor = row_sum == 0 ? 0 : 1 / row_sum;
  const float log_sum = row_sum == 0 ? 0 : __logf(row_sum);

  row.write([&](const Vector<T>& values, auto) {
    if (log) {
      return Vector<Out, N>::of(
          [&](int i) { return multiply_add(subtract(values[i], row_max), scale, -log_sum); });
    }
    return Vector<Out, N>::of(
        [&](int i) { return multiply(exponential(values[i], row_max), factor); });
  });
}
