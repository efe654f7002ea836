// What the emulator's runtime offers to a kernel's code.
#pragma once

#include <stddef.h>
#include <vector_types.h>

namespace emulator {

// One thread's call of the kernel, which program.py defines. All of it is inlined, since GCC does
// not instrument a struct that goes straight from memory to a call, or from a call to memory.
[[gnu::flatten]] void run_kernel(const char* arguments);

// A parameter's value, from bytes that may not be aligned for it.
template <class T>
T argument(const char* bytes) {
  alignas(T) char aligned[sizeof(T)];
  __builtin_memcpy(aligned, bytes, sizeof(T));
  return *reinterpret_cast<T*>(aligned);
}

// The first argument only tells the kernel's types. A call through it might not be inlined.
template <auto kKernel, class... Parameters, class... Places>
void call(void (*)(Parameters...), Places... places) {
  kKernel(argument<Parameters>(places)...);
}

// Ends the launch. `what` is a printf format that says what the calling thread does wrong.
[[noreturn]] void fault(const char* what, ...);

// Checks an access that the compiler does not instrument. Other threads may run meanwhile.
void check_access(const volatile void* address, size_t bytes, bool write, size_t alignment = 1);

// Arrives at a barrier for `threads`, all of which must give the same `line`. If the caller
// `waits`, this gives the sum of their votes.
int barrier(unsigned number, unsigned threads, bool waits, int line = 0, bool vote = false);

// Waits for the lanes in `mask`, and gives each one's value in `all`. A lane that is not in the
// mask or has exited gives poison. The result is the mask of the others.
unsigned all_gather(unsigned mask, const void* value, size_t bytes, void* all);

// The calling thread's cp.async. Each commit closes a group, and `groups` may stay in flight.
void start_copy(void* shared, const void* global, size_t bytes, size_t zeros);
void commit_copies();
void await_copies(size_t groups);

char* shared_memory();

}  // namespace emulator
