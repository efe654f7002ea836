// A counting sort of the choices by expert, in one block: see linear/grouping.cuh.
//
// Atomics decide the order of an expert's rows, so it varies. No result does, since a product
// treats all of its tokens alike.
#include "common/scan.cuh"
#include "linear/grouping.cuh"
#include "ptx/dependent_launch.cuh"

constexpr int kMaxExperts = 1024;  // a thread for each

// A token block has at most `width` rows. `counts` gets each expert's choices, unless it is null.
__global__ void __launch_bounds__(kMaxExperts)
    sort_choices(Indexes choices, u32 choice_count, u32 experts, u32 width, u32* token_blocks,
                 int* rows, u32* counts) {
  __shared__ u32 counters[kMaxExperts];
  const auto for_each_choice = [&](auto visit) {
    constexpr int kInFlight = 8;
    for (u32 first = threadIdx.x; first < choice_count; first += kInFlight * blockDim.x) {
      u64 chosen[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        chosen[i] = choices(0, min(first + i * blockDim.x, choice_count - 1));
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (const u32 choice = first + i * blockDim.x; choice < choice_count) {
          visit(choice, chosen[i] < experts ? &counters[chosen[i]] : nullptr);
        }
      }
    }
  };
  counters[threadIdx.x] = 0;
  __syncthreads();
  await_earlier_kernels();

  for_each_choice([](u32, u32* count) {
    if (count) atomicAdd(count, 1);
  });
  __syncthreads();

  // One scan finds where each expert's rows end, and its token blocks.
  const u32 expert = threadIdx.x, count = counters[expert], blocks = (count + width - 1) / width;
  const u64 ends = inclusive_scan(u64(blocks) << 32 | count, Plus());
  const u32 first_row = u32(ends) - count, end_block = ends >> 32;
  counters[expert] = first_row;
  __syncthreads();

  if (expert == experts - 1) *token_blocks = end_block;
  if (counts && expert < experts) counts[expert] = count;
  auto* block = reinterpret_cast<TokenBlock*>(token_blocks + 1) + (end_block - blocks);
  for (u32 done = 0; done < count; done += width) {
    *block++ = {expert, first_row + done, min(count - done, width)};
  }
  for_each_choice([&](u32 choice, u32* next_row) {
    rows[choice] = next_row ? int(atomicAdd(next_row, 1)) : -1;
  });
}
