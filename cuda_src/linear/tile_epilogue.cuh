// From the tiled kernels' accumulators to the Epilogue: sums = accumulator * gain * factors[row].
#pragma once

#include "linear/epilogue.cuh"
#include "ptx/mma.cuh"

// What the epilogue needs from memory for a thread's two rows. A kernel loads it before the main
// loop, to have it at hand after it.
template <class T>
struct RowTerms {
  float factor[2], bias[2];
  // Only with 8 tokens, where latency counts most and registers can be spared:
  RowPairs<2> of_adapter;
  Addends<T, 2> addends;
};

// The outputs that a warp has: some neighbouring strips of one matrix, for a run of tokens.
struct OutputTile {
  u32 strip, token, tokens;
};

// Of a strip's Accumulator, a thread has one pair of rows, and two neighbouring tokens in every
// eight.
struct AccumulatorTokens {
  __device__ static u32 first() { return threadIdx.x % kQuad * 2; }
  __device__ static constexpr int offset(int i) { return i / 2 * 8 + i % 2; }

  // Where the Accumulator has the thread's token i and row r.
  __device__ static constexpr int element(int i, int r) { return i / 2 * 4 + i % 2 + 2 * r; }
};

// The bias is in float32, and the rows of `out` are one stride apart. An adapter's rank is a
// multiple of 4, and its rows start on 8-byte boundaries. A grouped product has no adapter and no
// residual. `earlier_rows` are those of the matrices before a strip's own.
template <class T>
struct TileEpilogue {
  const float* factors;
  float gain;
  Epilogue<T> epilogue;

  // The factors are the layer's own, so this may come before the dependent launch's wait. It also
  // asks L2 for the strip's rows of an adapter.
  template <bool kGrouped>
  __device__ RowTerms<T> load_factors(u32 strip, u32 earlier_rows) const {
    RowTerms<T> terms = {};
    const Adapter<T>& adapter = epilogue.adapter;
    const u32 row = first_row_in(strip);
    if (!kGrouped && adapter.rank) {
      prefetch_line(adapter.of_row(epilogue.stored_row(row + threadIdx.x % 2)));
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float* const factor = factors + earlier_rows + min(row + r, rows() - 1);
      terms.factor[r] = __int_as_float(load_relaxed(factor));
    }
    return terms;
  }

  // The other terms, for one strip.
  template <bool kGrouped, int kTokens>
  __device__ void load_others(RowTerms<T>& terms, OutputTile tile, u32 earlier_rows) const {
    if (const auto* bias = static_cast<const float*>(epilogue.bias.data)) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        terms.bias[r] = bias[earlier_rows + epilogue.stored_row(first_row_in(tile.strip) + r)];
      }
    }
    if (kGrouped) return;
    if constexpr (kTokens == 8) {
      terms.addends = epilogue.template load_residual<2>(own_outputs(tile));
      add_adapter<8>(terms.of_adapter, tile);
    } else {
      prefetch_residual(tile);
    }
  }

  // `acc` has an Accumulator<kTokens> for each strip.
  template <bool kGrouped, int kTokens, int kStrips>
  __device__ void store(const float* acc, const RowTerms<T> (&terms)[kStrips],
                        OutputTile tile) const {
    // Where x went through the tensor cores in another type, the kernel has applied the gain.
    float own_gain = kSame<Operand<T>, T> ? gain : 1;
    if (epilogue.is_plain) {
#pragma unroll
      for (int s = 0; s < kStrips; ++s, ++tile.strip) {
        store_plain<kGrouped, kTokens>(acc + s * kTokens / 2, own_gain, terms[s], tile);
      }
      return;
    }

    // Unrolled, the fused forms would be most of a kernel's code. So a loop takes a chunk of the
    // tokens at a time, and only picking those out of the registers is unrolled.
    constexpr bool kRoomFor32 = kTokens == 256 || (kGrouped && (kTokens == 32 || kTokens == 96));
    constexpr int kChunk = kRoomFor32 ? 32 : kTokens % 16 == 0 ? 16 : 8;
    constexpr int kChunks = kTokens / kChunk, N = kChunk / 4;
#pragma unroll 1
    for (u32 chunk = 0; chunk < kStrips * kChunks; ++chunk) {
      const u32 skipped = chunk % kChunks * kChunk;
      if (skipped >= tile.tokens) continue;
      const OutputTile part{tile.strip + chunk / kChunks, tile.token + skipped,
                            tile.tokens - skipped};
      RowPairs<N> y;
      Addends<T, N> addends = {};
      // The compiler would otherwise hoist every chunk's scale() out of the loop, and spill.
      if constexpr (kStrips * kChunks > 2) own_gain = __shfl_sync(kWholeWarp, own_gain, 0);
#pragma unroll
      for (int c = 0; c < kStrips * kChunks; ++c) {
        if (c != chunk) continue;
        const RowTerms<T>& own = terms[c / kChunks];
        scale(acc + c * kChunk / 2, own_gain, own, y);
        if constexpr (!kGrouped && kTokens == 8) {
          addends = own.addends;
#pragma unroll
          for (int i = 0; i < 2 * N; ++i) y[i / 2][i % 2] += own.of_adapter[i / 2][i % 2];
        }
      }
      if constexpr (!kGrouped && kTokens > 8) {
        add_adapter<kChunk>(y, part);
        addends = epilogue.template load_residual<N>(own_outputs(part));
      }
      specialized<kGrouped>().finish(y, addends, own_outputs(part), !kGrouped);
    }
  }

 private:
  using Tokens = AccumulatorTokens;

  __device__ u32 rows() const { return epilogue.rows; }

  __device__ static Outputs<Tokens> own_outputs(OutputTile tile) {
    return {first_row_in(tile.strip), tile.token + Tokens::first(),
            int(tile.tokens - Tokens::first())};
  }

  template <int N>
  __device__ static void scale(const float* acc, float gain, const RowTerms<T>& terms,
                               RowPairs<N>& y) {
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      const int r = i % 2;
      y[i / 2][r] = fmaf(acc[Tokens::element(i / 2, r)] * gain, terms.factor[r], terms.bias[r]);
    }
  }

  // The Epilogue, with the members that are known here as constants. A grouped product that is not
  // plain is gated.
  template <bool kGrouped>
  __device__ Epilogue<T> specialized() const {
    Epilogue<T> known = epilogue;
    known.out.jump = 0;
    if (kGrouped) known.residual.data = nullptr, known.gated = true, known.in_pairs = false;
    return known;
  }

  // For one strip. It takes as many tokens at a time as there are registers for their residual.
  template <bool kGrouped, int kTokens>
  __device__ void store_plain(const float* acc, float gain, const RowTerms<T>& terms,
                              OutputTile tile) const {
    constexpr int kBatch = kTokens > 128 ? kTokens / 2 : kTokens % 32 == 0 ? 32 : kTokens;
    const Epilogue<T> plain = specialized<kGrouped>().as_plain();
    Outputs<Tokens> at = own_outputs(tile);
#pragma unroll
    for (int first = 0; first < kTokens; first += kBatch, at.token += kBatch, at.tokens -= kBatch) {
      RowPairs<kBatch / 4> y;
      scale(acc + first / 2, gain, terms, y);
      if constexpr (kTokens == 8) {
        plain.finish(y, terms.addends, at);
      } else {
        plain.finish(y, plain.template load_residual<kBatch / 4>(at), at);
      }
    }
  }

  __device__ void prefetch_residual(OutputTile tile) const {
    const Rows<const T>& residual = epilogue.residual;
    const u32 row = tile.strip * kStripRows, end = tile.token + tile.tokens;
    if (!residual.data || row >= rows()) return;
#pragma unroll 1
    for (u32 token = tile.token + threadIdx.x % kWarpSize; token < end; token += kWarpSize) {
      prefetch_line(residual.data + token * residual.stride + (row >> epilogue.gated));
    }
  }

  // On the tensor cores, with the adapter's rows as the A operand, just as the weight's were. An
  // MMA takes 16 of the rank, four from each lane of a quad. Any 16 will do if B's are the same.
  template <int kTokens>
  __device__ void add_adapter(RowPairs<kTokens / 4>& y, OutputTile tile) const {
    const Adapter<T>& adapter = epilogue.adapter;
    if (!adapter.rank) return;
    const auto token = [&](u32 i) { return tile.token + min(i, tile.tokens - 1); };
    const auto row = [&](int r) { return epilogue.stored_row(first_row_in(tile.strip) + r); };
    if constexpr (kSame<Operand<T>, T>) {
      Accumulator<kTokens> sums = {};
#pragma unroll 1
      for (u32 first = 0; first < adapter.rank; first += 16) {
        const u32 at = first + threadIdx.x % kQuad * 4;
        const auto four = [&](const T* from) {
          return at < adapter.rank ? load<T, 4>(from + at) : Vector<T, 4>{};
        };
        const auto even = four(adapter.of_row(row(0))), odd = four(adapter.of_row(row(1)));
        const Fragment a = {even.words[0], odd.words[0], even.words[1], odd.words[1]};
#pragma unroll
        for (int eight = 0; eight < kTokens; eight += 8) {
          const auto b = four(adapter.of_token(token(eight + threadIdx.x % kWarpSize / kQuad)));
          mma<T>(sums + eight / 2, a, b.words[0], b.words[1]);
        }
      }
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) {
        y[i / 2][i % 2] += sums[Tokens::element(i / 2, i % 2)] * adapter.scale;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) {
        y[i / 2][i % 2] += adapter.term(token(Tokens::first() + Tokens::offset(i / 2)), row(i % 2));
      }
    }
  }
};
