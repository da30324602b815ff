// Rounds a matrix to int8 exactly as quantization.py does. NumPy takes several times as long, which
// a trainer would wait for at every step.

#include <cmath>

#include "simd.h"

namespace slipstream {
namespace {

INLINE uint32_t Bits(float x) { return Read<uint32_t>(&x); }
INLINE uint32_t Bits(Bfloat16 x) { return uint32_t{x} << 16; }
INLINE float FromBits(uint32_t bits) { return Read<float>(&bits); }

template <typename Weight>
float RoundRow(const Weight* __restrict row, int64_t inputs, int8_t* __restrict levels) {
  // Magnitudes sort like their bits, and a compiler may vectorize a maximum only over integers.
  int32_t peak = 0;
  for (int64_t i = 0; i < inputs; ++i) peak = std::max<int32_t>(peak, Bits(row[i]) & 0x7fffffff);
  const float scale = FromBits(peak) / 127, divisor = scale == 0 ? 1 : scale;
  // Adding this rounds to the nearest even integer, and leaves it in the sum's lowest bits.
  constexpr float kRounder = 3 << 22;
  for (int64_t i = 0; i < inputs; ++i) {
    levels[i] = static_cast<int8_t>(Bits(FromBits(Bits(row[i])) / divisor + kRounder));
  }
  return scale;
}

}  // namespace

// The weights are finite, and in float32 or else in bfloat16.
extern "C" __attribute__((visibility("default"))) void slipstream_round_rows(
    const void* weights, bool float32, int64_t rows, int64_t inputs, int8_t* levels,
    float* scales) {
  for (int64_t row = 0, at = 0; row < rows; ++row, at += inputs) {
    scales[row] = float32
                      ? RoundRow(static_cast<const float*>(weights) + at, inputs, levels + at)
                      : RoundRow(static_cast<const Bfloat16*>(weights) + at, inputs, levels + at);
  }
}

}  // namespace slipstream
