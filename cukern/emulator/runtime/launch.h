// The state that the runtime's two halves share.
#pragma once

#include <cstdint>

#include "emulator.h"

namespace emulator {

struct Range {
  char* start;
  size_t bytes;

  bool holds(const volatile void* first, size_t count) const {
    return count <= bytes && uintptr_t(first) - uintptr_t(start) <= bytes - count;
  }
};

// The start of the file of global memory, as process.py writes it.
struct Launch {
  uint64_t grid[3], block[3], dynamic_bytes, most_shared_bytes, shared_poison, seed;
  uint64_t global_bytes;  // the file has as many again: for each byte, what may be done with it
  char arguments[];
};
// A vector load may cover the bytes between the elements of a strided array.
enum Rights : char { kNone, kBetween, kRead, kWrite };
inline Launch& launch = *reinterpret_cast<Launch*>(CUKERN_GLOBAL_MEMORY);

inline Range static_shared, dynamic_shared, own_stack;

void map_memory();
void catch_signals();
void maybe_preempt(bool write);

}  // namespace emulator
