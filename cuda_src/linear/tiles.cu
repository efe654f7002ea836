// A weight into tiles, and back out of them, by the members that formats/tiling.cuh describes.
//
// Tiles hold the codes, the zero points and GGUF's scales exactly. Other scales are rounded, so the
// layer keeps those parts too. Block headers that it must keep follow the last tile.
#include "common/team.cuh"
#include "formats/all.cuh"
#include "linear/tiles.cuh"

constexpr int kThreads = 256;

// From cukern/ops/quantized_linear/tiling.py.
struct TiledWeight {
  Tiles tiles;
  i64 rows;
  u32 columns;
  u32 header_bytes, header_columns;  // of a block
  u32 gate_rows;  // if not 0, the weight is a stack of matrices that have so many gate rows first

  // Which row of the weight, as it is stored, a row of the tiles holds.
  __device__ i64 stored_row(u32 row) const {
    if (!gate_rows) return row;
    const u32 within = row % (2 * gate_rows);
    return row - within + gate_first_row(within, gate_rows);
  }

  __device__ u32 padded_columns() const { return tiles.per_strip * kTileColumns; }

  __device__ i64 header(i64 row, u32 column) const {
    const i64 block = (row * columns + column) / header_columns;
    return tiles.tile(rows + kStripRows - 1, 0) + block * header_bytes;
  }

  __device__ bool has_nibble_sub_scales() const { return tiles.sub_scale.mask == 63; }
};

// A block makes a tile, with zeros in its Fields. This kernel and the next set `misfit` if they
// meet a code or a term that tiles cannot hold.
template <class Weight>
__global__ void __launch_bounds__(kThreads)
    tile_codes(Weight weight, TiledWeight layout, u8* tiled, u8* misfit) {
  constexpr int kMostWords = kCodeBytes<10> / sizeof(u32);  // 8 bits a code, and 2 for the Fields
  __shared__ u32 words[kMostWords];
  for (u32 i = threadIdx.x; i < kMostWords; i += kThreads) words[i] = 0;
  __syncthreads();

  const Tiles& tiles = layout.tiles;
  const auto put = [&](BitPlace place, u32 bits) {
    atomicOr(&words[place.byte / 4], bits << (place.byte % 4 * 8 + place.shift));
  };
  const i64 first_row = i64(blockIdx.x / tiles.per_strip) * kStripRows;
  const u32 column = blockIdx.x % tiles.per_strip * kTileColumns + threadIdx.x % kTileColumns;
#pragma unroll 1
  for (u32 r = threadIdx.x / kTileColumns; r < kStripRows; r += kThreads / kTileColumns) {
    if (first_row + r >= layout.rows) break;
    const u32 code = weight.code({layout.stored_row(first_row + r), column, layout.columns});
    if (code >> tiles.bits) *misfit = true;
    put(tiles.low(r, column), tiles.has_plane() ? code % 16 : code);
    if (tiles.has_plane()) put(tiles.high(r, column), code / 16);
  }
  __syncthreads();

  u32* const to = reinterpret_cast<u32*>(tiled + i64(blockIdx.x) * tiles.tile_bytes);
  for (u32 i = threadIdx.x; i < tiles.tile_bytes / sizeof(u32); i += kThreads) to[i] = words[i];
}

// For the other kernels, in which a warp takes a row.
__device__ inline i64 own_row() { return (i64(blockIdx.x) * kThreads + threadIdx.x) / kWarpSize; }

// Fills in a row's Fields, and its factor.
//
// Scales are relative to the bits in `factor_mask` of the row's largest, which is stored as `top`.
// With no such bits they are stored as they are, and must be below `top`. Tiles that have no scales
// leave the only one to the factor.
template <class Weight>
__global__ void __launch_bounds__(kThreads)
    tile_terms(Weight weight, TiledWeight layout, u32 factor_mask, float top, u8* tiled,
               float* factors, u8* misfit) {
  const Tiles& tiles = layout.tiles;
  const i64 row = own_row();
  const u32 lane = threadIdx.x % kWarpSize;
  if (row >= layout.rows) return;
  const i64 stored_row = layout.stored_row(row);
  // Padding repeats the last column's.
  const auto terms = [&](u32 at) {
    return weight.terms({stored_row, min(at, layout.columns - 1), layout.columns});
  };

  // The second set of a tile has its last column's scale, for StraddlingScales.
  const auto scale = [&](u32 at) { return terms(at % kTileColumns ? at + 31 : at).scale; };
  u32 largest = 0;
  for (u32 at = lane * 32; at < layout.padded_columns(); at += kWarpSize * 32) {
    largest = max(largest, finite_bits(scale(at), factor_mask));
  }
  const RowFactor factor(warp_reduce(largest, kWarpSize, Larger()));
  if (lane == 0) factors[row] = !tiles.scale.mask ? scale(0) : factor_mask ? factor.value : 1;

  // A lane takes 32 columns at a time, and writes each entry that starts with them.
  for (u32 at = lane * 32; at < layout.padded_columns(); at += kWarpSize * 32) {
    const auto write = [&](Field field, auto entry) {
      if (field.mask && at % (1 << field.log2_columns) == 0) {
        memcpy(tiled + tiles.entry(field, sizeof entry, row, at), &entry, sizeof entry);
      }
    };
    const auto stored = [&](float term) {
      if (!factor_mask && !(fabsf(term) < top)) *misfit = true;
      return factor_mask ? factor.relative(term, top) : convert<f16>(term);
    };
    const auto fitted = [&](Field field, u32 term) {
      if (field.mask && term > field.mask) *misfit = true;
      return term;
    };

    const Terms own = terms(at);
    if (tiles.scale.mask) write(tiles.scale, stored(scale(at)));
    if (tiles.minimum.mask) write(tiles.minimum, stored(own.minimum));
    const u32 zero = fitted(tiles.zero, own.zero), first = fitted(tiles.sub_scale, own.sub_scale);
    const u32 half_set = 1 << tiles.sub_scale.log2_columns >> 1;
    const u32 second = fitted(tiles.sub_scale, terms(at + half_set).sub_scale);
    if (layout.has_nibble_sub_scales()) {
      write(tiles.zero, u8(zero | first >> 4 << 6));
      write(tiles.sub_scale, u8(first % 16 | second << 4));
    } else {
      write(tiles.zero, u8(zero));
      write(tiles.sub_scale, u16(first | second << 8));
    }
    if (layout.header_bytes && at < layout.columns && at % layout.header_columns == 0) {
      u8* const to = tiled + layout.header(row, at);
      for (u32 i = 0; i < layout.header_bytes; ++i) to[i] = own.header >> 8 * i;
    }
  }
}

// A row of tiles, as a weight's restore() takes it.
struct TiledRow {
  const TiledWeight& layout;
  const u8* tiled;
  i64 tiled_row, index;  // the row's number in the tiles, and in the weight as it is stored
  u32 columns;

  // Each lane of a quad has two of the eight, in one word.
  __device__ u64 codes(u32 column) const {
    const Tiles& tiles = layout.tiles;
    column = min(column, layout.padded_columns() - 8);
    const u8* const tile = tiled + tiles.tile(tiled_row, column);
    const auto gather = [&](BitPlace even, BitPlace odd, u32 lane_bytes, u32 bits) {
      const auto of = [&](u32 word, BitPlace place) {
        return word >> (place.byte % 4 * 8 + place.shift) & (1 << bits) - 1;
      };
      u64 eight = 0;
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        const u32 word = load_bytes<4>(tile + even.byte / 4 * 4 + t * lane_bytes);
        eight |= u64(of(word, even) | of(word, odd) << 8) << 16 * t;
      }
      return eight;
    };
    const u32 high_bits = tiles.bits % 4, row = tiled_row;
    const u64 low =
        gather(tiles.low(row, column), tiles.low(row, column + 1), 16, tiles.bits - high_bits);
    if (!high_bits) return low;
    return low |
           gather(tiles.high(row, column), tiles.high(row, column + 1), 4 * high_bits, high_bits)
               << 4;
  }

  __device__ Terms terms(u32 column) const {
    const Tiles& tiles = layout.tiles;
    const auto read = [&](Field field, auto entry) {
      if (field.mask) {
        entry = *reinterpret_cast<const decltype(entry)*>(
            tiled + tiles.entry(field, sizeof entry, tiled_row, column));
      }
      return entry;
    };
    Terms terms{float(read(tiles.scale, f16{})), float(read(tiles.minimum, f16{}))};
    const u32 zero = read(tiles.zero, u8(tiles.zero.usual));
    if (layout.has_nibble_sub_scales()) {
      terms.zero = zero % 64;
      terms.sub_scale = (read(tiles.sub_scale, u8{}) >> column / 32 % 2 * 4) % 16 | zero >> 6 << 4;
    } else {
      terms.zero = zero;
      terms.sub_scale = u8(read(tiles.sub_scale, u16{}) >> column / 16 % 2 * 8);
    }
    for (u32 i = 0; i < layout.header_bytes; ++i) {
      terms.header |= u64(tiled[layout.header(tiled_row, column) + i]) << 8 * i;
    }
    return terms;
  }
};

// `weight` has new arrays for the parts that the tiles replaced. With `counts`, it is a stack of
// matrices of `matrix_rows` rows, and those whose count is 0 are left out.
template <class Weight>
__global__ void __launch_bounds__(kThreads)
    untile(Weight weight, const __grid_constant__ TiledWeight layout, const u8* tiled,
           const u32* counts, u32 matrix_rows) {
  const i64 row = own_row();
  if (row >= layout.rows || (counts && !counts[u32(row) / matrix_rows])) return;
  weight.restore(TiledRow{layout, tiled, row, layout.stored_row(row), layout.columns});
}

// Column k of `out` gets the code in column order[k] of `codes`. Codes have 4 or 8 bits, with the
// first in a byte's low bits. Those past the last column stay where they are.
__global__ void __launch_bounds__(kThreads)
    permute_codes(Rows<const u8> codes, const u32* order, u32 columns, u32 bits, Rows<u8> out) {
  const i64 row = own_row();
  if (row >= codes.count) return;
  const u32 per_byte = 8 / bits;
  for (u32 at = threadIdx.x % kWarpSize; at < out.columns.value; at += kWarpSize) {
    u32 byte = 0;
    for (u32 i = 0; i < per_byte; ++i) {
      const u32 own = at * per_byte + i, column = own < columns ? order[own] : own;
      byte |= (codes.row(row)[column / per_byte] >> column % per_byte * bits) % (1 << bits)
              << i * bits;
    }
    out.row(row)[at] = byte;
  }
}
