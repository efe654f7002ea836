// NVIDIA's header of this name, with its code for the host.
#undef __CUDA_ARCH__
#include_next <cuda_fp8.h>
#define __CUDA_ARCH__ CUKERN_ARCH
