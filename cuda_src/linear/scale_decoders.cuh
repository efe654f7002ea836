// The half of a tile decoder (decoders.cuh) that turns levels into weights.
//
//   kSpan                      the tiles whose terms it takes at once: one, or a pair
//   kBytes                     of a tile's Fields, if kSpan is 1. A pair's are as the Tiles say.
//   Scales(params)             a whole warp makes one
//   load(source, words)        a lane's part of a span's Fields into Words
//   unpack(words)              the Terms of the lane's two rows. A whole warp calls it.
//   apply(terms, place, fragment, i, levels)
//                              word i of one of the span's Fragments
//
// One with kScalesSums has a single scale for each row of a span, and can split apply() in two:
//
//   unscaled(terms, i, levels)      a word of a Fragment, with all but the scale
//   add_scaled(terms, sums, acc)    adds the scale times the span's sums to an Accumulator
//
// A Pair among the Terms has a half for each of the two rows.
#pragma once

#include "linear/decoder_parts.cuh"

constexpr int kScaleSetBytes = kStripRows * sizeof(f16);

template <class Scales>
constexpr bool kScalesSums = false;

// Whether a span's Terms, and the work on them, take only a few registers.
template <class Scales>
constexpr bool kHasFewTerms = kScalesSums<Scales>;

// A term as the tensor cores' type has it: see DecoderParams::unit.
template <class T>
__device__ Pair<T> in_units(Pair<T> terms, const DecoderParams& params) {
  return kSame<T, bf16> ? terms * Pair<T>{params.unit} : terms;
}

// For codes whose only scale is the row's factor.
template <class T, class Codes>
struct NoScales {
  static constexpr int kSpan = 1, kBytes = 0;
  struct Words {};
  struct Terms {};

  __device__ explicit NoScales(const DecoderParams&) {}

  template <class Source>
  __device__ void load(Source, Words&) const {}

  __device__ Terms unpack(const Words&) const { return {}; }

  __device__ Pair<T> apply(const Terms&, TilePlace, int, int, Pair<T> levels) const {
    return levels;
  }
};

// kSets float16 scales for each row of a tile.
template <class T, class Codes, int kSets>
struct PlainScales {
  static constexpr int kSpan = 1, kBytes = kSets * kScaleSetBytes;

  struct Words {
    u32 sets[kSets][1];
  };

  struct Terms {
    Pair<T> sets[kSets];
  };

  const DecoderParams& params;
  u32 offset;

  __device__ explicit PlainScales(const DecoderParams& params)
      : params(params), offset(pinned(first_row_in(0) * sizeof(f16))) {}

  template <class Source>
  __device__ void load(Source source, Words& words) const {
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      source.read(kCodeBytes<Codes::kBits> + set * kScaleSetBytes + offset, words.sets[set]);
    }
  }

  __device__ Terms unpack(const Words& words) const {
    constexpr bool kHasTable = Codes::kSharedBytes;
    Terms terms;
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      const auto scales = Pair<T>::of(Pair<f16>{words.sets[set][0]});
      terms.sets[set] = kHasTable ? scales : in_units(scales, params);
    }
    return terms;
  }

  __device__ Pair<T> apply(const Terms& terms, TilePlace, int fragment, int i,
                           Pair<T> levels) const {
    return levels * terms.sets[fragment * kSets / 4].spread(i % 2);
  }
};

template <class T, class Codes, int kSets>
constexpr bool kHasFewTerms<PlainScales<T, Codes, kSets>> = true;

// For blocks of 64 or more that run on from one row into the next, so that a tile's row may
// straddle two of them. It has scale set 0 up to the end of the first, and set 1 from there on.
template <class T, class Codes>
struct StraddlingScales : PlainScales<T, Codes, 2> {
  using Base = PlainScales<T, Codes, 2>;

  // Each half of a word is for one of the lane's two rows. A block has at most 4096 elements.
  u32 pair_stride, mask;
  u32 row_offsets;  // within their blocks, in strip 0

  __device__ explicit StraddlingScales(const DecoderParams& params)
      : Base(params), pair_stride(params.pair_stride), mask(params.block_size - 1) {
    const u32 start = first_row_in(0) / 2 * pair_stride;
    row_offsets = (start & mask) | ((start + params.within_pair) & mask) << 16;
  }

  __device__ Pair<T> apply(const typename Base::Terms& terms, TilePlace place, int fragment, int i,
                           Pair<T> levels) const {
    // Columns count from 8 before the lane's first, so none is negative. Small integers have the
    // order of the float16 with their bits, and those can be compared two at a time.
    const u32 tile_offset = (place.strip * (kStripRows / 2) * pair_stride + place.column) & mask;
    const u32 offsets = (row_offsets + tile_offset * kBothHalves) & mask * kBothHalves;
    const Pair<f16> block_ends{(mask + 1 + 8 - threadIdx.x % kQuad * 2) * kBothHalves - offsets};
    const u32 r = i % 2, column = 8 + 16 * fragment + i / 2 * 8;
    const u32 past = at_least_mask(column | (column + 1) << 16, block_ends.spread(r).bits);
    const u32 before = terms.sets[0].spread(r).bits, after = terms.sets[1].spread(r).bits;
    return levels * Pair<T>{(before & ~past) | (after & past)};
  }
};

// NVFP4: an E4M3 scale for every 16 columns. Two of them take the place of one float16.
template <class T, class Codes>
struct E4m3Scales : PlainScales<T, Codes, 2> {
  using Base = PlainScales<T, Codes, 2>;
  using Base::Base;
  using Terms = typename Base::Words;

  __device__ Terms unpack(const Terms& words) const { return words; }

  __device__ Pair<T> apply(const Terms& terms, TilePlace, int fragment, int i,
                           Pair<T> levels) const {
    return levels * from_e4m3_bytes<T>(terms.sets[fragment / 2][0], fragment % 2).spread(i % 2);
  }
};

// The decoders below take a pair of tiles. Lane t of a quad reads the entries for columns 32t to
// 32t + 31.
__device__ inline u32 own_entries(const Tiles& tiles, Field field, u32 size) {
  return pinned(tiles.in_pair(field, size, first_row_in(0), threadIdx.x % kQuad * 32));
}

// The two bytes of a Field's entries, or its usual ones. It is loaded even if the tiles lack it,
// from among the codes, since a branch would keep the compiler from overlapping the work around it.
__device__ inline u32 or_usual(Field field, u32 entries) {
  return and_xor(entries, field.mask * 0x101, field.usual * 0x101);
}

template <class T>
__device__ Pair<T> from_quad_lane(Pair<T> own, int lane) {
  return {__shfl_sync(kWholeWarp, own.bits, lane, kQuad)};
}

// (code - zero point) * scale, with one of each for 128 columns. The difference is exact.
template <class T, class Codes>
struct ZeroPointScales {
  static constexpr int kSpan = 2;

  struct Words {
    u32 scales[1];
    HalfWord zeros;
  };

  struct Terms {
    Pair<T> scales, biased_zeros;
  };

  const DecoderParams& params;
  u32 scales_offset, zeros_offset;

  __device__ explicit ZeroPointScales(const DecoderParams& params)
      : params(params),
        scales_offset(own_entries(params.tiles, params.tiles.scale, sizeof(f16))),
        zeros_offset(own_entries(params.tiles, params.tiles.zero, 1)) {}

  template <class Source>
  __device__ void load(Source source, Words& words) const {
    source.read(scales_offset, words.scales);
    source.read(zeros_offset, words.zeros);
  }

  __device__ Terms unpack(const Words& words) const {
    const u32 zeros = or_usual(params.tiles.zero, words.zeros.bits);
    return {in_units(Pair<T>::of(Pair<f16>{words.scales[0]}), params),
            {__byte_perm(zeros, kMagic<T>, 0x5150)}};
  }

  __device__ Pair<T> apply(const Terms& terms, TilePlace, int, int i, Pair<T> biased) const {
    return unscaled(terms, i, biased) * terms.scales.spread(i % 2);
  }

  __device__ Pair<T> unscaled(const Terms& terms, int i, Pair<T> biased) const {
    return biased - terms.biased_zeros.spread(i % 2);
  }

  template <int kCount>
  __device__ void add_scaled(const Terms& terms, const float (&sums)[kCount],
                             float (&acc)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      acc[i] = multiply_add(sums[i], terms.scales[i / 2 % 2], acc[i]);
    }
  }
};

template <class T, class Codes>
constexpr bool kScalesSums<ZeroPointScales<T, Codes>> = true;

// scale * sub_scale * code - minimum * zero, for every 32 columns. That covers GGUF's integers but
// Q6_K, and zero points in small groups. A missing minimum is the scale.
//
// It becomes level * slope + offset, one FMA. Since levels are centred, the offset is small, and
// rounding it to 16 bits does no more harm than rounding the slope. The lanes of a quad have the
// same rows, so each works out a quarter of the slopes and offsets, in float32, for all four.
template <class T, class Codes>
struct AffineScales {
  static constexpr int kSpan = 2;

  struct Words {
    u32 scales[1], minimums[1];
    HalfWord zeros, sub_scales;
  };

  struct Terms {
    Pair<T> slopes[kQuad], offsets[kQuad];
  };

  const DecoderParams& params;
  u32 scales_offset, minimums_offset, zeros_offset, sub_scales_offset, nibble_shift;

  __device__ explicit AffineScales(const DecoderParams& params) : params(params) {
    const Tiles& tiles = params.tiles;
    scales_offset = own_entries(tiles, tiles.scale, sizeof(f16));
    minimums_offset = own_entries(tiles, tiles.minimum.mask ? tiles.minimum : tiles.scale, 2);
    zeros_offset = own_entries(tiles, tiles.zero, 1);
    sub_scales_offset = own_entries(tiles, tiles.sub_scale, 1);
    nibble_shift = pinned(threadIdx.x % 2 * 4);
  }

  template <class Source>
  __device__ void load(Source source, Words& words) const {
    source.read(scales_offset, words.scales);
    source.read(minimums_offset, words.minimums);
    source.read(zeros_offset, words.zeros);
    source.read(sub_scales_offset, words.sub_scales);
  }

  __device__ Terms unpack(const Words& words) const {
    const u32 zeros = or_usual(params.tiles.zero, words.zeros.bits);
    const u32 six_bits =
        select_bits(0x0f0f, words.sub_scales.bits >> nibble_shift, words.zeros.bits >> 2);
    const u32 sub_scales = or_usual(params.tiles.sub_scale, six_bits);
    float slope[2], offset[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      slope[r] = Pair<f16>{words.scales[0]}[r] * u8(sub_scales >> 8 * r);
      const float lowest = Pair<f16>{words.minimums[0]}[r] * u8(zeros >> 8 * r);
      offset[r] = fmaf(slope[r], Codes::kMiddle, -lowest);
    }
    const auto slopes = in_units(Pair<T>::of(slope[0], slope[1]), params);
    const auto offsets = in_units(Pair<T>::of(offset[0], offset[1]), params);
    Terms terms;
#pragma unroll
    for (int set = 0; set < kQuad; ++set) {
      terms.slopes[set] = from_quad_lane(slopes, set);
      terms.offsets[set] = from_quad_lane(offsets, set);
    }
    return terms;
  }

  __device__ Pair<T> apply(const Terms& terms, TilePlace, int fragment, int i,
                           Pair<T> levels) const {
    const int set = fragment / 2, r = i % 2;
    return levels.multiply_add(terms.slopes[set].spread(r), terms.offsets[set].spread(r));
  }
};

// Q6_K: a scale for 128 columns, times a signed byte for every 16. A quad shares the work, as
// above.
template <class T, class Codes>
struct SignedSubScales {
  static constexpr int kSpan = 2;

  struct Words {
    u32 scales[1], sub_scales[1];
  };

  struct Terms {
    Pair<T> of_fragment[2 * kQuad];
  };

  u32 scales_offset, sub_scales_offset;

  __device__ explicit SignedSubScales(const DecoderParams& params)
      : scales_offset(own_entries(params.tiles, params.tiles.scale, sizeof(f16))),
        sub_scales_offset(own_entries(params.tiles, params.tiles.sub_scale, 2)) {}

  template <class Source>
  __device__ void load(Source source, Words& words) const {
    source.read(scales_offset, words.scales);
    source.read(sub_scales_offset, words.sub_scales);
  }

  __device__ Terms unpack(const Words& words) const {
    Terms terms;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto sub_scales = from_signed_bytes<f16>(words.sub_scales[0] >> 8 * half);
      const auto own = Pair<T>::of(sub_scales * Pair<f16>{words.scales[0]});
#pragma unroll
      for (int t = 0; t < kQuad; ++t) terms.of_fragment[2 * t + half] = from_quad_lane(own, t);
    }
    return terms;
  }

  __device__ Pair<T> apply(const Terms& terms, TilePlace, int fragment, int i,
                           Pair<T> levels) const {
    return levels * terms.of_fragment[fragment].spread(i % 2);
  }
};
