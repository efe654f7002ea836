// griddepcontrol, by which a kernel overlaps its start with the end of the one before it.
#pragma once

#if __CUDA_ARCH__ >= 900
constexpr bool kDependentLaunch = true;
#else
constexpr bool kDependentLaunch = false;
#endif

// Lets the next kernel start, once a thread of every block has called this or the block has ended.
__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Programmatic dependent launch, on sm_90 and later. A kernel whose declaration `overlaps` may
// start while the one before it still runs, which hides its launch and its index arithmetic. It
// must call this before it reads or writes any global memory. Its pointers must not be
// __restrict__, which would let the compiler move loads above the wait.
template <bool kAdmitNext = true>
__device__ void await_earlier_kernels() {
  if (kAdmitNext) admit_next_kernel();
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
