// Runs a grid one block at a time, and a block's threads as fibers, both in a seeded order.
//
// A thread runs until it waits or is preempted. The last one to become ready goes next, so a warp
// runs as far ahead of the others as its barriers let it, which is what brings a race out.
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <vector>

#include "launch.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulator {
namespace {

constexpr unsigned kLanes = 32, kLoadsInTurn = 512;
constexpr size_t kPage = 65536, kStackBytes = 9 * kPage;  // a guard page, and CUDA's 512 KB

struct Copy {
  void* shared;
  const void* global;
  size_t bytes, zeros, group;
};

struct Thread {
  uint3 index;
  Range stack;
  jmp_buf context;
  bool exited;
  unsigned mask;  // this and the next three are its arguments while it is in all_gather()
  const void* value;
  size_t bytes;
  void* all;
  std::deque<Copy> copies;
  size_t commits;
};

struct Warp {
  unsigned alive, waiting, gathered[kLanes];
};

struct Barrier {
  std::vector<unsigned> waiting;
  unsigned arrived;
  int line, votes, result;
};

std::vector<Thread> threads;
std::vector<Warp> warps;
Barrier barriers[16];
std::deque<unsigned> ready;  // the back runs next
unsigned current, preemptions_in_16, loads;
bool deadlocked;
jmp_buf scheduler;
std::mt19937_64 chance;

uint3 place_in(dim3 shape, uint64_t n) {
  return {unsigned(n % shape.x), unsigned(n / shape.x % shape.y), unsigned(n / shape.x / shape.y)};
}

// swapcontext() would make a system call at each switch.
[[gnu::noinline]] void suspend() {
  if (!_setjmp(threads[current].context)) _longjmp(scheduler, 1);
}

[[gnu::noinline]] void resume(unsigned thread) {
  current = thread, threadIdx = threads[thread].index, own_stack = threads[thread].stack;
  if (!_setjmp(scheduler)) _longjmp(threads[thread].context, 1);
}

// Readies whole warps one after another. Their order is random, and so is that of their lanes.
void release(std::vector<unsigned>& waiting) {
  std::vector<unsigned> by_warp[kLanes];
  std::shuffle(waiting.begin(), waiting.end(), chance);
  for (unsigned thread : waiting) by_warp[thread / kLanes].push_back(thread);
  std::shuffle(by_warp, by_warp + warps.size(), chance);
  for (const auto& lanes : by_warp) ready.insert(ready.end(), lanes.begin(), lanes.end());
  waiting.clear();
}

// Completes the all_gather() that `thread` waits in, if all of its lanes have come.
void try_gather(unsigned thread) {
  const Thread &own = threads[thread], *lanes = &threads[thread / kLanes * kLanes];
  Warp& warp = warps[thread / kLanes];
  const unsigned members = own.mask & warp.alive;
  if (members & ~warp.waiting) return;
  char* const all = static_cast<char*>(memset(own.all, launch.shared_poison, kLanes * own.bytes));
  unsigned order[kLanes], count = 0;
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    if (~members >> lane & 1) continue;
    if (lanes[lane].mask != own.mask || lanes[lane].bytes != own.bytes) return;
    memcpy(all + lane * own.bytes, lanes[lane].value, own.bytes);
    order[count++] = lane;
  }
  warp.waiting &= ~members;
  std::shuffle(order, order + count, chance);
  for (const unsigned* lane = order; lane < order + count; ++lane) {
    memmove(lanes[*lane].all, all, kLanes * own.bytes);
    warp.gathered[*lane] = members;
    ready.push_back(thread / kLanes * kLanes + *lane);
  }
}

// The same fiber serves as one thread of every block.
void run_fiber() {
  for (;;) {
    suspend();
    run_kernel(launch.arguments);
    Warp& warp = warps[current / kLanes];
    threads[current].exited = true, warp.alive &= ~(1u << current % kLanes);
    for (unsigned lane = 0; warp.waiting && lane < kLanes; ++lane) {
      if (warp.waiting >> lane & 1) try_gather(current / kLanes * kLanes + lane);
    }
  }
}

[[gnu::noinline]] void start_fiber(unsigned thread) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  auto* guard = static_cast<char*>(mmap(nullptr, kStackBytes, PROT_NONE, flags, -1, 0));
  const Range stack{guard + kPage, kStackBytes - kPage};
  if (mprotect(stack.start, stack.bytes, PROT_READ | PROT_WRITE)) fault("has no room for a stack");
  current = thread, threads[thread].index = place_in(blockDim, thread);
  threads[thread].stack = stack;
  ucontext_t fiber;
  getcontext(&fiber);
  fiber.uc_stack = {stack.start, 0, stack.bytes - thread % 64 * 64};  // spread over cache sets
  makecontext(&fiber, run_fiber, 0);
  if (!_setjmp(scheduler)) setcontext(&fiber);
}

void run_block() {
  for (Range each : {static_shared, dynamic_shared}) {
    memset(each.start, launch.shared_poison, each.bytes);
  }
  std::fill(std::begin(barriers), std::end(barriers), Barrier{});
  preemptions_in_16 = 1 << chance() % 3 * 2 & ~1;  // 0, 4 or 16
  std::vector<unsigned> all(threads.size());
  for (unsigned i = 0; i < threads.size(); ++i) {
    all[i] = i, warps[i / kLanes].alive |= 1u << i % kLanes;
    threads[i].exited = false, threads[i].copies.clear();
  }
  for (release(all); !ready.empty();) {
    const unsigned next = ready.back();
    ready.pop_back();
    resume(next);
  }
  for (unsigned i = 0; i < threads.size(); ++i) {
    if ((deadlocked = !threads[i].exited)) resume(i);  // it reports from where it waits
  }
}

[[noreturn]] void never_reached(const char* what, unsigned absent) {
  const auto [x, y, z] = threads[absent].index;
  const char* why = threads[absent].exited ? "has exited" : "waits at another";
  fault("waits at a %s that thread (%u, %u, %u) never reaches: it %s", what, x, y, z, why);
}

}  // namespace

// Just before a store, so that an update which is not atomic gets lost; and after many loads, so
// that a thread which polls lets the others go on.
void maybe_preempt(bool write) {
  if (write ? chance() % 16 >= preemptions_in_16 : ++loads % kLoadsInTurn) return;
  ready.push_front(current);
  suspend();
}

int barrier(unsigned number, unsigned expected, bool waits, int line, bool vote) {
  if (number >= std::size(barriers)) fault("uses barrier %u, and there are 16", number);
  Barrier& own = barriers[number];
  if (!own.waiting.empty() && own.line != line) never_reached("barrier", own.waiting[0]);
  own.line = line, own.votes += vote;
  if (waits) own.waiting.push_back(current);
  if (++own.arrived == expected) {
    own.result = own.votes, own.arrived = own.votes = 0;
    release(own.waiting);
  }
  if (waits) suspend();
  for (unsigned i = 0; deadlocked && i < threads.size(); ++i) {
    if (!std::count(own.waiting.begin(), own.waiting.end(), i)) never_reached("barrier", i);
  }
  if (deadlocked) fault("waits at a barrier for %u threads, more than the block has", expected);
  return own.result;
}

unsigned all_gather(unsigned mask, const void* value, size_t bytes, void* all) {
  const unsigned lane = current % kLanes, first = current - lane;
  if (~mask >> lane & 1) fault("calls a warp function with mask 0x%08x, which leaves it out", mask);
  Thread& own = threads[current];
  Warp& warp = warps[current / kLanes];
  own.mask = mask, own.value = value, own.bytes = bytes, own.all = all;
  warp.waiting |= 1u << lane;
  try_gather(current);
  suspend();
  for (unsigned i = 0; deadlocked && i < kLanes; ++i) {
    if (~(mask & warp.alive) >> i & 1) continue;
    const bool same = threads[first + i].mask == mask && threads[first + i].bytes == bytes;
    if (!same || ~warp.waiting >> i & 1) never_reached("warp's barrier", first + i);
  }
  return warp.gathered[lane];
}

// Until the wait its target holds poison, since a GPU may write it at any time.
void start_copy(void* shared, const void* global, size_t bytes, size_t zeros) {
  if (zeros < bytes) check_access(global, bytes - zeros, false, bytes);
  check_access(shared, bytes, true, bytes);
  memset(shared, launch.shared_poison, bytes);
  threads[current].copies.push_back({shared, global, bytes, zeros, threads[current].commits});
}

void commit_copies() { ++threads[current].commits; }

void await_copies(size_t groups) {
  Thread& own = threads[current];
  for (; !own.copies.empty(); own.copies.pop_front()) {
    const auto [shared, global, bytes, zeros, group] = own.copies.front();
    if (group + groups >= own.commits) break;
    memcpy(memset(shared, 0, bytes), global, bytes - zeros);
  }
}

}  // namespace emulator

int main() {
  using namespace emulator;
  map_memory();
  catch_signals();
  gridDim = dim3(launch.grid[0], launch.grid[1], launch.grid[2]);
  blockDim = dim3(launch.block[0], launch.block[1], launch.block[2]);
  chance.seed(launch.seed);
  threads.resize(blockDim.x * blockDim.y * blockDim.z);
  warps.resize((threads.size() + kLanes - 1) / kLanes);
  for (unsigned i = 0; i < threads.size(); ++i) start_fiber(i);

  // A stride that is coprime to the count visits every block once.
  const uint64_t blocks = launch.grid[0] * launch.grid[1] * launch.grid[2];
  uint64_t block = chance() % blocks, stride = chance() % blocks;
  while (std::gcd(stride, blocks) != 1) ++stride;
  for (uint64_t left = blocks; left; --left, block = (block + stride) % blocks) {
    blockIdx = place_in(gridDim, block);
    run_block();
  }
}
