// What differs between the matmuls: one multiply-add, and the number format and weight layout
// that it needs.
//
//   Activation   how an activation is stored
//   kLevels      the largest integer that it is rounded to, or zero if it is not rounded
//   kGroup       how many activations share a scale
//   kDepth       how many consecutive inputs one lane multiplies at once
//   kOffset      what was added to each stored weight
//   kTileRows    how many rows of sums fit the registers, two vectors wide
#pragma once

#include "simd.h"

namespace slipstream {

// Weights in float32 or bfloat16, in every variant.
template <typename Type>
struct FloatDot {
  using Stored = Type;
  using Activation = float;
  using Weights = Floats;
  using Sums = Floats;
  static constexpr int kLevels = 0, kGroup = 512, kDepth = 1, kOffset = 0, kTileRows = 6;

  static INLINE Weights LoadWeights(const Stored* from) { return Load(from); }
  static INLINE Sums MultiplyAdd(Sums sums, Weights weights, const Activation* x) {
    return sums + weights * *x;
  }
};

#if defined(VARIANT_VNNI)

// vpdpbusd multiplies unsigned bytes by signed ones, so the weights are stored with 128 added.
// Groups of 32 would be a little faster, but bring SmolLM2-360M to its KL bound of 0.008.
struct Int8Dot {
  using Stored = int8_t;
  using Activation = int8_t;
  using Weights = Ints;
  using Sums = Ints;
  static constexpr int kLevels = 127, kGroup = 16, kDepth = 4, kOffset = 128, kTileRows = 6;

  static INLINE Weights LoadWeights(const int8_t* from) { return Read<Ints>(from); }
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

#elif defined(VARIANT_AVX2)

// AVX2's byte multiply saturates, and working round that takes as many instructions as
// multiplying 16-bit numbers. So activations keep 16 bits, for free.
struct Int8Dot {
  using Stored = int8_t;
  using Activation = int16_t;
  using Weights = __m256i;
  using Sums = Ints;
  static constexpr int kLevels = 32767, kGroup = 512, kDepth = 2, kOffset = 0, kTileRows = 6;
  static_assert(int64_t{kLevels} * 128 * kGroup <= INT32_MAX, "a group's sum must fit its lane");

  static INLINE Weights LoadWeights(const int8_t* from) {
    return _mm256_cvtepi8_epi16(Read<__m128i>(from));
  }
  static INLINE Sums MultiplyAdd(Sums sums, Weights weights, const Activation* x) {
    // From the intrinsic, GCC regroups the additions or moves the sums between registers.
    const __m256i products = _mm256_madd_epi16(weights, _mm256_set1_epi32(Read<int32_t>(x)));
    asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(products));
    return sums;
  }
};

#else

// Float multiply-add is the one vector operation that every processor does well.
struct Int8Dot {
  using Stored = int8_t;
  using Activation = float;
  using Weights = Ints;
  using Sums = Floats;
  static constexpr int kLevels = 0, kGroup = 512, kDepth = 4, kOffset = 0, kTileRows = 4;

  static INLINE Weights LoadWeights(const int8_t* from) { return Read<Ints>(from); }
  static INLINE Sums MultiplyAdd(Sums sums, Weights weights, const Activation* x) {
    static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
    Floats terms[kDepth];
    for (int i = 0; i < kDepth; ++i) {
      terms[i] = __builtin_convertvector((weights << (24 - 8 * i)) >> 24, Floats) * x[i];
    }
    return sums + ((terms[0] + terms[1]) + (terms[2] + terms[3]));
  }
};

#endif

}  // namespace slipstream
