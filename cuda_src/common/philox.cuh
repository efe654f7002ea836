// Philox4x32-10, the counter-based generator of Salmon, Moraes, Dror and Shaw (SC11).
#pragma once

#include "common/types.cuh"

// The four words for the counter (index, 0, the seed's low word, its high word). The key is 0, so
// that its schedule is constants, and takes no registers.
struct Philox {
  u32 words[4];

  __device__ Philox(u64 seed, u32 index) : words{index, 0, u32(seed), u32(seed >> 32)} {
#pragma unroll
    for (u32 round = 0; round < 10; ++round) {
      const u64 first = u64(0xD2511F53) * words[0], second = u64(0xCD9E8D57) * words[2];
      words[0] = u32(second >> 32) ^ words[1] ^ round * 0x9E3779B9, words[1] = second;
      words[2] = u32(first >> 32) ^ words[3] ^ round * 0xBB67AE85, words[3] = first;
    }
  }
};
