// A weight of one of GGUF's types, read from its blocks as a file has them.
#pragma once

#include "formats/gguf_blocks.cuh"

// The blocks of one type. Rows are whole blocks.
template <class Block>
struct Blocks {
  const Block* blocks;

  __device__ void prefetch(u64 first, u32 count) const {
    prefetch_to_l2(blocks + first / Block::kWeights, count / Block::kWeights);
  }

  template <int N>
  __device__ GgufRun fetch(u64 first) const {
    return blocks[first / Block::kWeights].template run<N>(u32(first) % Block::kWeights);
  }

  __device__ u32 code(u64 index) const {
    const Block& block = blocks[index / Block::kWeights];
    const u32 i = index % Block::kWeights;
    if constexpr (kHasPlane) return block.low.fields(i) | block.high.fields(i) << 4;
    return block.low.fields(i);
  }

  __device__ Terms terms(u64 index) const {
    if constexpr (kTiled) return blocks[index / Block::kWeights].terms(index % Block::kWeights);
    return {};
  }

  template <class Row>
  __device__ void restore(const Row& row) const {
    if constexpr (kTiled) {
      const u32 count = row.columns / Block::kWeights;
      Block* const to = writable(blocks) + row.index * count;
      restore_plane(row, to, count, &Block::low, 0);
      if constexpr (kHasPlane) restore_plane(row, to, count, &Block::high, 4);
      for (u32 n = threadIdx.x % kWarpSize; n < count; n += kWarpSize) {
        to[n].set_terms([&](u32 i) { return row.terms(n * Block::kWeights + i); });
      }
    }
  }

 private:
  static constexpr bool kTiled = Block::kBits >= 4, kHasPlane = kTiled && Block::kBits % 4;

  // The bits of the codes from `shift` up, in `count` blocks.
  template <class Row, class Plane>
  __device__ static void restore_plane(const Row& row, Block* to, u32 count, Plane Block::* plane,
                                       int shift) {
    for (u32 n = threadIdx.x % kWarpSize; n < count * Plane::kPieces; n += kWarpSize) {
      const u32 block = n / Plane::kPieces;
      const auto eight = [&](u32 i) { return row.codes(block * Block::kWeights + i) >> shift; };
      (to[block].*plane).set_piece(n % Plane::kPieces, eight);
    }
  }
};

// The type is a run-time choice: a variant of each kernel for each type would double a build.
struct Gguf {
  static constexpr int kTileBits = 0;

  const u8* codes;  // aligned as its blocks need
  u32 type;         // its number in a file

  // Calls `use` with the Blocks of its type.
  template <class Use>
  __device__ auto visit(Use use) const {
    switch (type) {
      case 2:
        return use(as<Q4_0>());
      case 3:
        return use(as<Q4_1>());
      case 6:
        return use(as<Q5_0>());
      case 7:
        return use(as<Q5_1>());
      case 8:
        return use(as<Q8_0>());
      case 10:
        return use(as<Q2_K>());
      case 11:
        return use(as<Q3_K>());
      case 12:
        return use(as<Q4_K>());
      case 13:
        return use(as<Q5_K>());
      case 14:
        return use(as<Q6_K>());
      case 20:
        return use(as<IQ4_NL>());
      case 23:
        return use(as<IQ4_XS>());
      default:
        return use(as<MXFP4>());
    }
  }

  __device__ void prefetch(u64 first, u32 count) const {
    visit([&](auto blocks) { blocks.prefetch(first, count); });
  }

  template <int N>
  __device__ GgufRun fetch(u64 first) const {
    return visit([&](auto blocks) { return blocks.template fetch<N>(first); });
  }

  __device__ auto decoder() const {
    return [](GgufRun run, int i) {
      return multiply_add(i8(run.codes >> i * 8), run.scale, run.offset);
    };
  }

  __device__ float value(u64 index) const { return decoder()(fetch<1>(index), 0); }

  __device__ u32 code(Element at) const {
    return at.inside() ? visit([&](auto blocks) { return blocks.code(at.index()); }) : 0;
  }

  __device__ Terms terms(Element at) const {
    return visit([&](auto blocks) { return blocks.terms(at.index()); });
  }

  template <class Row>
  __device__ void restore(const Row& row) const {
    visit([&](auto blocks) { blocks.restore(row); });
  }

 private:
  template <class Block>
  __device__ Blocks<Block> as() const {
    return {reinterpret_cast<const Block*>(codes)};
  }
};

template <>
inline constexpr bool kAlwaysFetches<Gguf> = true;

template <class Fetch>
__device__ void fetch_together(const Gguf& weight, Fetch fetch) {
  weight.visit(fetch);
}
