// Frames of bytes to normalised patches, a row each, in merge-group order.
//
// A block stages a strip of neighbouring patches in shared memory. All patches have one form, so a
// thread owns the same few columns of each: it works out once where their bytes lie and which
// channels they are, and is then left with a load and some arithmetic for each element.
#include "patchify/filter.cuh"
#include "patchify/image.cuh"
#include "ptx/dependent_launch.cuh"

constexpr int kMostThreads = 512;
constexpr int kMaxChannels = 64;

struct Channel {
  float mean, deviation, reciprocal;

  // (byte / 255 - mean) / deviation, with the bits of those three float32 operations.
  __device__ float normalise(u32 byte) const {
    // Read as a float, it is byte * 2^-149: no cast. The two factors sum to 2^126 / 255.
    const float tiny = __uint_as_float(byte);
    const float level = multiply_add(tiny, 0x1.010102p118f, multiply(tiny, -0x1.fdfdfep93f));
    const float centred = multiply_add(level, 0x1p23f, -mean);
    // A product, corrected by its exact remainder, rounds as the quotient does unless something
    // overflows or underflows. The host's bounds on the mean and the deviation rule that out.
    const float estimate = multiply(centred, reciprocal);
    return multiply_add(multiply_add(-estimate, deviation, centred), reciprocal, estimate);
  }
};

struct Channels {
  Channel of[kMaxChannels];
};

// The grid of patches, and which pixel each column of a patch's row stands for.
struct Patches {
  SmallDivisor side, merge;
  SmallDivisor run;  // the columns of one channel or, with channels last, of one pixel
  int depth, down, across;
  bool channels_last;

  struct Element {
    int frame, y, x, channel;
  };
  __device__ Element element(int column) const {
    const int slow = column / run, fast = column % run;
    const int pixel = channels_last ? slow : fast, line = pixel / side;
    return {line / side, line % side, pixel % side, channels_last ? fast : slow};
  }

  __device__ i64 row(int t, int y, int x) const {
    const int below = y % merge, beside = x % merge;
    return (i64(t) * down + y - below) * across + i64(x - beside + below) * merge.value + beside;
  }
};

// A block's patches. Each pitch in shared memory has the phase of its stride: see stage_lines.
struct Strip {
  SmallDivisor vectors;  // that may cover a line
  SmallDivisor team;     // the threads that share a patch
  int patches, share;    // of the block, and of each team
  int frame_pitch, plane_pitch, line_pitch;
};

// As stage_lines, for the lines from `top` on that a vertical pass would make of those at `source`.
// Those must be whole, aligned vectors.
__device__ inline void stage_blended(u8* to, const Strip& strip, const u8* source, i64 stride,
                                     const Filter& filter, const int* table, int top, int lines,
                                     int bytes) {
#pragma unroll 1
  for (int i = threadIdx.x; i < lines * strip.vectors.value; i += blockDim.x) {
    const int line = i / strip.vectors, at = i % strip.vectors * kVectorBytes - phase(source);
    if (at >= bytes) continue;
    *reinterpret_cast<Vector<u8>*>(to + line * strip.line_pitch + at) = blend_lines(
        filter, table, top + line, [&](int n) { return load(source + at + n * stride); });
  }
}

// A thread stores N elements at a time. With kResize, the image still needs its vertical pass.
template <class T, int N, bool kResize>
__global__ void __launch_bounds__(kMostThreads, 2)
    patchify(const u8* pixels, Image image, Patches patches, Tiling tiling, Channels channels,
             Rows<T> out, Strip strip, const int* table, Filter filter) {
  extern __shared__ __align__(kVectorBytes) u8 shared[];
  const auto [across, y, t] = tiling[blockIdx.x];
  const int side = patches.side.value, patch_bytes = side * image.step;
  const int left = across * strip.patches, top = y * side, start = left * patch_bytes;
  const int count = min(patches.across - left, strip.patches);
  const int bytes = min(image.line_bytes - start, count * patch_bytes);
  const int first_frame = t * patches.depth;
  const int frames = min(image.frames - first_frame, patches.depth);  // the rest repeat the last
  const int skew = phase(pixels + image.line(first_frame, 0, top) + start);
  await_earlier_kernels();

#pragma unroll 1
  for (int sheet = 0; sheet < frames * image.planes.value; ++sheet) {
    const int frame = sheet / image.planes, plane = sheet % image.planes;
    u8* const to = shared + skew + frame * strip.frame_pitch + plane * strip.plane_pitch;
    const i64 from = image.line(first_frame + frame, plane, kResize ? 0 : top) + start;
    if constexpr (kResize) {
      stage_blended(to, strip, pixels + from, image.line_stride, filter, table, top, side, bytes);
    } else {
      stage_lines(to, strip.line_pitch, pixels, image, from, side, bytes);
    }
  }
  cp_async_wait_all();
  __syncthreads();

  const int thread = threadIdx.x, merge = patches.merge.value;
  const int begin = thread / strip.team * strip.share, end = min(begin + strip.share, count);
  if (begin >= end) return;
  const i64 to_next_group = (i64(merge - 1) * merge + 1) * out.stride;
#pragma unroll 1
  for (int column = thread % strip.team * N; column < out.columns.value;
       column += strip.team.value * N) {
    int offsets[N];
    Channel own[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Patches::Element e = patches.element(column + i);
      offsets[i] = skew + min(e.frame, frames - 1) * strip.frame_pitch +
                   image.plane_of(e.channel) * strip.plane_pitch + e.y * strip.line_pitch +
                   e.x * image.step + image.byte_of(e.channel);
      own[i] = channels.of[e.channel];
    }
    T* target = out.data + patches.row(t, y, left + begin) * out.stride + column;
    int beside = (left + begin) % patches.merge;  // its place across its merge group
#pragma unroll 1
    for (int at = begin * patch_bytes; at < end * patch_bytes; at += patch_bytes) {
      store(target,
            Vector<T, N>::of([&](int i) { return own[i].normalise(shared[at + offsets[i]]); }));
      beside = beside + 1 < merge ? beside + 1 : 0;
      target += beside ? out.stride : to_next_group;
    }
  }
}

// For rows that are not whole vectors, and patches too large for shared memory.
template <class T>
__global__ void patchify_elements(const u8* pixels, Image image, Patches patches, Tiling tiling,
                                  Channels channels, Rows<T> out) {
  const auto [across, y, t] = tiling[blockIdx.x];
  const int x = across * blockDim.y + threadIdx.y, side = patches.side.value;
  if (x >= patches.across) return;
  T* const row = out.row(patches.row(t, y, x));
  await_earlier_kernels();

  for (int column = threadIdx.x; column < out.columns.value; column += blockDim.x) {
    const Patches::Element e = patches.element(column);
    const int frame = min(t * patches.depth + e.frame, image.frames - 1);
    const u8* const line = pixels + image.line(frame, image.plane_of(e.channel), y * side + e.y);
    const u8 byte = line[(x * side + e.x) * image.step + image.byte_of(e.channel)];
    row[column] = convert<T>(channels.of[e.channel].normalise(byte));
  }
}
