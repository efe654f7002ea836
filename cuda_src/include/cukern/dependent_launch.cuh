// For a Kernel with dependent_launch=True: await_earlier_kernels() and admit_next_kernel().
#pragma once

#include "../../ptx/dependent_launch.cuh"
