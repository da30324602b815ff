// What differs between the variants of the int8 matmul: one multiply-add, and the number format
// and weight layout that it needs.
//
//   Activation   how a rounded activation is stored; kLevels is its largest magnitude
//   kGroup       how many activations share a scale
//   kDepth       how many consecutive inputs one lane multiplies at once
//   kOffset      what was added to each stored weight
//   kTileRows    how many rows of sums fit the registers, two vectors wide
#pragma once

#include "simd.h"

namespace slipstream {

#if defined(VARIANT_VNNI)

// vpdpbusd multiplies unsigned bytes by signed ones, so the weights are stored with 128 added.
struct Dot {
  using Activation = int8_t;
  using Weights = Ints;
  using Sums = Ints;
  static constexpr int kLevels = 127, kGroup = 32, kDepth = 4, kOffset = 128, kTileRows = 6;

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
struct Dot {
  using Activation = int16_t;
  using Weights = __m256i;
  using Sums = Ints;
  static constexpr int kLevels = 32767, kGroup = 512, kDepth = 2, kOffset = 0, kTileRows = 6;
  static_assert(int64_t{kLevels} * 128 * kGroup <= INT32_MAX, "a group's sum must fit its lane");

  static INLINE Weights LoadWeights(const int8_t* from) {
    return _mm256_cvtepi8_epi16(Read<__m128i>(from));
  }
  static INLINE Sums MultiplyAdd(Sums sums, Weights weights, const Activation* x) {
    sums += (Ints)_mm256_madd_epi16(weights, _mm256_set1_epi32(Read<int32_t>(x)));
    asm("" : "+x"(sums));  // Stops GCC from regrouping the additions, which spills registers.
    return sums;
  }
};

#else

// Float multiply-add is the one vector operation that every processor does well.
struct Dot {
  using Activation = float;
  using Weights = Floats;
  using Sums = Floats;
  static constexpr int kLevels = 32767, kGroup = 512, kDepth = 1, kOffset = 0, kTileRows = 5;

  static INLINE Weights LoadWeights(const int8_t* from) {
    // Each lane moves its own byte of the word to the top, then shifts the sign back down.
    static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
    const uint32_t word = Read<uint32_t>(from);
    const Ints tops = {int32_t(word << 24), int32_t(word << 16), int32_t(word << 8), int32_t(word)};
    return __builtin_convertvector(tops >> 24, Floats);
  }
  static INLINE Sums MultiplyAdd(Sums sums, Weights weights, const Activation* x) {
    return sums + weights * *x;
  }
};

#endif

}  // namespace slipstream
