// What differs between the matmuls: one multiply-add, and the number format and weight layout
// that it needs.
//
//   Activation   how an activation is stored
//   kLevels      the largest integer that it is rounded to, or zero if it is not rounded
//   kSteps       how many vectors of weights one multiply-add takes
//   kGroup       how many activations share a scale
//   kDepth       how many consecutive inputs one lane multiplies at once
//   kOffset      what was added to each stored weight
//   kTileRows    how many rows of sums fit the registers
//   kTileBlocks  how many blocks wide a tile is
//   kNibbles     whether a stored byte holds two weights, with scales for each group
//   kFp4         whether those are mxfp4's, which have no zero points
#pragma once

#include "simd.h"

namespace slipstream {

constexpr int kBlockChannels = 2 * kLanes;  // Output channels whose weights are stored together.

// Eight activations as two bundles: levels 0, 1, 4 and 5, and the other four. Each level stands for
// itself times its bundle's multiplier.
struct Bundles {
  int8_t levels[8];
  int16_t multipliers[2];
};

INLINE Ints Broadcast(const void* four_bytes) { return Read<int32_t>(four_bytes) + Ints{}; }

struct BaseDot {
  static constexpr bool kNibbles = false, kFp4 = false, kCorrectsHalves = false;
  static constexpr int kSteps = 1, kTileBlocks = 1;

  // A group's sums, before and after its multiply-adds. The correction cancels kOffset.
  static INLINE int32_t Start(int32_t correction) { return correction; }
  template <typename Sums>
  static INLINE Floats Finish(Sums sums) {
    return __builtin_convertvector(sums, Floats);
  }
};

// int4 weights are stored with 8 added. One vector of bytes serves both halves of a block.
struct NibbleDot : BaseDot {
  using Stored = uint8_t;
  using Weights = Ints;
  static constexpr bool kNibbles = true;
  static constexpr int kGroup = 32, kDepth = 4;

  static INLINE Weights LoadWeights(const uint8_t* from, int half) {
    return Read<Ints>(from) >> 4 * half & 0x0f0f0f0f;
  }
};

// Weights in float32 or bfloat16, in every variant.
template <typename Type>
struct FloatDot : BaseDot {
  using Stored = Type;
  using Activation = float;
  using Weights = Floats;
  using Sums = Floats;
  static constexpr int kLevels = 0, kGroup = 512, kDepth = 1, kOffset = 0, kTileRows = 6;

  static INLINE Weights LoadWeights(const Stored* from, int half) {
    return Load(from + half * kLanes);
  }
  static INLINE Sums MultiplyAdd(Sums sums, Weights weights, const Activation* x) {
    return sums + weights * *x;
  }
};

#if defined(VARIANT_VNNI)

// Adds to each lane the products of its four unsigned bytes and its four signed ones.
INLINE Ints AddByteProducts(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
#if defined(__AVX512VNNI__)
  // Spelled out, since from the intrinsic GCC copies the sums in each turn of a loop.
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
#else
  // This checks the variant on a processor that lacks the instruction.
  UNROLL for (int shift : {0, 8, 16, 24}) {
    sums += (unsigned_bytes >> shift & 0xff) * (signed_bytes << (24 - shift) >> 24);
  }
#endif
  return sums;
}

// One operand must be unsigned, so the weights are stored with 128 added.
// Groups of 32 would be a little faster, but bring SmolLM2-360M to its KL bound of 0.008.
struct Int8Dot : BaseDot {
  using Stored = int8_t;
  using Activation = int8_t;
  using Weights = Ints;
  using Sums = Ints;
  static constexpr int kLevels = 127, kGroup = 16, kDepth = 4, kOffset = 128, kTileRows = 6;

  static INLINE Weights LoadWeights(const int8_t* from, int half) {
    return Read<Ints>(from + half * sizeof(Ints));
  }
  static INLINE Sums MultiplyAdd(Sums sums, Weights weights, const Activation* x) {
    return AddByteProducts(sums, weights, Broadcast(x));
  }
};

// After the rotation one scale serves a whole row, or as much of it as a lane can sum. So the
// float totals need no registers, and a tile is twice as wide.
struct RotatedDot : Int8Dot {
  static constexpr int kGroup = 32768, kTileBlocks = 2;
  static_assert(int64_t{kLevels} * (255 + kOffset) * kGroup <= INT32_MAX);
};

struct Int4Dot : NibbleDot {
  using Activation = int8_t;
  using Sums = Ints;
  static constexpr int kLevels = 127, kOffset = 8, kTileRows = 6;

  static INLINE Sums MultiplyAdd(Sums sums, Weights weights, const Activation* x) {
    return Int8Dot::MultiplyAdd(sums, weights, x);
  }
};

#elif defined(VARIANT_AVX2) || defined(VARIANT_AVX512)

// Spelled out, since from intrinsics GCC regroups the additions and spills their terms.
#define VECTOR_OPERATION(name, instruction)                               \
  INLINE Ints name(Ints a, Ints b) {                                      \
    Ints result;                                                          \
    asm(instruction " %2, %1, %0" : "=v"(result) : "v"(a), "v"(b));       \
    return result;                                                        \
  }
VECTOR_OPERATION(BytePairProducts, "vpmaddubsw")  // Unsigned by signed, into 16 bits.
VECTOR_OPERATION(ShortPairProducts, "vpmaddwd")   // Into 32 bits.
VECTOR_OPERATION(AddShorts, "vpaddw")
#undef VECTOR_OPERATION

// Without VNNI, products of bytes are summed in 16 bits, which two of them can overflow. So a
// bundle's levels are scaled until the positive ones add up to at most 128, and the negative ones
// too. Then no weights, stored with 128 added, can take its sum past 255 * 128. Widening the sums
// takes a multiplication anyway, which applies each bundle's own scale for free.
// Bundles of eight are 4% faster, but take SmolLM2-360M past its KL bound even when rotated.
struct Int8Dot : BaseDot {
  using Stored = int8_t;
  using Activation = Bundles;
  using Sums = Ints;
  struct Weights {
    Ints first, second;
  };
  // Rounding adds up to a half to each of a bundle's four levels.
  static constexpr int kLevels = 126, kMultipliers = 254, kGroup = 1024;
  static constexpr int kSteps = 2, kDepth = 4, kOffset = 128, kTileRows = kRegisters / 4;
  static_assert(int64_t{kGroup} / 4 * (kMultipliers + 1) * 256 * 128 <= INT32_MAX);

  static INLINE Weights LoadWeights(const int8_t* from, int half) {
    return {Read<Ints>(from + half * sizeof(Ints)), Read<Ints>(from + (2 + half) * sizeof(Ints))};
  }
  static INLINE Sums MultiplyAdd(Sums sums, const Weights& weights, const Activation* x) {
    const Ints shorts = AddShorts(BytePairProducts(weights.first, Broadcast(x->levels)),
                                  BytePairProducts(weights.second, Broadcast(x->levels + 4)));
    const Ints scaled = ShortPairProducts(shorts, Broadcast(x->multipliers));
    asm("vpaddd %1, %0, %0" : "+v"(sums) : "v"(scaled));
    return sums;
  }
};

using RotatedDot = Int8Dot;

// Nibbles are too small to saturate the byte multiply. Each lane holds two 16-bit sums, which may
// wrap on the way and end within 32 * 8 * 127.
struct Int4Dot : NibbleDot {
  using Activation = int8_t;
  using Sums = Ints;
  static constexpr int kLevels = 127, kOffset = 8, kTileRows = kRegisters == 32 ? 6 : 4;

  static INLINE int32_t Start(int32_t correction) { return correction & 0xffff; }
  static INLINE Sums MultiplyAdd(Sums sums, Weights weights, const Activation* x) {
    asm("vpaddw %1, %0, %0" : "+v"(sums) : "v"(BytePairProducts(weights, Broadcast(x))));
    return sums;
  }
  static INLINE Floats Finish(Sums sums) {
    return BaseDot::Finish(ShortPairProducts(sums, 0x10001 + Ints{}));
  }
};

#else

// Float multiply-add is the one vector operation that every processor does well.
struct Int8Dot : BaseDot {
  using Stored = int8_t;
  using Activation = float;
  using Weights = Ints;
  using Sums = Floats;
  static constexpr int kLevels = 0, kGroup = 512, kDepth = 4, kOffset = 0, kTileRows = 4;

  static INLINE Weights LoadWeights(const int8_t* from, int half) {
    return Read<Ints>(from + half * sizeof(Ints));
  }
  static INLINE Sums MultiplyAdd(Sums sums, Weights weights, const Activation* x) {
    static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
    Floats terms[kDepth];
    for (int i = 0; i < kDepth; ++i) {
      terms[i] = __builtin_convertvector((weights << (24 - 8 * i)) >> 24, Floats) * x[i];
    }
    return sums + ((terms[0] + terms[1]) + (terms[2] + terms[3]));
  }
};

using RotatedDot = Int8Dot;

struct Int4Dot : NibbleDot {
  using Activation = float;
  using Sums = Floats;
  static constexpr int kLevels = 0, kOffset = 0, kTileRows = 4;

  static INLINE Sums MultiplyAdd(Sums sums, Weights weights, const Activation* x) {
    // Adding 120 and flipping the top bit takes 8 from each byte, and none carries.
    const int32_t tops = static_cast<int32_t>(0x80808080);
    return Int8Dot::MultiplyAdd(sums, (weights + 0x78787878) ^ tops, x);
  }
};

#endif

// Doubled, mxfp4's values are whole numbers from -12 to 12, which multiply as int4's levels do.
struct Mxfp4Dot : Int4Dot {
  static constexpr bool kFp4 = true;
  static constexpr int kOffset = Int4Dot::kOffset ? 12 : 0;

  static INLINE Weights LoadWeights(const uint8_t* from, int half) {
    const Ints nibbles = Int4Dot::LoadWeights(from, half);
#if defined(__AVX512BW__) || defined(VARIANT_AVX2)
    const __m128i table = _mm_setr_epi8(12, 0, 4, 6, 8, 9, 10, 11, 12, 13, 14, 15, 16, 18, 20, 24);
#endif
#if defined(__AVX512BW__)
    return (Ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), (__m512i)nibbles);
#elif defined(VARIANT_AVX2)
    return (Ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), (__m256i)nibbles);
#else
    // The steps between the values double at level 4, and again at level 6.
    typedef int8_t Levels __attribute__((vector_size(sizeof(Ints))));
    const Levels levels = (Levels)nibbles - 8;
    const auto past = [levels](int8_t end) {
      const int8_t start = -end;
      return ((levels - end) & (levels > end)) + ((levels - start) & (levels < start));
    };
    return (Ints)(levels + past(4) + past(6) + past(6) + int8_t{kOffset});
#endif
  }

#if defined(VARIANT_AVX2) || defined(VARIANT_AVX512)
  // A lane's two 16-bit sums end within 16 * 12 * 127 only if each has its own correction.
  static constexpr bool kCorrectsHalves = true;
  static INLINE int32_t Correction(const int8_t* levels) {
    int32_t sums[2] = {};
    for (int i = 0; i < kGroup; ++i) sums[i / 2 % 2] -= kOffset * levels[i];
    return uint32_t(sums[1]) << 16 | uint16_t(sums[0]);
  }
  static INLINE int32_t Start(int32_t correction) { return correction; }
#elif !defined(VARIANT_VNNI)
  static INLINE Sums MultiplyAdd(Sums sums, Weights weights, const Activation* x) {
    return Int8Dot::MultiplyAdd(sums, weights, x);
  }
#endif
};

}  // namespace slipstream
