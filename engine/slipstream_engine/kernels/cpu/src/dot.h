// What differs between the matmuls: one multiply-add, and the number format and weight layout
// that it needs.
//
//   Activation   how an activation is stored
//   kLevels      the largest integer that it is rounded to, or zero if it is not rounded
//   kGroup       how many activations share a scale
//   kDepth       how many consecutive inputs one lane multiplies at once
//   kOffset      what was added to each stored weight
//   kTileRows    how many rows of sums fit the registers, two vectors wide
//   kNibbles     whether a stored byte holds two weights, with scales for each group
#pragma once

#include "simd.h"

namespace slipstream {

struct BaseDot {
  static constexpr bool kNibbles = false;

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

// vpdpbusd multiplies unsigned bytes by signed ones, so the weights are stored with 128 added.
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
#if defined(__AVX512VNNI__)
    const __m512i four = _mm512_set1_epi32(Read<int32_t>(x));
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, four);
#else
    // The instruction spelled out, to check this variant on a processor that lacks it.
    UNROLL for (int i = 0; i < kDepth; ++i) sums += (weights >> 8 * i & 0xff) * int32_t{x[i]};
    return sums;
#endif
  }
};

// After the rotation one scale serves a whole row, or as much of it as a lane can sum.
struct RotatedDot : Int8Dot {
  static constexpr int kGroup = 32768;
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

#elif defined(VARIANT_AVX2)

// AVX2's byte multiply saturates, and working round that takes as many instructions as
// multiplying 16-bit numbers. So activations keep 16 bits, for free.
struct Int8Dot : BaseDot {
  using Stored = int8_t;
  using Activation = int16_t;
  using Weights = __m256i;
  using Sums = Ints;
  static constexpr int kLevels = 32767, kGroup = 512, kDepth = 2, kOffset = 0, kTileRows = 6;
  static_assert(int64_t{kLevels} * 128 * kGroup <= INT32_MAX, "a group's sum must fit its lane");

  static INLINE Weights LoadWeights(const int8_t* from, int half) {
    return _mm256_cvtepi8_epi16(Read<__m128i>(from + half * sizeof(__m128i)));
  }
  static INLINE Sums MultiplyAdd(Sums sums, Weights weights, const Activation* x) {
    // From the intrinsic, GCC regroups the additions or moves the sums between registers.
    const __m256i products = _mm256_madd_epi16(weights, _mm256_set1_epi32(Read<int32_t>(x)));
    asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(products));
    return sums;
  }
};

using RotatedDot = Int8Dot;

// Nibbles are too small to saturate the byte multiply. Each lane holds two 16-bit sums, which may
// wrap on the way and end within 32 * 8 * 127.
struct Int4Dot : NibbleDot {
  using Activation = int8_t;
  using Sums = Ints;
  static constexpr int kLevels = 127, kOffset = 8, kTileRows = 4;

  static INLINE int32_t Start(int32_t correction) { return correction & 0xffff; }
  static INLINE Sums MultiplyAdd(Sums sums, Weights weights, const Activation* x) {
    const __m256i four = _mm256_set1_epi32(Read<int32_t>(x));
    asm("vpaddw %1, %0, %0" : "+x"(sums) : "x"(_mm256_maddubs_epi16((__m256i)weights, four)));
    return sums;
  }
  static INLINE Floats Finish(Sums sums) {
    return BaseDot::Finish((Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)));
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

}  // namespace slipstream
