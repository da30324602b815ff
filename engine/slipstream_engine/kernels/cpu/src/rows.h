// Prepares a matmul's input, a row at a time: the norm, the rotation, and then the rounding.
#pragma once

#include <cmath>

#include "dot.h"

namespace slipstream {

constexpr int kRotationBlock = 64;  // As in quantization.py.

struct Input {
  const float* x;     // [rows, inputs]
  const float* gain;  // [inputs] for an RMS norm, or null
  int64_t rows, inputs, padded_inputs;
  float epsilon;
  bool rotated;  // The weights were rotated, so the input must be too.
};

// Activations that share a scale.
struct Group {
  float scale;
  int32_t correction;  // Cancels Dot::kOffset.
};

// The fast Walsh-Hadamard transform of a block, unscaled: first within vectors, then between them.
INLINE void Rotate(float* block) {
  constexpr int kVectors = kRotationBlock / kLanes;
  Floats v[kVectors];
  UNROLL for (int i = 0; i < kVectors; ++i) {
    v[i] = Load(block + i * kLanes);
    UNROLL for (int stride : {1, 2, 4, 8}) {
      if (stride >= kLanes) continue;
      const Floats signs = Select((LaneIndex() & stride) != 0, Splat(-1), Splat(1));
      v[i] = Partners(v[i], stride) + signs * v[i];
    }
  }
  UNROLL for (int stride : {1, 2, 4, 8}) {
    UNROLL for (int i = 0; i + stride < kVectors; ++i) {
      if (i & stride) continue;
      const Floats sum = v[i] + v[i + stride];
      v[i + stride] = v[i] - v[i + stride];
      v[i] = sum;
    }
  }
  UNROLL for (int i = 0; i < kVectors; ++i) Store(block + i * kLanes, v[i]);
}

// Writes a row as the weights expect it to values[padded_inputs], with zeros as padding.
NOINLINE inline void Transform(const Input& in, int64_t row, float* __restrict values) {
  const int64_t n = in.inputs;
  const float *x = in.x + row * n, *gain = in.gain;
  const auto at = [n](const float* array, int64_t i) {
    return i + kLanes <= n ? Load(array + i) : LoadFirst(array + i, n - i);
  };
  float factor = in.rotated ? 1 / std::sqrt(float{kRotationBlock}) : 1;
  if (gain) {
    Floats squares{};
    for (int64_t i = 0; i < n; i += kLanes) squares += at(x, i) * at(x, i);
    factor /= std::sqrt(SumOf(squares) / n + in.epsilon);
  }
  for (int64_t i = 0; i < n; i += kLanes) {
    Store(values + i, gain ? at(x, i) * factor * at(gain, i) : at(x, i) * factor);
  }
  std::fill(values + n, values + in.padded_inputs, 0.0f);
  for (int64_t i = 0; in.rotated && i < in.padded_inputs; i += kRotationBlock) {
    // The arithmetic hides the wait for the next row.
    UNROLL for (int line = 0; line < kRotationBlock; line += kLineFloats) {
      __builtin_prefetch(x + n + i + line);
    }
    Rotate(values + i);
  }
}

// Each form of StoreGroup stores values[count] as one group. A NaN or an infinity reaches the
// output through the scale, where rounding would have hidden it.

template <typename Dot>
INLINE Group StoreGroup(const float* values, int64_t count, float* out) {
  std::copy(values, values + count, out);
  return {1, 0};
}

template <typename Dot>
INLINE Group StoreGroup(const float* values, int64_t count, int8_t* out) {
  Ints largest{};
  for (int64_t i = 0; i < count; i += kLanes) largest = LargerMagnitudes(largest, Load(values + i));
  const float peak = PeakOf(largest), factor = peak > 1e-30f ? Dot::kLevels / peak : 0;
  Ints total{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Ints levels = std::isfinite(peak) ? RoundToInts(Load(values + i) * factor) : Ints{};
    const Bytes bytes = ToBytes(levels);
    std::memcpy(out + i, &bytes, sizeof bytes);
    total += levels;
  }
  return {peak / Dot::kLevels, -Dot::kOffset * SumOf(total)};
}

template <typename Dot>
INLINE Group StoreGroup(const float* values, int64_t count, Bundles* out) {
  constexpr int kWidth = sizeof out->levels;
  const auto over_bundle = [](Floats v) {
    v += Partners(v, 1);
    return v + Partners(v, 4);
  };
  // For each value, the larger of its bundle's positive and negative sums.
  alignas(64) float loads[Dot::kGroup];
  Ints largest{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats halves = 0.5f * Load(values + i);
    const Floats load = over_bundle(Abs(halves)) + Abs(over_bundle(halves));
    Store(loads + i, load);
    largest = LargerMagnitudes(largest, load);
  }
  const float peak = PeakOf(largest);
  const float scale = peak / (Dot::kLevels * Dot::kMultipliers);
  if (!(std::isfinite(peak) && peak > 1e-30f)) {
    std::fill(out, out + count / kWidth, Bundles{});
    return {scale, 0};
  }
  const float factor = Dot::kMultipliers / peak;
  alignas(64) int8_t levels[Dot::kGroup];
  alignas(64) int32_t multipliers[Dot::kGroup];
  Floats total{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats multiplier = Max(Round(Load(loads + i) * factor + 0.5f), Splat(1));
    const Floats level = Round(Load(values + i) * (factor * Dot::kLevels) / multiplier);
    const Bytes bytes = ToBytes(__builtin_convertvector(level, Ints));
    const Ints whole = __builtin_convertvector(multiplier, Ints);
    const Ints both = whole | Partners(whole, 2) << 16;
    std::memcpy(levels + i, &bytes, sizeof bytes);
    std::memcpy(multipliers + i, &both, sizeof both);
    total += level * multiplier;
  }
  for (int64_t i = 0; i < count; i += kWidth, ++out) {
    std::memcpy(out->levels, levels + i, sizeof out->levels);
    std::memcpy(out->multipliers, multipliers + i, sizeof out->multipliers);
  }
  return {scale, -Dot::kOffset * static_cast<int32_t>(SumOf(total))};
}

}  // namespace slipstream
