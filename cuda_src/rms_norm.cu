// out = x / sqrt(mean(x^2) + eps) * (weight + weight_shift), over each row.
#include "common/norm.cuh"

// A null `weight` reads as zeros. The scalars come first to share x's line of the constant cache,
// which is fetched before the wait: in a line of their own, they would miss between the sum and
// the stores.
template <class T, class W, bool kAdd, class Form>
__global__ void __launch_bounds__(team::kMaxThreads)
    rms_norm(float eps, float weight_shift, bool cast_before_weight, const W* weight,
             Rows<const T> x, Rows<const T> residual, Rows<T> out, Rows<T> summed) {
  if (weight && team::index() == 0) team::prefetch(weight, x.columns.value);
  const NormRow<T, kAdd, Form> row(x, residual, out, summed);
  const auto weights_at = row.template parameter<kSame<W, T>>(weight);  // wider ones would spill

  team::Reducer reduce;
  CompensatedSum squares;
  row.for_each_vector(0, [&](const Vector<T>& values) { squares += sum_of_squares(values); });
  const float variance = fmaf(reduce(squares.high, Plus()), 1.0f / float(row.width), eps);
  const float factor = rsqrtf(variance);

  row.template write_normed<false>(
      variance, eps, reduce, [&](float value) { return multiply(value, factor); },
      [&](auto normed, auto place) {
        const auto weights = weights_at(place);
        const auto weighted = [&](auto value) {
          return Vector<T>::of(
              [&](int i) { return multiply(value(i), add(weights[i], weight_shift)); });
        };
        if (!cast_before_weight) return weighted(normed);
        return weighted([rounded = Vector<T>::of(normed)](int i) { return rounded[i]; });
      });
}
