// A grouped product, as a mixture of experts takes it: the weight is a stack of matrices, and each
// row of x is multiplied by one of them. The host does not know which.
//
// A choice is one of a token's k experts, and has a row of the result. A token block is a run of
// those rows that share an expert, and are few enough for one job.
//
//   sorted     experts/sort.cu has ordered the choices by expert, and has listed the token blocks
//   unsorted   each choice is a token block, which spares a few tokens the sort and the gather
#pragma once

#include "common/heads.cuh"

struct TokenBlock {
  u32 expert, first, count;
};

// The list of token blocks, in words:   | how many | TokenBlock 0 | TokenBlock 1 | ... |
constexpr u32 kTokenBlockWords = sizeof(TokenBlock) / sizeof(u32);

// This and Grouping are from cukern/runtime/grouping.py.
struct Routing {
  Indexes choices;
  const u32* token_blocks;  // null if unsorted
  const int* rows;          // each choice's, or -1 if it is no expert; null if unsorted
  u32 experts, choice_count;
  SmallDivisor k;

  // -1 if the choice is no expert.
  __device__ int row_of(u32 choice) const {
    if (rows) return rows[choice];
    return u64(choices(0, choice)) < experts ? int(choice) : -1;
  }

  // These two bypass L1, so they may come before await_earlier_kernels() if the routing is
  // complete: see Grouping.
  __device__ u32 token_block_count() const {
    return token_blocks ? load_relaxed(token_blocks) : choice_count;
  }

  __device__ TokenBlock token_block(u32 index) const {
    if (token_blocks) {
      const u32* words = token_blocks + 1 + u64(index) * kTokenBlockWords;
      return {u32(load_relaxed(words)), u32(load_relaxed(words + 1)), u32(load_relaxed(words + 2))};
    }
    const u64 expert = choices.read_relaxed(index);
    return expert < experts ? TokenBlock{u32(expert), index, 1} : TokenBlock{0, index, 0};
  }
};

// All zeros for a product with one matrix.
struct Grouping {
  Routing routing;
  bool x_has_tokens;  // whether x has a row for each token, and not for each choice
  // Whether the routing was complete before this kernel could start, so that it may be read before
  // the dependent launch's wait. That holds after a gather or a product of the same call: each of
  // those admits the next kernel only once it can read the routing itself.
  bool routing_is_complete;

  __device__ explicit operator bool() const { return routing.experts; }

  __device__ u32 first_row_of_x(const TokenBlock& block) const {
    return x_has_tokens ? int(block.first) / routing.k : block.first;
  }
};
