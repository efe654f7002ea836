// x @ W.T and its epilogue on Hopper, for a weight in tiles (tiles.cuh) and 16-bit x. W may be a
// stack of experts: see products.cuh.
//
// The product is taken transposed. Decoded weights are wgmma's A operand, which can stay in
// registers, and the tokens are its columns, which can be as few as 8. A job (jobs.cuh) has
// kTokens tokens. Blocks are warp-specialized. One thread, the producer,
// keeps the pipeline stages full by TMA, which also pads every edge with zeros. The consumers, a
// warp for each strip, decode and multiply.
//
// With the fewest tokens, decoding is the limit, and the consumers multiply by mma.sync instead.
// That leaves more issue slots to the decoder, and lets a job have any number of strips, since no
// warp waits for the rest of a warpgroup.
//
// A small layer has too few jobs to fill the GPU, so it takes split-K: among a block's warps, and
// among a cluster's blocks. Both reduce in shared memory, in a fixed order.
//
// A single token that is to be normalised is not in the stages: see single_token.cuh.
//
//   shared memory  | the decoder's table | any such token | stage 0 | stage 1 | ... |
//   a stage        | x: [tiles_deep][tokens][64]  | W: [strips][tiles_deep] tiles |
//
// A stage is tiles_deep = warp_splits * kSteps tiles along K, of which each warp takes kSteps.
// Those are whole spans of the decoder.
#include "common/pipeline.cuh"
#include "linear/decoders.cuh"
#include "linear/products.cuh"
#include "ptx/cluster.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/tma.cuh"

// From cukern/ops/quantized_linear/hopper_schedule.py.
struct HopperSchedule {
  Jobs jobs;        // for wgmma, their strips are whole warpgroups
  u32 warp_splits;  // of K, within a block
  u32 k_blocks;     // the stages in all of K
  u32 stages, stage_bytes;
  u32 prefetch_stages;  // past the pipeline, into L2, at the start
  u32 token_bytes;      // of the product's SingleToken, or 0 if x is in the stages
  u32 whole_k_blocks;   // k_blocks, less one if K ends within a tile
};

// TMA's two views of x. Either may be missing, if no stage needs it.
struct MapsOfX {
  // The axes are column, token and tile, so that one copy fills a stage.
  const TensorMap& tiled;
  // Whole rows, whose ends TMA pads even within a tile. A copy takes only one tile's columns.
  const TensorMap& rows;
};

// Whether the consumers multiply by mma.sync. Each warp then loads x from shared memory for itself,
// and a decoder's table lookups leave little bandwidth for that.
template <class Decoder, int kTokens>
constexpr bool kByMma = kTokens <= (Decoder::kSharedBytes ? 8 : 16);

// The threads that must fit a multiprocessor, in one block or two. This caps their registers.
__host__ __device__ constexpr int most_threads(int tokens, int steps) {
  if (tokens <= 8) return 1024;
  if (tokens > 64) return tokens > 128 ? 384 : 512;
  return tokens <= 16 || tokens * steps <= 32 ? 896 : 640;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "ptx/wgmma.cuh"

constexpr int kMaxStages = 12;
constexpr int kLead = 4;  // the next kernel starts when this many stages are left to ask for

// A tile in shared memory.
struct SharedTile {
  const u8* bytes;

  template <int kWords>
  __device__ void read(u32 offset, u32 (&words)[kWords]) const {
    const auto vector = load<float, kWords>(reinterpret_cast<const float*>(bytes + offset));
    memcpy(words, vector.words, sizeof words);
  }

  __device__ void read(u32 offset, HalfWord& half) const {
    half.bits = *reinterpret_cast<const u16*>(bytes + offset);
  }
};

struct Barriers {
  Barrier full[kMaxStages], empty[kMaxStages], delivered;
};

template <class T, class Decoder, class Product, int kJobTokens, int kSteps>
struct Block {
  static constexpr int kTokens = kJobTokens < 8 ? 8 : kJobTokens;  // an accumulator's columns
  static constexpr int kLineBytes = kTileColumns * sizeof(T);      // of one token, beside one tile
  static constexpr bool kMayKeepToken = kJobTokens == 1 && !Product::kGrouped;
  static constexpr int kXBytes = kJobTokens * kLineBytes;

  u8* shared;  // split-K's partial sums overwrite it at the end
  Barriers& barriers;
  const Product& product;
  const HopperSchedule& schedule;
  u32 tile_bytes;
  // The blocks of a cluster lie along x, and each takes these stages of every job. A grouped
  // product has no clusters.
  u32 begin = Product::kGrouped ? 0 : schedule.k_blocks * blockIdx.x / gridDim.x;
  u32 end =
      Product::kGrouped ? schedule.k_blocks : schedule.k_blocks * (blockIdx.x + 1) / gridDim.x;
  u32 most_jobs = schedule.jobs.row_blocks * schedule.jobs.token_blocks,
      strips = schedule.jobs.strips;
  u32 tiles_deep = schedule.warp_splits * kSteps;
  u32 token_bytes = kMayKeepToken ? schedule.token_bytes : 0;
  u32 stage_x_bytes = token_bytes ? 0 : tiles_deep * kXBytes;

  __device__ u8* token() const { return shared + Decoder::kSharedBytes; }

  __device__ u8* x_of(u32 stage) const {
    return token() + token_bytes + stage * schedule.stage_bytes;
  }

  __device__ u8* tiles_of(u32 stage) const { return x_of(stage) + stage_x_bytes; }

  __device__ u32 job_count() const {
    return Product::kGrouped ? product.job_count(schedule.jobs) : most_jobs;
  }

  __device__ auto job(u32 index) const {
    return product.template job<kTokens>(schedule.jobs, index);
  }

  __device__ void produce(const TensorMap& tiles, MapsOfX x) const {
    if (Product::kGrouped) tiles.prefetch_descriptor();
    product.await_jobs();
    const u32 jobs = job_count();
    const u64 policy = l2_policy(product.reads_once(schedule.jobs));
    const u32 bytes = stage_x_bytes + tiles_deep * strips * tile_bytes;
    auto now = job(blockIdx.y);
    if (Product::kGrouped && blockIdx.y >= jobs) return;
    const auto fetch_tiles = [&](u32 stage, u32 k) {
      barriers.full[stage].arrive_expecting(bytes);
      tiles.copy(tiles_of(stage), 0, k * tiles_deep, first_tiled_strip(product, now),
                 barriers.full[stage], policy);
    };
    const auto fetch_x = [&](u32 stage, u32 k) {
      Barrier& full = barriers.full[stage];
      if (token_bytes) return;
      if (k < schedule.whole_k_blocks) {
        return x.tiled.copy(x_of(stage), 0, now.token, k * tiles_deep, full);
      }
#pragma unroll 1
      for (u32 i = 0; i < tiles_deep; ++i) {
        const u32 column = (k * tiles_deep + i) * kTileColumns;
        x.rows.copy(x_of(stage) + i * kXBytes, column, now.token, 0, full);
      }
    };
    const auto is_nearly_done = [&](u32 index, u32 k) {
      return index + gridDim.y >= jobs && end - k <= kLead;
    };

    // The tiles are the layer's own, and were complete when it was made. So unlike all else, they
    // may be read while the kernel before this one still runs.
    if (!token_bytes && begin < schedule.whole_k_blocks) x.tiled.prefetch_descriptor();
    if (!token_bytes && end > schedule.whole_k_blocks) x.rows.prefetch_descriptor();
    const u32 early = min(schedule.stages, end - begin);
    PipelineState state;
#pragma unroll 1
    for (u32 i = 0; i < early; ++i, state.advance(schedule.stages)) fetch_tiles(i, begin + i);
    // No stage will be free until x has come, and memory would stand idle meanwhile. A token that
    // stays in shared memory takes longest, so these requests then go before the wait.
    u32 k = begin + early;
    const auto prefetch_tiles = [&] {
#pragma unroll 1
      for (u32 later = k; later < min(end, k + schedule.prefetch_stages); ++later) {
        tiles.prefetch_to_l2(0, later * tiles_deep, first_tiled_strip(product, now));
      }
    };
    if (token_bytes) prefetch_tiles();
    await_earlier_kernels<false>();
    // The next kernel starts a little sooner if it need not wait for x to be asked for.
    if (kByMma<Decoder, kTokens> && is_nearly_done(blockIdx.y, begin + early)) admit_next_kernel();
#pragma unroll 1
    for (u32 i = 0; i < early; ++i) fetch_x(i, begin + i);
    if (!token_bytes) prefetch_tiles();

    for (u32 index = blockIdx.y; index < jobs; index += gridDim.y, k = begin) {
      now = job(index);
#pragma unroll 1
      for (; k < end; ++k, state.advance(schedule.stages)) {
        if (is_nearly_done(index, k)) admit_next_kernel();
        barriers.empty[state.stage].wait(state.parity ^ 1);
        fetch_tiles(state.stage, k);
        fetch_x(state.stage, k);
      }
    }
    admit_next_kernel();
  }

  // A warp's part of one job. Fragments are double-buffered: one batch is decoded while the other
  // is multiplied. A batch is a whole tile, or half of one beside a large accumulator.
  template <int kWidth>
  __device__ void mainloop_by_wgmma(const Decoder& decoder, WarpTile warp, u32 strip,
                                    PipelineState& state, Accumulator<kWidth>& acc) const {
    constexpr int kBatch = kTokens <= 32 && kSteps > 1 ? 4 : 2;
    // Plain codes are the fragments themselves, so two tiles must take turns in the registers.
    static_assert(Decoder::kBits < 16 || kSteps > 1);
    const u32 first_tile = warp.split * kSteps;
    const u32 tiles_offset = (warp.row * tiles_deep + first_tile) * tile_bytes;
    const auto release = [&](u32 stage) {
      if (decoder.codes.in_first_lane()) barriers.empty[stage].arrive();
    };

    u32 previous = 0;
    fence_accumulator(acc);
#pragma unroll 1
    for (u32 k = begin; k < end; ++k, previous = state.stage, state.advance(schedule.stages)) {
      barriers.full[state.stage].wait(state.parity);
      const u8* tiles = tiles_of(state.stage) + tiles_offset;
      const u64 x = matrix_descriptor(shared_address(x_of(state.stage)) + first_tile * kXBytes);
      typename Decoder::CodeWords codes;
      typename Decoder::Terms terms;
#pragma unroll
      for (int batch = 0; batch < 4 * kSteps / kBatch; ++batch) {
        const int step = batch * kBatch / 4, first = batch * kBatch % 4;
        const SharedTile tile{tiles + step * tile_bytes};
        if (first == 0) decoder.codes.load(tile, codes);
        if (first == 0 && step % Decoder::kSpan == 0) {
          typename Decoder::ScaleWords scales;
          decoder.scales.load(tile, scales);
          terms = decoder.scales.unpack(scales);
        }
        const TilePlace place{strip, (k * tiles_deep + first_tile + step) * kTileColumns};
        Fragment weights[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          decoder.decode(codes, terms, place, step, first + i, weights[i]);
        }

        wgmma_fence(weights);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int offset = step * kXBytes + (first + i) * 16 * sizeof(T);
          wgmma<T, kWidth>(acc, weights[i], x + offset / 16);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (batch == 0 && k != begin) release(previous);
      }
    }
    wgmma_wait<0>();
    release(previous);
    fence_accumulator(acc);
  }

  // A warp's part of one job, by mma.sync. One ldmatrix has x for half of a tile, and 8 tokens.
  __device__ void mainloop_by_mma(const Decoder& decoder, WarpTile warp, u32 strip,
                                  PipelineState& state, Accumulator<kTokens>& acc) const {
    const u32 first_tile = warp.split * kSteps;
    const u32 tiles_offset = (warp.row * tiles_deep + first_tile) * tile_bytes;
    constexpr bool kSingle = kJobTokens == 1;
    const u32 line = threadIdx.x % 8, vector = threadIdx.x / 8 % 4 ^ line;  // as TMA swizzles
    const u32 in_tile =
        kSingle ? TokenLine::lane_offset() : line * kLineBytes + vector * kVectorBytes;
    const u32 x_offset = pinned(first_tile * kXBytes + in_tile);

#pragma unroll 1
    for (u32 k = begin; k < end; ++k, state.advance(schedule.stages)) {
      barriers.full[state.stage].wait(state.parity);
      const u8* tiles = tiles_of(state.stage) + tiles_offset;
      const u8* lines = token_bytes ? token() + k * tiles_deep * kXBytes : x_of(state.stage);
      const u32 x = shared_address(lines) + x_offset;
#pragma unroll
      for (int first = 0; first < kSteps; first += Decoder::kSpan) {
        typename Decoder::ScaleWords scales;
        decoder.scales.load(SharedTile{tiles + first * tile_bytes}, scales);
        const auto terms = decoder.scales.unpack(scales);
        typename Decoder::CodeWords codes;
        TokenLine whole_line;
        Accumulator<kTokens> unscaled = {};
        float* const sums = Decoder::kCanScaleSums ? unscaled : acc;
#pragma unroll
        for (int i = 0; i < 2 * Decoder::kSpan; ++i) {
          const int step = first + i / 2, half = i % 2;
          if (half == 0) decoder.codes.load(SharedTile{tiles + step * tile_bytes}, codes);
          const TilePlace place{strip, (k * tiles_deep + first_tile + step) * kTileColumns};
          Fragment a[2];
          decoder.decode_for_sums(codes, terms, place, step, 2 * half, a[0]);
          decoder.decode_for_sums(codes, terms, place, step, 2 * half + 1, a[1]);
          if constexpr (kSingle) {
            if (half == 0) whole_line.load(x + step * kXBytes);
            whole_line.multiply<T>(sums, a[0], 2 * half);
            whole_line.multiply<T>(sums, a[1], 2 * half + 1);
          } else {
#pragma unroll
            for (int token = 0; token < kTokens; token += 8) {
              const u32 row = (x ^ half * kLineBytes / 2) + step * kXBytes + token * kLineBytes;
              const uint4 b = load_matrices<false>(row);
              mma<T>(sums + token / 2, a[0], b.x, b.y);
              mma<T>(sums + token / 2, a[1], b.z, b.w);
            }
          }
        }
        if constexpr (Decoder::kCanScaleSums) decoder.scales.add_scaled(terms, unscaled, acc);
      }
      __syncwarp();
      if (decoder.codes.in_first_lane()) barriers.empty[state.stage].arrive();
    }
    if constexpr (kSingle) TokenLine::sum_columns(acc);
  }

  // The split-K reduction of a job, which is then the block's only one. True for the warps that
  // end up with whole sums; the others have nothing more to do.
  __device__ bool reduce_split_k(WarpTile warp, Accumulator<kTokens>& acc) const {
    using Sums = Partials<kTokens>;
    Sums* partials = reinterpret_cast<Sums*>(shared);
    if (!reduce_among_warps(partials, warp, strips, schedule.warp_splits, acc)) return false;
    partials += strips * (schedule.warp_splits - 1);

    const u32 blocks = gridDim.x, rank = blockIdx.x, others = blocks - 1;
    if (Product::kGrouped || !others) return true;
    // Each block owns some of the strips, and has room for every other block's Partials of them.
    const u32 owner = warp.row % blocks, owned = (strips + others - rank) / blocks;
    partials += warp.row / blocks * others;
    if (threadIdx.x == 0) barriers.delivered.arrive_expecting(owned * others * sizeof(Sums));
    cluster_sync_relaxed();  // every block has done with its table and its stages
    if (owner != rank) {
      Sums& partial = partials[rank - (rank > owner)];
#pragma unroll
      for (int i = 0; i < Sums::kVectors; ++i) {
        send(owner, &partial.own(i), Sums::vector_of(acc, i), barriers.delivered);
      }
      return false;
    }
    barriers.delivered.wait_for_cluster();
    add_partials(partials, others, acc);
    return true;
  }

  __device__ OutputTile outputs(const typename Product::Job& job, WarpTile warp) const {
    OutputTile tile = product.template outputs<kTokens>(job);
    tile.strip += warp.row;
    return tile;
  }

  // Waits for earlier kernels, and loads what a job needs from them besides the stages.
  __device__ void await_inputs(RowTerms<T>& terms, OutputTile tile, u32 earlier_rows, WarpTile warp,
                               bool is_first_job) const {
    const u32 warps = strips * schedule.warp_splits;
    if (!Product::kGrouped) await_earlier_kernels<false>();
    if constexpr (kMayKeepToken) {
      if (token_bytes && is_first_job) product.single_token.start(token(), threadIdx.x, warps);
    }
    if (warp.split == 0) {
      product.tile_epilogue.template load_others<Product::kGrouped, kTokens>(terms, tile,
                                                                             earlier_rows);
    }
    if constexpr (kMayKeepToken) {
      if (token_bytes && is_first_job) product.single_token.finish(token(), threadIdx.x, warps);
    }
  }

  __device__ void consume(const Decoder& decoder, WarpTile warp) const {
    const u32 jobs = job_count();
    PipelineState state;
    for (u32 index = blockIdx.y; index < jobs; index += gridDim.y) {
      const auto now = job(index);
      const u32 strip = now.strip + warp.row, earlier_rows = product.earlier_rows(now);
      // A short call is a chain of latencies, so all that can be is worked out before the wait.
      RowTerms<T> terms[] = {
          product.tile_epilogue.template load_factors<Product::kGrouped>(strip, earlier_rows)};
      await_inputs(terms[0], outputs(now, warp), earlier_rows, warp, index == blockIdx.y);
      Accumulator<kTokens> acc = {};
      if constexpr (kByMma<Decoder, kTokens>) {
        mainloop_by_mma(decoder, warp, uniform(strip), state, acc);
      } else if constexpr (Product::kGrouped && (kTokens == 32 || kTokens == 64)) {
        // A token block is often at most half full, and then a narrower wgmma does.
        if (uniform(now.block.count) <= kTokens / 2) {
          auto& first_half = reinterpret_cast<Accumulator<kTokens / 2>&>(acc);
          mainloop_by_wgmma<kTokens / 2>(decoder, warp, uniform(strip), state, first_half);
        } else {
          mainloop_by_wgmma<kTokens>(decoder, warp, uniform(strip), state, acc);
        }
      } else {
        mainloop_by_wgmma<kTokens>(decoder, warp, uniform(strip), state, acc);
      }
      // A wide grouped product has no split-K, nor the registers for it.
      if ((!Product::kGrouped || kTokens <= 16) && !reduce_split_k(warp, acc)) return;
      // The compiler does not merge shuffles, so this spares the registers that would hold the job.
      const auto done = !Product::kGrouped && kTokens >= 64 ? job(uniform(index)) : now;
      product.tile_epilogue.template store<Product::kGrouped, kTokens>(acc, terms,
                                                                       outputs(done, warp));
    }
  }
};
#endif

template <class T, class Decoder, class Product, int kTokens, int kSteps>
__global__ void __launch_bounds__(most_threads(kTokens, kSteps), 1)
    quantized_linear_hopper(const __grid_constant__ TensorMap tiles,
                            const __grid_constant__ TensorMap x_tiled,
                            const __grid_constant__ TensorMap x_rows,
                            const __grid_constant__ DecoderParams params,
                            const __grid_constant__ Product product, HopperSchedule schedule) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // 128 accumulators a thread fit only with the registers that a producer warpgroup gives up.
  constexpr bool kBorrows = kTokens == 256;
  extern __shared__ __align__(1024) u8 shared[];  // the swizzle repeats every 1024 bytes
  __shared__ Barriers barriers;
  const Block<T, Decoder, Product, kTokens, kSteps> block{shared, *uniform(&barriers), product,
                                                          schedule, Decoder::tile_bytes(params)};
  const u32 warp = uniform(threadIdx.x / kWarpSize);
  const u32 consumers = block.strips * schedule.warp_splits;

  if (warp >= consumers) {
    if constexpr (kBorrows) keep_registers<40>();
    if (warp > consumers) return;
    if (const u32 lane = threadIdx.x % kWarpSize; lane < kMaxStages) {
      barriers.full[lane].init(1);
      barriers.empty[lane].init(consumers);
      if (lane == 0) barriers.delivered.init(1);
      Barrier::fence_init();
    }
    __syncwarp();
    named_barrier_arrive(kPrologueDone, consumers + 1);
    if (elected()) block.produce(tiles, {x_tiled, x_rows});
  } else {
    if constexpr (kBorrows) claim_registers<232>();
    if constexpr (decltype(block)::kMayKeepToken) {
      product.single_token.prefetch(threadIdx.x, consumers);
    }
    Decoder::prepare(shared, params, threadIdx.x, consumers * kWarpSize);
    const Decoder decoder(shared, params);
    const u32 split = uniform(warp / block.strips);
    named_barrier_sync(kPrologueDone, consumers + 1);
    if (Product::kGrouped) await_earlier_kernels<false>();  // even a block that has no job
    block.consume(decoder, {warp - split * block.strips, split});
  }
#else
  await_earlier_kernels();
  __trap();  // no plan chooses this kernel for such a target
#endif
}
