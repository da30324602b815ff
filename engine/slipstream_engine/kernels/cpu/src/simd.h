// Float vectors of the variant's width, in the vector extension that GCC and Clang share,
// so that one source serves every variant.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")

namespace slipstream {

#if defined(VARIANT_VNNI) || defined(VARIANT_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(VARIANT_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));
using Bfloat16 = uint16_t;

constexpr int kLineBytes = 64, kLineFloats = kLineBytes / sizeof(float);  // Of the caches.

constexpr int64_t CeilDiv(int64_t n, int64_t unit) { return (n + unit - 1) / unit; }
constexpr int64_t RoundUp(int64_t n, int64_t unit) { return CeilDiv(n, unit) * unit; }

template <typename T>
INLINE T Read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Subtracting zero is the one spelling of a broadcast that compilers may fold away.
INLINE Floats Splat(float x) { return x - Floats{}; }
INLINE Floats Load(const float* from) { return Read<Floats>(from); }
INLINE void Store(float* to, Floats v) { std::memcpy(to, &v, sizeof v); }

// The first `lanes` lanes only, for the end of an array. The others load as zeros.
INLINE Floats LoadFirst(const float* from, int lanes) {
#if defined(__AVX512F__)
  return (Floats)_mm512_maskz_loadu_ps((1 << lanes) - 1, from);
#else
  if (lanes == kLanes) return Load(from);
  float part[kLanes] = {};
  std::memcpy(part, from, lanes * sizeof(float));
  return Load(part);
#endif
}
INLINE void StoreFirst(float* to, Floats v, int lanes) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1 << lanes) - 1, (__m512)v);
#else
  if (lanes == kLanes) return Store(to, v);
  float part[kLanes];
  Store(part, v);
  std::memcpy(to, part, lanes * sizeof(float));
#endif
}

INLINE Floats Load(const Bfloat16* from) {
  // GCC widens a generic vector in two halves, which costs three instructions for one.
#if defined(__AVX512F__)
  return (Floats)((Ints)_mm512_cvtepu16_epi32(Read<__m256i>(from)) << 16);
#elif defined(VARIANT_AVX2)
  return (Floats)((Ints)_mm256_cvtepu16_epi32(Read<__m128i>(from)) << 16);
#else
  return (Floats)(__builtin_convertvector(Read<Halves>(from), Ints) << 16);
#endif
}

INLINE Ints LoadInts(const int8_t* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi32(Read<__m128i>(from));
#elif defined(VARIANT_AVX2)
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(Read<int64_t>(from)));
#else
  return __builtin_convertvector(Read<Bytes>(from), Ints);
#endif
}
INLINE Floats Load(const int8_t* from) { return __builtin_convertvector(LoadInts(from), Floats); }

INLINE void Store(Bfloat16* to, Floats v) {
  typedef uint32_t Words __attribute__((vector_size(sizeof v)));
  const Words bits = (Words)v;
  const Words nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // Ties go to even.
  const Halves halves = __builtin_convertvector(v != v ? 0x7fc0 + Words{} : nearest, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

INLINE Floats Select(Ints mask, Floats yes, Floats no) {
  return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}
INLINE Floats Abs(Floats x) { return (Floats)((Ints)x & INT32_MAX); }
INLINE Floats Max(Floats a, Floats b) { return a > b ? a : b; }

INLINE Ints LaneIndex() {
  Ints index{};
  UNROLL for (int i = 0; i < kLanes; ++i) index[i] = i;
  return index;
}

// Each lane gets the value of the lane whose index differs from its own in the bit `stride`.
template <typename Vector>
INLINE Vector Partners(Vector v, int stride) {
#if defined(__clang__)
  Vector partners;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) partners[lane] = v[lane ^ stride];
  return partners;
#else
  return __builtin_shuffle(v, LaneIndex() ^ stride);
#endif
}

// Combines the lanes pairwise, which keeps the dependency chain short.
template <typename Vector, typename Combine>
INLINE auto Reduce(Vector v, Combine combine) {
  UNROLL for (int stride : {8, 4, 2, 1}) {
    if (stride < kLanes) v = combine(v, Partners(v, stride));
  }
  return v[0];
}
template <typename Vector>
INLINE auto SumOf(Vector v) {
  return Reduce(v, [](auto a, auto b) { return a + b; });
}
template <typename Vector>
INLINE auto MaxOf(Vector v) {
  return Reduce(v, [](auto a, auto b) { return a > b ? a : b; });
}

INLINE bool AnyAbove(Floats v, float limit) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask((__m512)v, (__m512)Splat(limit), _CMP_GT_OQ);
#elif defined(VARIANT_AVX2)
  return _mm256_movemask_ps((__m256)(v > limit));
#else
  return SumOf(v > limit);
#endif
}

// As integers, magnitudes keep their order and NaN is the largest.
INLINE Ints LargerMagnitudes(Ints so_far, Floats v) {
  const Ints magnitudes = (Ints)Abs(v);
  return magnitudes > so_far ? magnitudes : so_far;
}
INLINE float PeakOf(Ints magnitudes) {
  const int32_t bits = MaxOf(magnitudes);
  return Read<float>(&bits);
}

// Whole numbers from -128 to 127, as bytes.
INLINE Bytes ToBytes(Ints whole) {
#if defined(__AVX512F__)
  return (Bytes)_mm512_cvtepi32_epi8((__m512i)whole);
#elif defined(VARIANT_AVX2)
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)whole),
                                         _mm256_extracti128_si256((__m256i)whole, 1));
  return (Bytes)_mm_cvtsi128_si64(_mm_packs_epi16(halves, halves));
#else
  return __builtin_convertvector(whole, Bytes);
#endif
}

// Adding 1.5 * 2^23 pushes the fraction out of a float. Holds below 2^22 in magnitude.
INLINE Floats Round(Floats x) { return (x + 12582912.0f) - 12582912.0f; }

INLINE Ints RoundToInts(Floats x) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtps_epi32((__m512)x);
#else
  return __builtin_convertvector(Round(x), Ints);
#endif
}

constexpr float kLog2E = 1.44269504f;

// 2^x to about 2e-7 relative: a power of two times a polynomial in the fraction that is left.
// Minus infinity gives exactly zero, and NaN stays NaN.
INLINE Floats Exp2(Floats x) {
#if defined(__AVX512F__)
  const Floats rest = (Floats)_mm512_reduce_ps((__m512)x, _MM_FROUND_FLOOR | _MM_FROUND_NO_EXC);
#else
  const Ints underflows = x < -126.0f;
  x = x > 127.0f ? Splat(127.0f) : x;
  const Floats power = Round(x - 0.5f), rest = x - power;
#endif
  Floats series = Splat(0.00186718286f);
  UNROLL for (float term : {0.00901668762f, 0.0558004471f, 0.240164153f, 0.693151363f, 1.0f}) {
    series = series * rest + term;
  }
#if defined(__AVX512F__)
  return (Floats)_mm512_scalef_ps((__m512)series, (__m512)x);
#else
  const Floats two_to_power = (Floats)((__builtin_convertvector(power, Ints) + 127) << 23);
  return Select(underflows, Floats{}, series * two_to_power);
#endif
}

INLINE Floats Tanh(Floats x) { return 1.0f - 2.0f / (Exp2(2 * kLog2E * x) + 1.0f); }

// Calls body(std::integral_constant<int, n>) for a run-time n in [1, kMax], so that a tile's
// height is a constant and its sums stay in registers.
template <int kMax, typename Body>
INLINE void WithConstant(int n, Body body) {
  if (n == kMax) return body(std::integral_constant<int, kMax>{});
  if constexpr (kMax > 1) WithConstant<kMax - 1>(n, body);
}

// Cache-line-aligned working memory that only grows, so a steady step allocates nothing.
template <typename T>
class Scratch {
 public:
  T* Get(int64_t count) {
    const int64_t lines = CeilDiv(count * sizeof(T), sizeof(Line));
    if (lines > capacity_) {
      lines_.reset(new Line[lines]);
      capacity_ = lines;
    }
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
  int64_t capacity_ = 0;
};

}  // namespace slipstream
