// out = x @ W.T + bias on Hopper, for a weight in tiles (tiles.cuh) and 16-bit x.
//
// The product is taken transposed. Decoded weights are wgmma's A operand, which can stay in
// registers, and the tokens are its columns, which can be as few as 8. A job is some strips of W
// against kTokens tokens. In each block one thread, the producer, keeps a ring of stages in shared
// memory full through the copy engine, which also pads every edge with zeros. The consumers, a
// warp for each strip, decode and multiply.
//
// A small layer has too few jobs to fill the GPU, so K is split too: between layers of warps in a
// block, and between the blocks of a cluster. The parts meet in shared memory, in a fixed order.
#include "ptx.cuh"
#include "rows.cuh"
#include "tensor_map.cuh"

struct Table {
  u16 bits[16];
};

// From cukern/ops/schedule.py.
struct Schedule {
  u32 strips;  // of a job, in whole warpgroups
  u32 layers;  // of warps, which share a stage's columns
  u32 row_blocks, token_blocks;
  u32 depth;        // the stages in all of K
  u32 stages;       // in the ring
  u32 stage_bytes;  // x, as [layers * kSteps][kTokens][64]; then the tiles, strip by strip
  u32 ahead;        // the stages past the ring to ask L2 for, at the start
};

// The threads that must fit a multiprocessor, in one block or two. This caps their registers.
__host__ __device__ constexpr int most_threads(int tokens, int steps) {
  if (tokens > 64) return tokens > 128 ? 384 : 512;
  return tokens <= 16 || tokens * steps <= 32 ? 896 : 640;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "fragments.cuh"
#include "ring.cuh"

constexpr int kMaxStages = 12;
constexpr int kBand = 4;  // token blocks that are worked on together, so that their x stays in L2
constexpr int kLead = 4;  // the next kernel starts when this many stages are left to ask for

enum Meeting { kPrepared = 1, kMultiplied, kShared };

struct Barriers {
  Barrier full[kMaxStages], empty[kMaxStages], delivered;
};

template <class T, int kScales, int kTokens, int kSteps>
struct Block {
  using Codes = Decoder<T, kScales>;
  static constexpr int kXBytes = kTokens * kTileColumns * sizeof(T);  // beside one tile

  struct Job {
    u32 strip, token;  // the first of each
  };

  struct Seat {
    u32 strip, layer;  // of a consumer warp
  };

  u8* shared;  // the decoder's table, then the ring; and at the end, the parts of a split sum
  Barriers& barriers;
  const Schedule& schedule;
  // The blocks of a cluster lie along x, and each takes these stages of every job.
  u32 begin = schedule.depth * blockIdx.x / gridDim.x;
  u32 end = schedule.depth * (blockIdx.x + 1) / gridDim.x;
  u32 jobs = schedule.row_blocks * schedule.token_blocks;
  u32 tiles_deep = schedule.layers * kSteps;

  __device__ u8* x_of(u32 stage) const {
    return shared + Codes::kSharedBytes + stage * schedule.stage_bytes;
  }

  __device__ u8* tiles_of(u32 stage) const { return x_of(stage) + tiles_deep * kXBytes; }

  __device__ Job job(u32 index) const {
    if (schedule.token_blocks == 1) return {index * schedule.strips, 0};
    const u32 per_band = kBand * schedule.row_blocks;
    const u32 first = index / per_band * kBand, within = index % per_band;
    const u32 width = min(kBand, schedule.token_blocks - first);
    return {within / width * schedule.strips, (first + within % width) * kTokens};
  }

  __device__ void produce(const TensorMap& tiles, const TensorMap& x) const {
    const u64 policy = l2_policy(schedule.token_blocks == 1);
    const u32 bytes = tiles_deep * (kXBytes + schedule.strips * kTileBytes<kScales>);
    Job now = job(blockIdx.y);
    const auto fetch_tiles = [&](u32 stage, u32 k) {
      barriers.full[stage].arrive_expecting(bytes);
      tiles.copy(tiles_of(stage), 0, k * tiles_deep, now.strip, barriers.full[stage], policy);
    };
    const auto fetch_x = [&](u32 stage, u32 k) {
#pragma unroll 1
      for (u32 i = 0; i < tiles_deep; ++i) {
        const u32 column = (k * tiles_deep + i) * kTileColumns;
        x.copy(x_of(stage) + i * kXBytes, column, now.token, barriers.full[stage]);
      }
    };

    // The tiles are the layer's own, and were complete when it was made. So unlike all else, they
    // may be read while the kernel before this one still runs.
    x.warm();
    const u32 early = min(schedule.stages, end - begin);
    Turn turn;
#pragma unroll 1
    for (u32 i = 0; i < early; ++i, turn.advance(schedule.stages)) fetch_tiles(i, begin + i);
    await_earlier_kernels<false>();
#pragma unroll 1
    for (u32 i = 0; i < early; ++i) fetch_x(i, begin + i);
    // No stage will be free until x has come, and memory would stand idle meanwhile.
    u32 k = begin + early;
#pragma unroll 1
    for (u32 later = k; later < min(end, k + schedule.ahead); ++later) {
      tiles.prefetch_to_l2(0, later * tiles_deep, now.strip);
    }

    for (u32 index = blockIdx.y; index < jobs; index += gridDim.y, k = begin) {
      now = job(index);
#pragma unroll 1
      for (; k < end; ++k, turn.advance(schedule.stages)) {
        if (index + gridDim.y >= jobs && end - k <= kLead) admit_next_kernel();
        barriers.empty[turn.stage].wait(turn.parity ^ 1);
        fetch_tiles(turn.stage, k);
        fetch_x(turn.stage, k);
      }
    }
    admit_next_kernel();
  }

  // A warp's part of one job. Two batches of Fragments take turns: one is decoded while the other
  // is multiplied. A batch is a whole tile where the sums leave registers enough, or else half.
  __device__ void multiply(const Codes& codes, Seat seat, Turn& turn, Sums<kTokens>& sums) const {
    constexpr int kBatch = kTokens <= 32 && kSteps > 1 ? 4 : 2;
    const u32 first_tile = seat.layer * kSteps;
    const u32 tiles_offset = (seat.strip * tiles_deep + first_tile) * kTileBytes<kScales>;
    const auto release = [&](u32 stage) {
      if (codes.in_first_lane()) barriers.empty[stage].arrive();
    };

    u32 previous = 0;
    wgmma_settle(sums);
#pragma unroll 1
    for (u32 k = begin; k < end; ++k, previous = turn.stage, turn.advance(schedule.stages)) {
      barriers.full[turn.stage].wait(turn.parity);
      const u8* tiles = tiles_of(turn.stage) + tiles_offset;
      const u64 x = swizzled_operand(shared_address(x_of(turn.stage)) + first_tile * kXBytes);
      typename Codes::Tile tile;
#pragma unroll
      for (int batch = 0; batch < 4 * kSteps / kBatch; ++batch) {
        const int step = batch * kBatch / 4, first = batch * kBatch % 4;
        if (first == 0) tile = codes.load(tiles + step * kTileBytes<kScales>);
        Fragment weights[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) codes.decode(tile, first + i, weights[i]);

        wgmma_fence(weights);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int offset = step * kXBytes + (first + i) * 16 * sizeof(T);
          wgmma<T, kTokens>(sums, weights[i], x + offset / 16);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (batch == 0 && k != begin) release(previous);
      }
    }
    wgmma_wait<0>();
    release(previous);
    wgmma_settle(sums);
  }

  // Adds up the parts of a split job, which is then the block's only one. True for the warps that
  // end up with the whole; the others have nothing more to do.
  __device__ bool gather(Seat seat, Sums<kTokens>& sums) const {
    using Part = float4[kTokens / 8][kWarpSize];
    const u32 lane = threadIdx.x % kWarpSize, strips = schedule.strips;
    const auto four = [&](int i) {
      return float4{sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
    };
    const auto add_parts = [&](const Part* parts, u32 count) {
#pragma unroll 1
      for (const Part* part = parts; part < parts + count; ++part) {
#pragma unroll
        for (int i = 0; i < kTokens / 8; ++i) {
          const auto [a, b, c, d] = (*part)[i][lane];
          sums[4 * i] += a, sums[4 * i + 1] += b, sums[4 * i + 2] += c, sums[4 * i + 3] += d;
        }
      }
    };

    Part* parts = reinterpret_cast<Part*>(shared);
    if (const u32 others = schedule.layers - 1, warps = strips * schedule.layers; others) {
      meet(kMultiplied, warps);
      if (seat.layer) {
        Part& part = parts[seat.strip * others + seat.layer - 1];
#pragma unroll
        for (int i = 0; i < kTokens / 8; ++i) part[i][lane] = four(i);
        pass(kShared, warps);
        return false;
      }
      meet(kShared, warps);
      add_parts(parts + seat.strip * others, others);
      parts += strips * others;
    }

    const u32 blocks = gridDim.x, rank = blockIdx.x, others = blocks - 1;
    if (!others) return true;
    // The strips are dealt out among the blocks. Each has room for a part from each of the others.
    const u32 owner = seat.strip % blocks, owned = (strips + others - rank) / blocks;
    parts += seat.strip / blocks * others;
    if (threadIdx.x == 0) barriers.delivered.arrive_expecting(owned * others * sizeof(Part));
    cluster_meet();  // every block has done with its table and its ring
    if (owner != rank) {
      const Part& part = parts[rank - (rank > owner)];
#pragma unroll
      for (int i = 0; i < kTokens / 8; ++i)
        send(owner, &part[i][lane], four(i), barriers.delivered);
      return false;
    }
    barriers.delivered.wait_for_cluster();
    add_parts(parts, others);
    return true;
  }

  __device__ void consume(const Codes& codes, Seat seat, const float* factors, float gain,
                          const float* bias, const Rows<T>& out) const {
    const u32 lane = threadIdx.x % kWarpSize, rows = out.columns.value, tokens = out.count;
    const bool in_pairs = (phase(out.data) | out.stride | rows) % 2 == 0;
    Turn turn;
    for (u32 index = blockIdx.y; index < jobs; index += gridDim.y) {
      const Job now = job(index);
      const u32 row = (now.strip + seat.strip) * kStripRows + lane / 4 * 2;
      float factor[2], offset[2];  // loaded here, to be at hand when the sums are
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        factor[r] = factors[min(row + r, rows - 1)];
        offset[r] = bias ? bias[min(row + r, rows - 1)] : 0.0f;
      }

      Sums<kTokens> sums = {};
      multiply(codes, seat, turn, sums);
      if (!gather(seat, sums)) return;

      // The thread has two neighbouring tokens of every eight.
      const u32 token = now.token + lane % 4 * 2;
      const int left = row < rows ? tokens - token : 0;
      const auto write = [&](auto store) {
        T* to = out.data + token * out.stride + row;
#pragma unroll
        for (int i = 0; i < kTokens / 4; to += (i++ % 2 ? 7 : 1) * out.stride) {
          const auto value = [&](int r) {
            return fmaf(sums[i / 2 * 4 + i % 2 + 2 * r] * gain, factor[r], offset[r]);
          };
          store(i / 2 * 8 + i % 2 < left, to, Pair<T>::of(value(0), value(1)).bits);
        }
      };
      if (in_pairs) {
        write([](bool inside, T* to, u32 pair) { store_if(inside, to, pair); });
      } else {
        write([&](bool inside, T* to, u32 pair) {
          store_if(inside, to, u16(pair));
          store_if(inside && row + 1 < rows, to + 1, u16(pair >> 16));
        });
      }
    }
  }
};
#endif

// A weight is gain * factors[row] * its scale * table[code]. Without scales it is int8. A warp
// takes kSteps tiles from each stage.
template <class T, int kScales, int kTokens, int kSteps>
__global__ void __launch_bounds__(most_threads(kTokens, kSteps), 1)
    quantized_linear_tiled(const __grid_constant__ TensorMap tiles,
                           const __grid_constant__ TensorMap x, const __grid_constant__ Table table,
                           const float* factors, float gain, const float* bias, Rows<T> out,
                           Schedule schedule) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // 128 sums a thread fit only with the registers that a whole warpgroup of producers gives up.
  constexpr bool kBorrows = kTokens == 256;
  extern __shared__ __align__(1024) u8 shared[];  // the swizzle repeats every 1024 bytes
  __shared__ Barriers barriers;
  const Block<T, kScales, kTokens, kSteps> block{shared, *uniform(&barriers), schedule};
  const u32 warp = uniform(threadIdx.x / kWarpSize), consumers = schedule.strips * schedule.layers;

  if (warp >= consumers) {
    if constexpr (kBorrows) keep_registers<40>();
    if (warp > consumers) return;
    if (const u32 lane = threadIdx.x % kWarpSize; lane < kMaxStages) {
      barriers.full[lane].init(1);
      barriers.empty[lane].init(consumers);
      if (lane == 0) barriers.delivered.init(1);
      Barrier::publish();
    }
    __syncwarp();
    pass(kPrepared, consumers + 1);
    if (elected()) block.produce(tiles, x);
  } else {
    if constexpr (kBorrows) claim_registers<232>();
    const auto codes = Decoder<T, kScales>::prepare(shared, table.bits, consumers * kWarpSize);
    const u32 layer = uniform(warp / schedule.strips);
    meet(kPrepared, consumers + 1);
    await_earlier_kernels<false>();
    block.consume(codes, {warp - layer * schedule.strips, layer}, factors, gain, bias, out);
  }
#else
  await_earlier_kernels();
  __trap();  // no plan chooses this kernel for such a target
#endif
}
