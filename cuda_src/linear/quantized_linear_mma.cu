// x @ W.T and its epilogue by mma.sync, for a weight in tiles (tiles.cuh) and 16-bit x. It is for
// every GPU but Hopper, from Turing on. W may be a stack of experts: see products.cuh.
//
// The product is taken transposed: decoded weights are the A operand, and the tokens are B's
// columns, which can be as few as 8. A block takes one job (jobs.cuh), and each of its warps takes
// kStrips strips against all kTokens tokens. So no two warps want the same tile, and tiles go from
// global memory straight to registers. That leaves all the shared memory to the decoder and to x,
// which comes by cp.async. Both W and x are double-buffered.
//
// A small layer has too few strips to fill the GPU, so it takes split-K, among a block's warps
// only. That needs no workspace, no atomics and no second launch. The warps of one split are a
// team, with pipeline stages and a named barrier of its own. The teams take turns along K, kSteps
// tiles each.
//
// A single token needs no pipeline. It is copied whole, in place of the teams' stages.
//
//   block          (32, the warps of a team, teams); a team has a warp for every 16 tokens, or more
//   shared memory  | the decoder's table | team 0: x stage 0, x stage 1 | team 1 | ... |
//   registers      | W in flight: [kSteps][kStrips] tiles | W in use | accumulators |
#include "common/pipeline.cuh"
#include "linear/decoders.cuh"
#include "linear/products.cuh"
#include "ptx/dependent_launch.cuh"

// The tiles along K in a pipeline stage. Turing has half the room for x, so it takes one span.
template <class Decoder>
#if __CUDA_ARCH__ >= 800
constexpr int kStepsOf = 2;
#else
constexpr int kStepsOf = Decoder::kSpan;
#endif

// A warp's pipeline of tiles, from global memory to registers.
//
// It has only one stage in flight. ptxas gives one scoreboard to all the loads that a later turn of
// a loop awaits, so a wait for one stage would be a wait for any behind it too.
template <class Decoder, int kStrips>
struct TilePipeline {
  static constexpr int kSteps = kStepsOf<Decoder>, kSpan = Decoder::kSpan;

  struct Stage {
    typename Decoder::CodeWords codes[kSteps][kStrips];
    typename Decoder::ScaleWords scales[kSteps / kSpan][kStrips];
  };

  struct Source {
    const u8* tile;
    bool wanted;
    u32 last = ~0u;  // the highest offset that may be read

    template <class Words>
    __device__ void read(u32 offset, Words& words) const {
      // The policy is a constant, or sm_86 would move it to uniform registers for every load.
      load_once_if(wanted && offset <= last, tile + offset, l2_policy(true), words);
    }
  };

  const u8* from;  // the next tile of the first strip
  u32 tile_bytes, per_strip;
  int strips_left, tiles_left;
  Stage in_flight = {};

  __device__ bool exists(int step, int strip) const {
    return step < tiles_left && strip < strips_left;
  }

  // A strip may end in the middle of a span. The lanes that would read the missing tile's terms
  // then keep earlier ones of the same rows, which meet only zeros of x.
  __device__ void start(const Decoder& decoder) {
#pragma unroll
    for (int i = 0; i < kSteps * kStrips; ++i) {
      const int step = i / kStrips, strip = i % kStrips;
      Source source{from + (u64(strip) * per_strip + step) * tile_bytes, exists(step, strip)};
      decoder.codes.load(source, in_flight.codes[step][strip]);
      if (kSpan > 1 && step + kSpan > tiles_left) source.last = tile_bytes - 1;
      if (step % kSpan == 0) decoder.scales.load(source, in_flight.scales[step / kSpan][strip]);
    }
  }

  // Asks L2 for the warp's next stages, which start `turn` tiles apart. Without that, memory would
  // stand idle for part of the prologue, and while the main loop starts.
  __device__ void prefetch(u32 turn, int stages) const {
    constexpr int kLanes = kWarpSize / kStrips;  // for each strip
    const u32 strip = threadIdx.x / kLanes, offset = threadIdx.x % kLanes * kCacheLineBytes;
#pragma unroll
    for (int stage = 1; stage <= stages; ++stage) {
      const u32 step = stage * turn;
      if (exists(step + kSteps - 1, strip) && offset < kSteps * tile_bytes) {
        prefetch_line(from + (u64(strip) * per_strip + step) * tile_bytes + offset);
      }
    }
  }

  // Waits for the stage in flight, and hands it over with zeros past the weight's edges.
  __device__ void take(Stage& stage) const {
#pragma unroll
    for (int i = 0; i < kSteps * kStrips; ++i) {
      const int step = i / kStrips, strip = i % kStrips, span = step / kSpan;
      const bool inside = exists(step, strip);
      copy_or_zeros(inside, in_flight.codes[step][strip], stage.codes[step][strip]);
      if (step % kSpan == 0) {
        copy_or_zeros(inside, in_flight.scales[span][strip], stage.scales[span][strip]);
      }
    }
  }

  __device__ void advance(u32 tiles) { from += tiles * tile_bytes, tiles_left -= tiles; }

 private:
  // By a byte permutation: ptxas would hoist plain moves, and so the wait, into the last product.
  template <class Words>
  __device__ static void copy_or_zeros(bool wanted, const Words& from, Words& to) {
    if constexpr (sizeof(Words) >= sizeof(u32)) {
      u32 words[sizeof(Words) / sizeof(u32)];
      memcpy(words, &from, sizeof words);
#pragma unroll
      for (u32& word : words) word = __byte_perm(word, 0, wanted ? 0x3210 : 0x4444);
      memcpy(&to, words, sizeof words);
    }
  }
};

__device__ inline void sync_team(u32 team, u32 team_warps) {
  if (team_warps > 1) {
    named_barrier_sync(kFirstFreeBarrier + team, team_warps);
  } else {
    __syncwarp();  // there are too few named barriers for 16 teams
  }
}

// A team's pipeline of x, from global to shared memory. A line is 64 columns of one token.
//
//   a stage   | step 0: line 0, line 1, ... line kTokens - 1 | step 1 |
//   line t    eight vectors, of which v lies at v ^ t % 8, so that ldmatrix has no bank conflicts
//
// A warp copies 16 lines, four at a time. Lines past the last token stay as they are: a column of B
// touches only its own column of the accumulator, and that one is never stored.
template <class T, int kTokens, int kSteps>
struct XPipeline {
  static constexpr int kLineBytes = kTileColumns * sizeof(T), kStepBytes = kTokens * kLineBytes;
  static constexpr int kStageBytes = kSteps * kStepBytes, kBytes = 2 * kStageBytes;
  static constexpr int kCopies = kTokens < 16 ? 2 : 4;  // of a thread, in each step

  const T* from;
  i64 stride;
  int lines_left, columns_left;
  u32 write_address, read_address;  // in stage 0
  u32 filling = 0;                  // the offset of the stage in flight
  AsyncCopy copies[kSteps][kCopies];

  __device__ static u32 offset_of(u32 line, u32 vector) {
    return line * kLineBytes + (vector ^ line % 8) * kVectorBytes;
  }

  __device__ XPipeline(u32 stages, const Rows<const T>& x, u32 first_token, u32 tokens,
                       u32 first_tile) {
    const u32 lane = threadIdx.x, line = threadIdx.y * 16 + lane / 8;
    const u32 column = first_tile * kTileColumns + lane % 8 * kPerVector<T>;
    from = x.data + (first_token + line) * x.stride + column, stride = x.stride;
    lines_left = tokens - line;
    columns_left = u32(x.columns.value) - column;
    write_address = stages + offset_of(line, lane % 8);
    read_address = pinned(stages + offset_of(lane / 16 * 8 + lane % 8, lane / 8 % 2));
  }

  // Calls copy(wanted, target, step, i) for each of the thread's vectors in the stage in flight.
  template <class Copy>
  __device__ void for_each_vector(Copy copy) const {
#pragma unroll
    for (int n = 0; n < kSteps * kCopies; ++n) {
      const int step = n / kCopies, i = n % kCopies;
      const u32 swizzled = write_address ^ i % 2 * 4 * kVectorBytes;
      copy(4 * i < lines_left, swizzled + filling + step * kStepBytes + 4 * i * kLineBytes, step,
           i);
    }
  }

  __device__ void start() {
    for_each_vector([&](bool wanted, u32 target, int step, int i) {
      const int column = step * kTileColumns;
      copies[step][i].start(wanted, target, from + 4 * i * stride + column, column < columns_left);
    });
  }

  // Once the whole team has called this and has synchronised, the stage may be read.
  __device__ void finish() const {
    for_each_vector(
        [&](bool wanted, u32 target, int step, int i) { copies[step][i].finish(wanted, target); });
    cp_async_wait_all();
  }

  // After finish(): hands the full stage to the team, and starts on the one `tiles` further on.
  __device__ void exchange(u32 tiles, u32 team, u32 team_warps) {
    from += tiles * kTileColumns, columns_left -= tiles * kTileColumns;
    filling = kStageBytes - filling;
    // After the barrier one stage is full, and the whole team has left the other. Loads into
    // registers need not wait for that, and ptxas cannot sink them into the product from here.
    if (AsyncCopy::kThroughRegisters) start();
    sync_team(team, team_warps);
    if (!AsyncCopy::kThroughRegisters) start();
  }

  // Where ldmatrix finds B in the stage that is not in flight: for 16 columns, from `token` on.
  __device__ u32 matrix_row(int step, int fragment, int token) const {
    const u32 swizzled = read_address ^ fragment * 2 * kVectorBytes;
    return swizzled + (kStageBytes - filling) + step * kStepBytes + token * kLineBytes;
  }
};

// Adds a strip's Fragment times 8 or 16 tokens, for each strip.
template <class T, int kTokens, int kStrips>
__device__ void multiply_tokens(const Fragment (&a)[kStrips], u32 matrix_row, int token,
                                Accumulator<kStrips * kTokens>& acc) {
  const bool sixteen = token + 16 <= kTokens;
  const uint4 b = sixteen ? load_matrices<false>(matrix_row) : load_two_matrices(matrix_row);
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    float* sums = acc + (strip * kTokens + token) / 2;
    mma<Operand<T>>(sums, a[strip], b.x, b.y);
    if (sixteen) mma<Operand<T>>(sums + 4, a[strip], b.z, b.w);
  }
}

// What the calling warp takes of its block's job. Since the compiler does not merge shuffles,
// making one anew after the main loop spares the registers that would hold the first throughout.
template <class Product, int kTokens, int kStrips>
struct WarpJob : Product::Job {
  WarpTile warp{uniform(threadIdx.y), uniform(threadIdx.z)};

  __device__ WarpJob(const Product& product, const Jobs& jobs) {
    typename Product::Job& job = *this;
    job = product.template job<kTokens>(jobs, uniform(blockIdx.x));
    job.strip += warp.row * kStrips;
  }
};

// The threads of a block, at most. This caps their registers.
__host__ __device__ constexpr int most_threads(int tokens, int strips) {
  return tokens * strips <= 32 ? 512 : tokens * strips <= 64 ? 384 : 256;
}

// The blocks that must fit a multiprocessor. With two, a single token has more loads in flight.
template <class Decoder, int kTokens>
constexpr int kResident = kTokens == 1 && Decoder::kFewRegisters ? 2 : 1;

// The rows of x are whole vectors. With `token_factors`, which only Turing has, x holds what
// pad_rows made of bfloat16.
template <class T, class Decoder, class Product, int kJobTokens, int kStrips>
__global__ void __launch_bounds__(most_threads(kJobTokens, kStrips), kResident<Decoder, kJobTokens>)
    quantized_linear_mma(const void* tiles, Rows<const T> x, const float* token_factors,
                         const __grid_constant__ DecoderParams params,
                         const __grid_constant__ Product product, Jobs jobs) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __trap();  // no plan chooses this kernel for such a target
#else
  constexpr bool kSingle = kJobTokens == 1;
  static_assert(!kSingle || kStrips == 1);
  constexpr int kTokens = kSingle ? 8 : kJobTokens;  // an accumulator's columns
  using W = TilePipeline<Decoder, kStrips>;
  constexpr int kSteps = W::kSteps;
  using X = XPipeline<T, kTokens, kSteps>;
  extern __shared__ __align__(1024) u8 shared[];

  const u32 team_warps = blockDim.y, teams = blockDim.z;
  product.await_jobs();
  WarpJob<Product, kTokens, kStrips> job(product, jobs);
  if (Product::kGrouped && blockIdx.x >= product.job_count(jobs)) return await_earlier_kernels();
  const u32 first_tile = job.warp.split * kSteps;
  const u32 strips = (u32(product.tile_epilogue.epilogue.rows) + kStripRows - 1) / kStripRows;
  const u32 per_strip = (params.columns + kTileColumns - 1) / kTileColumns, turn = teams * kSteps;

  // The tiles are the layer's own, and were complete when it was made. So unlike all else, they
  // may be read while the kernel before this one still runs.
  const Decoder decoder(shared, params);
  const u64 first = u64(first_tiled_strip(product, job)) * per_strip + first_tile;
  const u32 tile_bytes = Decoder::tile_bytes(params);
  W w{static_cast<const u8*>(tiles) + first * tile_bytes, tile_bytes, per_strip,
      int(strips - job.strip), int(per_strip - first_tile)};
  w.start(decoder);

  const u32 warps = teams * team_warps;
  const u32 thread = (job.warp.split * team_warps + job.warp.row) * kWarpSize + threadIdx.x;
  // The L2 prefetch of tiles must not be issued close to the loads of x, which it would delay. A
  // dependent launch issues it while the previous kernel runs. Without one it comes after those
  // loads: once the decoder's table is filled, or if there is none, after the prologue's barrier.
  constexpr bool kPrefetches = !Product::kGrouped && kTokens == 8;
  constexpr bool kPrefetchesEarly = kDependentLaunch || Decoder::kSharedBytes > 0;
  const auto prepare_main_loop = [&] {
    Decoder::prepare(shared, params, thread, warps * kWarpSize);
    if constexpr (kPrefetches && kPrefetchesEarly) w.prefetch(turn, kSingle ? 2 : 1);
  };
  const auto outputs = [&] { return product.template outputs<kTokens>(job); };
  const u32 after_table = shared_address(shared) + Decoder::kSharedBytes;
  X xs(after_table + job.warp.split * X::kBytes, x, job.token, outputs().tokens, first_tile);
  // The decoder's table is filled during the longest wait: for the last kernel, or else for x.
  if (kDependentLaunch) prepare_main_loop();
  if constexpr (kSingle && kDependentLaunch) product.single_token.prefetch(thread, warps);
  await_earlier_kernels();
  if constexpr (kSingle) {
    product.single_token.start(shared + Decoder::kSharedBytes, thread, warps);
  } else {
    xs.start();
  }
  RowTerms<T> terms[kStrips];
  const auto load_terms = [&] {
    OutputTile tile = outputs();
#pragma unroll
    for (int s = 0; s < kStrips; ++s, ++tile.strip) {
      const auto& epilogue = product.tile_epilogue;
      terms[s] =
          epilogue.template load_factors<Product::kGrouped>(tile.strip, product.earlier_rows(job));
      epilogue.template load_others<Product::kGrouped, kTokens>(terms[s], tile,
                                                                product.earlier_rows(job));
    }
  };
  constexpr bool kSpareRegisters = kTokens <= 64;
  if (kSpareRegisters && job.warp.split == 0) load_terms();
  if (!kDependentLaunch) prepare_main_loop();
  if constexpr (kSingle) {
    product.single_token.finish(shared + Decoder::kSharedBytes, thread, warps);
  } else {
    __syncthreads();
  }
  if constexpr (kPrefetches && !kPrefetchesEarly) w.prefetch(turn, 1);
  const u32 token_address = kSingle ? pinned(after_table + TokenLine::lane_offset()) : 0;

  Accumulator<kStrips * kTokens> acc = {};
  u32 k = first_tile;
#pragma unroll 1
  for (; k < per_strip; k += turn) {
    typename W::Stage stage;
    if (!kSingle) xs.finish();
    w.take(stage);
    w.advance(turn);
    w.start(decoder);
    if (!kSingle) xs.exchange(turn, job.warp.split, team_warps);

    typename Decoder::Terms scales[kStrips];
    TokenLine line;
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int step = i / 4, fragment = i % 4;
      Fragment a[kStrips];
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        if (i % (4 * W::kSpan) == 0) {
          scales[s] = decoder.scales.unpack(stage.scales[step / W::kSpan][s]);
        }
        const TilePlace place{job.strip + s, (k + step) * kTileColumns};
        decoder.decode(stage.codes[step][s], scales[s], place, step, fragment, a[s]);
      }
      if constexpr (kSingle) {
        if (fragment == 0) line.load(token_address + (k + step) * X::kLineBytes);
        line.multiply<Operand<T>>(acc, a[0], fragment);
      } else {
#pragma unroll
        for (int token = 0; token < kTokens; token += 16) {
          multiply_tokens<T, kTokens>(a, xs.matrix_row(step, fragment, token), token, acc);
        }
      }
    }
  }
  if constexpr (kSingle) {
    TokenLine::sum_columns(acc);
  } else {
    cp_async_wait_all();  // a last stage of zeros is in flight, where the partial sums may go
  }

  job = WarpJob<Product, kTokens, kStrips>(product, jobs);
  // racecheck reports false hazards between warps that have passed different numbers of barriers.
  // So a team whose main loop was one turn shorter than team 0's passes its barrier once more.
  constexpr int kFewestTeamThreads = (kTokens + 15) / 16 * kWarpSize;
  constexpr bool kSeveralTeams = most_threads(kJobTokens, kStrips) >= 2 * kFewestTeamThreads;
  const bool missed_a_turn = k < per_strip + job.warp.split * kSteps;
  if (kSeveralTeams && !kSingle && missed_a_turn) sync_team(job.warp.split, team_warps);
  if (!kSpareRegisters) load_terms();
  auto* partials = reinterpret_cast<Partials<kStrips * kTokens>*>(shared);
  if (!reduce_among_warps(partials, job.warp, team_warps, teams, acc)) return;
  if constexpr (!kSame<Operand<T>, T>) {  // the gain goes first, or the product could overflow
    const float gain = product.tile_epilogue.gain;
#pragma unroll
    for (int i = 0; i < kStrips * kTokens / 2; ++i) {
      const u32 token = job.token + i % (kTokens / 2) / 4 * 8 + threadIdx.x % kQuad * 2 + i % 2;
      acc[i] = multiply(acc[i] * gain, token_factors[min(token, u32(x.count) - 1)]);
    }
  }
  product.tile_epilogue.template store<Product::kGrouped, kTokens>(acc, terms, outputs());
#endif
}
