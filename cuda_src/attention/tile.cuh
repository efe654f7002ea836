// A tile of 16-bit heads in shared memory, as TMA writes it and as ldmatrix and wgmma read it.
//
// It is a row of panels, each of 64 columns. In a panel, a row is 8 vectors, swizzled by the row's
// number so that 8 rows of one column lie in different banks:
//
//            panel 0            panel 1
//   row 0    0 1 2 3 4 5 6 7    8 9 ...
//   row 1    1 0 3 2 5 4 7 6    9 8 ...
//   row 2    2 3 0 1 6 7 4 5
#pragma once

#include "common/vector.cuh"
#include "ptx/mma.cuh"

constexpr int kPanelColumns = 64, kPanelRowBytes = 128;

template <int kRows, int kWidth>
struct Tile {
  static constexpr int kPanels = (kWidth + kPanelColumns - 1) / kPanelColumns;
  static constexpr int kPanelBytes = kRows * kPanelRowBytes, kBytes = kPanels * kPanelBytes;

  u32 start;  // on a boundary of 1024 bytes, after which the swizzle repeats

  // The tile `count` places on, in an array of tiles such as a pipeline's stages.
  __device__ Tile after(u32 count) const { return {start + count * kBytes}; }

  // The swizzled address of a 16-byte vector in the first panel.
  __device__ u32 address(u32 row, u32 vector) const {
    return start + row * kPanelRowBytes + (vector ^ row % 8) * kVectorBytes;
  }

  // The bytes from a row's start to its column `16 * step`, before the swizzle.
  __device__ static constexpr int offset(int step) {
    return step / 4 * kPanelBytes + step % 4 * 32;
  }

  // A warp starts to copy `count` rows, from `first` on, by cp.async. Lane i passes the head of row
  // first + i, or null for zeros. Columns from `width` on are zeros too. `first` is a multiple
  // of 4.
  template <class T>
  __device__ void gather(int first, int count, const T* head, int width) const {
    const u32 lane = threadIdx.x % kWarpSize, vector = lane % 8;
    const u32 top = address(first + lane / 8, vector);
#pragma unroll(kPanels > 2 ? 1 : 4)
    for (int i = 0; i < count; i += 4) {
      const u64 from = __shfl_sync(kWholeWarp, reinterpret_cast<u64>(head), i + lane / 8);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int column = panel * kPanelColumns + vector * kPerVector<T>;
        cp_async_or_zeros((top ^ i % 8 * kVectorBytes) + i * kPanelRowBytes + panel * kPanelBytes,
                          reinterpret_cast<const T*>(from) + column, from && column < width);
      }
    }
  }

  // Loads 16 rows from `row` on, and 16 columns from `16 * step` on: as an A operand, or if
  // kTransposed as two B operands whose K runs down the rows. `row` is a multiple of 16.
  template <bool kTransposed>
  __device__ uint4 load_block(u32 row, int step) const {
    const u32 lane = threadIdx.x % kWarpSize;
    return load_matrices<kTransposed>(moved(address(lane % 16, lane / 16), row, step));
  }

  // The same block as two B operands whose K runs along the rows.
  __device__ uint4 load_block_as_b(u32 row, int step) const {
    const u32 lane = threadIdx.x % kWarpSize;
    return load_matrices<false>(moved(address(lane / 16 * 8 + lane % 8, lane / 8 % 2), row, step));
  }

  __device__ void load_fragment(u32 row, int step, Fragment& fragment) const {
    const auto [a, b, c, d] = load_block<false>(row, step);
    fragment[0] = a, fragment[1] = b, fragment[2] = c, fragment[3] = d;
  }

 private:
  // Moves a lane's address from the 16 x 16 block at the tile's start to the one at `row` and
  // `step`.
  __device__ static u32 moved(u32 address, u32 row, int step) {
    return (address ^ offset(step % 4)) + step / 4 * kPanelBytes + row * kPanelRowBytes;
  }
};
