// The k largest elements of each row and their columns, in the order of SortKey.
//
// One pass over the row gives a floor that few elements reach. The team gathers those in the shared
// memory of its first block, which sorts them. If they do not fit, a radix select keeps fewer.
#include "common/rows.cuh"
#include "common/select.cuh"
#include "ptx/dependent_launch.cuh"

// A block's bitonic sort, largest first. `size` is a power of two.
__device__ inline void sort_descending(u64* keys, int size) {
  team::sync_in_block();
  for (int run = 2; run <= size; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
      distance < kWarpSize ? __syncwarp() : team::sync_in_block();  // a warp keeps to its own keys
      for (int pair = threadIdx.x; pair < size / 2; pair += blockDim.x) {
        const int first = 2 * pair - (pair & (distance - 1)), second = first + distance;
        const u64 a = keys[first], b = keys[second];
        if ((a < b) == !(first & run)) keys[first] = b, keys[second] = a;
      }
    }
  }
  team::sync_in_block();
}

// Dynamic shared memory holds `capacity` keys: a power of two, and at least k.
template <class T>
__global__ void __launch_bounds__(team::kMaxThreads, 2)
    top_k(int k, int capacity, Rows<const T> x, T* values, i64* indices) {
  extern __shared__ __align__(16) u8 shared[];
  __shared__ int gathered[2];  // by each attempt
  u64* const keys = reinterpret_cast<u64*>(shared);
  const int width = x.columns.value;
  const T* const x_row = x.row(blockIdx.x);
  const RowScanner row(x_row, width);
  if (threadIdx.x == 0) gathered[0] = gathered[1] = 0;
  team::sync_in_block();
  team::Reducer reduce;
  team::prefetch(x_row, width);
  await_earlier_kernels();

  const auto peak = row.peak();
  const float floor = floor_of_top(k, peak.value, reduce);
  // Gives how many keys reach `least`; or if they do not fit, some number above the capacity.
  const auto gather = [&](u64 least, int* counter, auto for_each_key) {
    u32 own = 0;
    int slot = 0;
    for_each_key([&](SortKey key) {
      if (key.bits < least || slot >= capacity) return;
      ++own, slot = atomicAdd(team::in_block(counter, 0), 1);
      if (slot < capacity) team::in_block(keys, 0)[slot] = key.bits;
    });
    const int count = reduce(own, Plus());
    team::sync();
    return count;
  };
  int count =
      gather(0, gathered, [&](auto visit) { row.template for_each_from<4>(floor, peak, visit); });
  if (count > capacity) {
    const auto for_each_key = [&](auto visit) {
      row.template for_each_from<1>(floor, peak, visit);
    };
    count = gather(radix_select(k, capacity, 0, for_each_key), gathered + 1, for_each_key);
  }
  if (blockIdx.y > 0) return;

  const int size = 1 << (32 - __clz(count - 1));
  for (int i = count + threadIdx.x; i < size; i += blockDim.x) keys[i] = 0;
  sort_descending(keys, size);
  for (int i = threadIdx.x; i < k; i += blockDim.x) {
    const int column = SortKey{keys[i]}.column();
    values[i64(blockIdx.x) * k + i] = x_row[column];
    indices[i64(blockIdx.x) * k + i] = column;
  }
}
