// Tile decoders: from a tile (tiles.cuh) to the tensor cores' A Fragments.
//
// A decoder is one of code_decoders.cuh, which gives each code's level, and one of
// scale_decoders.cuh, which makes a weight of that. Each half loads a lane's words into registers
// by source.read(offset, words), which does not wait. Words of zeros give weights of zero.
#pragma once

#include "linear/code_decoders.cuh"
#include "linear/scale_decoders.cuh"

template <class Codes, class Scales>
struct TileDecoder {
  static constexpr int kBits = Codes::kBits, kSpan = Scales::kSpan,
                       kSharedBytes = Codes::kSharedBytes;
  static constexpr bool kCanScaleSums = kScalesSums<Scales>;
  static constexpr bool kFewRegisters = kBits == 4 && kHasFewTerms<Scales>;
  using CodeWords = typename Codes::Words;
  using ScaleWords = typename Scales::Words;
  using Terms = typename Scales::Terms;

  Codes codes;
  Scales scales;

  __device__ static u32 tile_bytes(const DecoderParams& params) {
    if constexpr (kSpan == 1) return kCodeBytes<Codes::kBits> + Scales::kBytes;
    return params.tiles.tile_bytes;
  }

  __device__ static void prepare(u8* shared, const DecoderParams& params, u32 thread, u32 threads) {
    Codes::prepare(shared, params, thread, threads);
  }

  __device__ TileDecoder(const u8* shared, const DecoderParams& params)
      : codes(shared), scales(params) {}

  // One of the four Fragments of tile number `step`, counting from the start of any span.
  __device__ void decode(const CodeWords& words, const Terms& terms, TilePlace place, int step,
                         int fragment, Fragment& weights) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto levels = codes.levels(words, fragment, i);
      weights[i] = scales.apply(terms, place, step % kSpan * 4 + fragment, i, levels).bits;
    }
  }

  // As decode(); but if kCanScaleSums, it leaves the scale to scales.add_scaled(). With few tokens,
  // a lane has fewer sums than weights to multiply.
  __device__ void decode_for_sums(const CodeWords& words, const Terms& terms, TilePlace place,
                                  int step, int fragment, Fragment& weights) const {
    if constexpr (kCanScaleSums) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        weights[i] = scales.unscaled(terms, i, codes.levels(words, fragment, i)).bits;
      }
    } else {
      decode(words, terms, place, step, fragment, weights);
    }
  }
};

// The decoders that the kernels are compiled for, for x of type T: DECODERS in decoders.py.
template <class T, template <class, class> class Scales, class Codes>
using Composed = TileDecoder<Codes, Scales<Operand<T>, Codes>>;

template <class T, class Codes>
using OneScale = PlainScales<T, Codes, 1>;
template <class T, class Codes>
using TwoScales = PlainScales<T, Codes, 2>;

template <class T>
using Table64Decoder = Composed<T, OneScale, TableCodes<Operand<T>>>;
template <class T>
using Table32Decoder = Composed<T, TwoScales, TableCodes<Operand<T>>>;
template <class T>
using StraddlingDecoder = Composed<T, StraddlingScales, TableCodes<Operand<T>>>;
template <class T>
using Table16Decoder = Composed<T, E4m3Scales, TableCodes<Operand<T>>>;
template <class T>
using Int4Decoder = Composed<T, ZeroPointScales, BiasedCodes<Operand<T>>>;
template <class T>
using Affine4Decoder = Composed<T, AffineScales, IntegerCodes<Operand<T>, 4>>;
template <class T>
using Affine5Decoder = Composed<T, AffineScales, IntegerCodes<Operand<T>, 5>>;
template <class T>
using Int6Decoder = Composed<T, SignedSubScales, IntegerCodes<Operand<T>, 6>>;
template <class T>
using Int8Decoder = Composed<T, NoScales, IntegerCodes<Operand<T>, 8>>;
template <class T>
using Affine8Decoder = Composed<T, AffineScales, IntegerCodes<Operand<T>, 8>>;
template <class T>
using Fp8Decoder = Composed<T, OneScale, E4m3Codes<Operand<T>>>;
template <class T>
using PlainDecoder = Composed<T, NoScales, PlainCodes<Operand<T>>>;
