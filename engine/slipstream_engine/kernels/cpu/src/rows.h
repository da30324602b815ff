// Prepares a matmul's input, a row at a time: the prologue, the rotation, and then the rounding.
#pragma once

#include <cmath>

#include "dot.h"

namespace slipstream {

constexpr int kRotationBlock = 64;  // As in quantization.py.

enum class Prologue { kNone, kRmsNorm, kSiluGate, kGeluGate };

constexpr bool IsGate(Prologue prologue) { return prologue >= Prologue::kSiluGate; }

struct Input {
  const float* x;     // [rows, inputs], or [rows, 2 * inputs] for a gate
  const float* gain;  // [inputs], for kRmsNorm
  int64_t rows, inputs, padded_inputs;
  Prologue prologue;
  float epsilon;
  bool rotated;  // The weights were rotated, so the input must be too.
};

// Activations that share a scale.
struct Group {
  float scale;
  int32_t correction;  // Cancels Dot::kOffset.
};

// The fast Walsh-Hadamard transform of each block: first within vectors, then between them.
inline void Rotate(float* values, int64_t count) {
  constexpr int kVectors = kRotationBlock / kLanes;
  for (float* block = values; block < values + count; block += kRotationBlock) {
    Floats v[kVectors];
    UNROLL for (int i = 0; i < kVectors; ++i) {
      v[i] = Load(block + i * kLanes) / std::sqrt(float{kRotationBlock});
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
}

// Writes a row as the weights expect it to values[padded_inputs], with zeros as padding.
inline void Transform(const Input& in, int64_t row, float* __restrict values) {
  const int64_t n = in.inputs;
  const float* x = in.x + row * n * (IsGate(in.prologue) ? 2 : 1);
  std::copy(x, x + n, values);
  std::fill(values + n, values + in.padded_inputs, 0.0f);
  if (in.prologue == Prologue::kRmsNorm) {
    Floats squares{};
    for (int64_t i = 0; i < n; i += kLanes) squares += Load(values + i) * Load(values + i);
    const float inverse_rms = 1 / std::sqrt(SumOf(squares) / n + in.epsilon);
    for (int64_t i = 0; i < n; ++i) values[i] = values[i] * inverse_rms * in.gain[i];
  } else if (IsGate(in.prologue)) {
    const bool gelu = in.prologue == Prologue::kGeluGate;
    for (int64_t i = 0; i < n; i += kLanes) {
      const Floats gate = Load(values + i);
      // GELU's (1 + tanh(y)) / 2 is the logistic function of 2y.
      const Floats odds = gelu ? 1.59576912f * (gate + 0.044715f * gate * gate * gate) : gate;
      Store(values + i, gate / (1.0f + Exp(-odds)));
    }
    for (int64_t i = 0; i < n; ++i) values[i] *= x[n + i];
  }
  if (in.rotated) Rotate(values, in.padded_inputs);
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
  Floats total{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats levels = std::isfinite(peak) ? Round(Load(values + i) * factor) : Floats{};
    const Bytes bytes = ToBytes(levels);
    std::memcpy(out + i, &bytes, sizeof bytes);
    total += levels;
  }
  return {peak / Dot::kLevels, -Dot::kOffset * static_cast<int32_t>(SumOf(total))};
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
    const Bytes bytes = ToBytes(level);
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
