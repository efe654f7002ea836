// out = (x - mean(x)) / sqrt(variance(x) + eps) * (weight + weight_shift) + bias, over each row.
//
// One pass gives mean(x^2) - mean(x)^2, which loses at most a bit if the mean is within a deviation
// of zero. Any other row takes a second pass, about a pivot: its mean, rounded to T. No element is
// nearer to the mean than that, so the mean is within a deviation of the pivot.
#include "common/norm.cuh"

struct Moments {
  float mean, variance;
};

// The moments of a row's distances from a pivot. distance(x) gives one, for free if that is 0.
template <class Row, class Distance>
__device__ Moments moments_about(float pivot, const Row& row, team::Reducer& reduce,
                                 Distance distance) {
  CompensatedSum distances, squares;
  row.for_each_vector(pivot, [&](const auto& values) {
    float sum = distance(values[0]), sum_of_squares = multiply(sum, sum);
#pragma unroll
    for (int i = 1; i < Row::N; ++i) {
      const float each = distance(values[i]);
      sum = add(sum, each), sum_of_squares = multiply_add(each, each, sum_of_squares);
    }
    distances += sum, squares += sum_of_squares;
  });
  const float2 sums = reduce.sums(distances.high, squares.high);

  // A Newton step makes the mean exact for a constant row, which must give exactly its bias.
  const float width = row.width, per_column = 1 / width, rough = multiply(sums.x, per_column);
  const float mean = multiply_add(multiply_add(-rough, width, sums.x), per_column, rough);
  return {mean, multiply_add(-mean, mean, multiply(sums.y, per_column))};
}

// Two blocks to a multiprocessor bound a thread to 64 registers, wherever that does not spill.
template <class T, class W, class Form>
#if __CUDA_ARCH__ >= 1000
constexpr int kLeastBlocks =
    kSame<Form, Held<4>> || (kSame<W, T> && !kSame<Form, Streamed<i64>>) ? 2 : 1;
#else
constexpr int kLeastBlocks = kSame<Form, Streamed<i64>> ? 1 : 2;
#endif

// A null `weight` or `bias` reads as zeros. Each has a row for every row of x: mostly the same one,
// by a stride of 0.
template <class T, class W, bool kAdd, class Form>
__global__ void __launch_bounds__(team::kMaxThreads, kLeastBlocks<T, W, Form>)
    layer_norm(float eps, float weight_shift, Rows<const T> x, Rows<const T> residual, Rows<T> out,
               Rows<T> summed, Rows<const W> weight, Rows<const W> bias) {
  const W *const weight_row = weight.row(team::index()), *const bias_row = bias.row(team::index());
  if (team::index() == 0) {
    if (weight_row) team::prefetch(weight_row, x.columns.value);
    if (bias_row) team::prefetch(bias_row, x.columns.value);
  }
  const NormRow<T, kAdd, Form> row(x, residual, out, summed);
  const auto weights_at = row.parameter(weight_row);
  const auto biases_at = row.parameter(bias_row);

  team::Reducer reduce;
  float pivot = 0;
  Moments moments = moments_about(pivot, row, reduce, [](float value) { return value; });
  const bool far = multiply(moments.mean, moments.mean) > moments.variance;
  if (__any_sync(kWholeWarp, far)) {  // the warp's other rows get the same moments again
    if (far) pivot = Vector<T>::filled(moments.mean)[0];
    moments =
        moments_about(pivot, row, reduce, [=](float value) { return subtract(value, pivot); });
  }

  const float variance = fabsf(moments.variance) + eps, factor = rsqrtf(variance);
  const float mean = add(pivot, moments.mean);
  const float rounding_error = subtract(subtract(mean, pivot), moments.mean);
  const float offset = multiply(rounding_error, factor);
  row.template write_normed<true>(
      variance, eps, reduce,
      [&](float value) { return multiply_add(subtract(value, mean), factor, offset); },
      [&](auto normed, auto place) {
        const auto weights = weights_at(place), biases = biases_at(place);
        return Vector<T>::of([&](int i) {
          return multiply_add(normed(i), add(weights[i], weight_shift), biases[i]);
        });
      });
}
