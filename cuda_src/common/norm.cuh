// What rms_norm and layer_norm share: loading the row, and writing it whatever its magnitude.
#pragma once

#include "common/rms.cuh"
#include "common/team_row.cuh"
#include "ptx/dependent_launch.cuh"

template <class T, bool kAdd, class Form>
class NormRow : public TeamRow<T, T, Form> {
 public:
  // Waits for earlier kernels, and loads x. With kAdd, x + residual is rounded to T, is written to
  // `summed`, and takes the place of x.
  __device__ NormRow(const Rows<const T>& x, const Rows<const T>& residual, const Rows<T>& out,
                     const Rows<T>& summed)
      : NormRow::TeamRow(x, out) {
    const T* const residual_row = residual.row(team::index());
    T* const summed_row = summed.row(team::index());
    this->prefetch(this->x);
    if (kAdd) this->prefetch(residual_row);
    await_earlier_kernels();
    if constexpr (kAdd) {
      this->load_sum(residual_row, summed_row);
    } else {
      this->load();
    }
  }

  // Writes epilogue(normed, place), where normed(i) is normalize() of a vector's element i.
  //
  // If `variance` is out of range (see kLeastVariance), the row is normalised in float64 instead:
  // about its mean, if kCentred. All the rows of its warp are then written by the element.
  template <bool kCentred, class Normalize, class Epilogue>
  __device__ void write_normed(float variance, float eps, team::Reducer& reduce,
                               Normalize normalize, Epilogue epilogue) const {
    const bool out_of_range =
        this->width && !(variance >= kLeastVariance && variance <= kMostVariance);
    if (!__any_sync(kWholeWarp, out_of_range)) {
      return this->write([&](const Vector<T>& x, auto place) {
        return epilogue([&](int i) { return normalize(x[i]); }, place);
      });
    }

    const auto for_each_element = [&](auto body) {
#pragma unroll 1
      for (i64 at = team::rank(); at < this->width; at += team::size()) body(this->x[at], at);
    };
    const auto mean_of = [&](auto term) {
      double sum = 0;
      for_each_element([&](T x, i64) { sum += term(convert<double>(x)); });
      return reduce(sum, Plus()) / double(this->width);
    };
    team::sync();  // with kAdd, other members wrote the row
    const double mean = kCentred ? mean_of([](double x) { return x; }) : 0;
    const double squares = mean_of([=](double x) { return (x - mean) * (x - mean); });
    const double factor = rsqrt(squares + convert<double>(eps));
    for_each_element([&](T x, i64 at) {
      const float normed = out_of_range ? convert<float>((convert<double>(x) - mean) * factor)
                                        : normalize(convert<float>(x));
      this->out[at] = convert<T>(epilogue([=](int) { return normed; }, OneColumn{at})[0]);
    });
  }
};
