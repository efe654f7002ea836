// cukern's own formats. The header of one that is registered later is included before the file.
#pragma once

#include "formats/codebook.cuh"
#include "formats/gguf.cuh"
#include "formats/int8.cuh"
#include "formats/integers.cuh"
#include "formats/minifloats.cuh"
