// Frames of bytes, as the kernels address them. cukern/ops/patchify/image.py fills these structs.
#pragma once

#include "common/rows.cuh"
#include "common/vector.cuh"

// A frame is one plane of interleaved channels, or a plane for each channel. A plane is `height`
// lines of bytes, in which a pixel starts every `step`. That covers channel-first frames, crops,
// BGR read as RGB, and three channels out of four. Offsets count bytes from the first element.
struct Image {
  i64 origin, frame_stride, plane_stride, line_stride;
  i64 low, high;  // the array's lowest byte, and one past its highest
  SmallDivisor planes;
  int frames, height, line_bytes;
  int step, first_channel, channel_step;

  __device__ i64 line(int frame, int plane, int y) const {
    return origin + frame * frame_stride + plane * plane_stride + y * line_stride;
  }
  // A sheet is one plane of one frame.
  __device__ i64 line(int sheet, int y) const { return line(sheet / planes, sheet % planes, y); }
  __device__ int plane_of(int channel) const { return planes.value > 1 ? channel : 0; }
  __device__ int byte_of(int channel) const { return first_channel + channel * channel_step; }
};

// Numbers the pieces of a stack of rectangles. A grid's own y and z stop at 65,535.
struct Tiling {
  SmallDivisor across, down;

  struct Place {
    int x, y, z;
  };
  __device__ Place operator[](int index) const {
    const int row = index / across;
    return {index % across, row % down, row / down};
  }
};

// Has the block start copying `bytes` of each of `lines` lines into shared memory, as the aligned
// vectors that cover them. So that those are aligned at both ends, `to` must have the phase of
// `pixels + from`, and `pitch` that of the line stride. A warp takes a line at a time.
__device__ inline void stage_lines(u8* to, int pitch, const u8* pixels, const Image& image,
                                   i64 from, int lines, int bytes) {
  const int warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
  const u8 *const low = pixels + image.low, *const high = pixels + image.high;
  const u8* source = pixels + from + warp * image.line_stride;
#pragma unroll 1
  for (int line = warp; line < lines; line += warps, source += warps * image.line_stride) {
    u8* const target = to + line * pitch;
#pragma unroll 1
    for (int at = threadIdx.x % kWarpSize * kVectorBytes - phase(source); at < bytes;
         at += kWarpSize * kVectorBytes) {
      if (source + at >= low && source + at <= high - kVectorBytes) {
        cp_async(target + at, source + at);
      } else {  // the array starts or ends within this vector
#pragma unroll 1
        for (int b = max(at, 0); b < min(at + kVectorBytes, bytes); ++b) target[b] = source[b];
      }
    }
  }
}
