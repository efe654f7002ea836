// The memory of a launch, the check of each access, and the report of a fault.
//
// A kernel is compiled with -fsanitize, for the calls that this puts before every load and store.
// They come here, and not to the sanitizers' own libraries.
#include <execinfo.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <initializer_list>

#include "launch.h"

extern uint3 threadIdx, blockIdx;
extern char __executable_start[], _end[];  // between these lie constants and __device__ variables

// __shared__ means thread_local. So the program's thread-local storage is this, for which every
// extern __shared__ array is a name, and then the static ones. A gap is left between.
alignas(1024) thread_local char cukern_dynamic_shared[256 * 1024];

namespace emulator {

static const volatile void* stray;  // the address of a faulty access

void map_memory() {
  const size_t file_bytes = lseek(STDIN_FILENO, 0, SEEK_END);
  if (mmap(&launch, file_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, STDIN_FILENO, 0) != &launch) {
    fault("cannot map global memory");
  }
  const auto find_static = [](dl_phdr_info* program, size_t, void*) {
    for (auto* part = program->dlpi_phdr; part < program->dlpi_phdr + program->dlpi_phnum; ++part) {
      if (part->p_type == PT_TLS)
        static_shared.bytes = part->p_memsz - sizeof cukern_dynamic_shared;
    }
    return 1;
  };
  dl_iterate_phdr(find_static, nullptr);
  static_shared.start = shared_memory() + sizeof cukern_dynamic_shared;
  dynamic_shared = {shared_memory(), launch.dynamic_bytes};
  if (const size_t all = static_shared.bytes + dynamic_shared.bytes;
      all > launch.most_shared_bytes) {
    fault("needs %zu bytes of shared memory, and a block has %zu", all, launch.most_shared_bytes);
  }
}

char* shared_memory() { return cukern_dynamic_shared; }

void catch_signals() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // an endless kernel must not outlive Python
  static char spare[65536];          // the fault may be that the thread's own stack is full
  const stack_t stack{spare, 0, sizeof spare};
  sigaltstack(&stack, nullptr);
  struct sigaction action{};
  action.sa_handler = [](int signal) { fault("crashes (%s)", strsignal(signal)); };
  action.sa_flags = SA_ONSTACK | SA_RESETHAND;
  for (int signal : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP}) sigaction(signal, &action, nullptr);
}

// Four lines for process.py: what happened, the block and the thread, an address, and the callers.
void fault(const char* what, ...) {
  va_list values;
  va_start(values, what);
  vfprintf(stderr, what, values);
  fprintf(stderr, "\nblock (%u, %u, %u), ", blockIdx.x, blockIdx.y, blockIdx.z);
  fprintf(stderr, "thread (%u, %u, %u)\n", threadIdx.x, threadIdx.y, threadIdx.z);
  fprintf(stderr, "%zu\n", size_t(stray));
  void* callers[32];
  for (int i = 0, count = backtrace(callers, 32); i < count; ++i) {
    fprintf(stderr, "%zx ", size_t(callers[i]) - 1);
  }
  fflush(stdout);
  _exit(CUKERN_FAULT_STATUS);
}

void check_access(const volatile void* address, size_t bytes, bool write, size_t alignment) {
  if (own_stack.holds(address, bytes) || !bytes) return;
  const auto refuse = [&](const char* where) {
    stray = address;
    fault("%s %zu byte%s %s", write ? "writes" : "reads", bytes, bytes > 1 ? "s" : "", where);
  };
  if (uintptr_t(address) % alignment) refuse("at a misaligned address");
  if (Range{reinterpret_cast<char*>(&launch), launch.global_bytes}.holds(address, bytes)) {
    const char* rights = reinterpret_cast<const char*>(uintptr_t(address) + launch.global_bytes);
    for (size_t i = 0; i < bytes; ++i) {
      if (rights[i] == kNone || (rights[i] == kBetween && write)) refuse("outside its arrays");
      if (rights[i] == kRead && write) refuse("of an input");
    }
  } else if (!dynamic_shared.holds(address, bytes) && !static_shared.holds(address, bytes) &&
             !Range{__executable_start, size_t(_end - __executable_start)}.holds(address, bytes)) {
    const Range around_shared{shared_memory() - (1 << 20), 2 << 20};
    refuse(around_shared.holds(address, 0) ? "outside its shared memory" : "outside its arrays");
  }
  maybe_preempt(write);
}

extern "C" {

#define HOOKS(kind, bytes)                                                      \
  void __tsan_##kind##read##bytes(void* at) { check_access(at, bytes, false); } \
  void __tsan_##kind##write##bytes(void* at) { check_access(at, bytes, true); }
#define HOOKS_OF(kind) HOOKS(kind, 1) HOOKS(kind, 2) HOOKS(kind, 4) HOOKS(kind, 8) HOOKS(kind, 16)
HOOKS_OF()
HOOKS_OF(unaligned_)

void __tsan_read_range(void* at, size_t bytes) { check_access(at, bytes, false); }
void __tsan_write_range(void* at, size_t bytes) { check_access(at, bytes, true); }
void* __tsan_memset(void* to, int byte, size_t bytes) {
  check_access(to, bytes, true);
  return memset(to, byte, bytes);
}
void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  check_access(from, bytes, false), check_access(to, bytes, true);
  return memmove(to, from, bytes);
}
void* __tsan_memcpy(void* to, void* from, size_t bytes) { return __tsan_memmove(to, from, bytes); }
void __tsan_init() {}
void __tsan_func_entry() {}
void __tsan_func_exit() {}

// A thread's own variables are in registers on a GPU, where they have no alignment to miss.
struct Mismatch {
  const void *file, *line_and_column, *type;
  unsigned char log2_alignment;
};
void __ubsan_handle_type_mismatch_v1(const Mismatch* access, void* at) {
  check_access(at, 1 << access->log2_alignment, false, 1 << access->log2_alignment);
}
void __ubsan_handle_out_of_bounds(void*, long index) {
  fault("indexes outside an array, at [%d]", int(index));
}
void __assert_fail(const char* claim) { fault("fails the assertion %s", claim); }

// C++ leaves these undefined, and a CPU's result is not a GPU's.
void __ubsan_handle_divrem_overflow() { fault("divides an integer by zero"); }
void __ubsan_handle_shift_out_of_bounds() { fault("shifts by more bits than the type has"); }
void __ubsan_handle_float_cast_overflow() {
  fault("casts a float to an integer that it overflows");
}
void __ubsan_handle_missing_return() { fault("leaves a function without returning a value"); }

}  // extern "C"
}  // namespace emulator
