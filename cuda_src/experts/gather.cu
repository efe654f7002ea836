// Gives each choice its own row of x, as a grouped product can take it. A block takes a choice.
#include "linear/grouping.cuh"
#include "linear/pad_row.cuh"
#include "ptx/dependent_launch.cuh"

// x has a row for each token if `x_has_tokens`, and otherwise has the rows of `gathered` already.
// `orders` has each expert's order of columns, if it is not null. `aligned` says that x's rows are
// whole, aligned vectors.
template <class T>
__global__ void __launch_bounds__(team::kMaxThreads)
    gather_choices(Routing routing, Rows<const T> x, bool x_has_tokens, bool aligned,
                   const u32* orders, Rows<T> gathered, float* token_factors) {
  constexpr int N = kPerVector<T>;
  const int choice = blockIdx.x;
  const u32 columns = x.columns.value;
  await_earlier_kernels<false>();
  admit_next_kernel();  // only now: see Grouping::routing_is_complete

  const int row = routing.row_of(choice);
  if (row < 0) return;
  const T* from = x.row(x_has_tokens ? choice / routing.k : row);
  T* to = gathered.row(row);
  if (aligned && !orders && !token_factors) {
#pragma unroll 4
    for (u32 at = threadIdx.x * N; at < columns; at += blockDim.x * N) {
      store(to + at, load(from + at));
    }
  } else {
    const u32* order = orders ? orders + routing.choices(0, choice) * columns : nullptr;
    pad_row(from, columns, order, to, token_factors ? token_factors + row : nullptr);
  }
}
