// The matmul: out = prologue(x) @ (weights * scales).T
//
// Each row is first transformed and, for an integer Dot, rounded in groups that share a scale. No
// row's result depends on another row, so a request gets the same bits alone and in a batch.
#pragma once

#include <cmath>

#include "dot.h"
#include "thread_pool.h"

namespace slipstream {

constexpr int kBlockChannels = 2 * kLanes;  // Output channels whose weights are stored together.
constexpr int kInputUnit = 32;              // The packed input width is a multiple of this.
constexpr int kRotationBlock = 64;          // As in quantization.py.

enum class Prologue { kNone, kRmsNorm, kSiluGate, kGeluGate };

constexpr bool IsGate(Prologue prologue) { return prologue >= Prologue::kSiluGate; }

struct LinearArgs {
  const float* x;         // [rows, inputs], or [rows, 2 * inputs] for a gate
  const void* weights;    // [blocks, padded_inputs / kDepth, kBlockChannels, kDepth]
  const void* scales;     // int8: [outputs] in float32. int4: [blocks, groups, kBlockChannels]
  const float* gain;      // [inputs], for kRmsNorm
  float* out;             // [rows, outputs]
  int64_t rows, inputs, padded_inputs, outputs;
  Prologue prologue;
  float epsilon;
  bool rotated;           // The weights were, so the input must be.
};

template <typename Dot>
class Linear {
  using Stored = typename Dot::Stored;
  using Activation = typename Dot::Activation;
  using Sums = typename Dot::Sums;

 public:
  explicit Linear(const LinearArgs& args)
      : a_(args), groups_(CeilDiv(args.padded_inputs, Dot::kGroup)) {
    thread_local Scratch<Activation> prepared;
    thread_local Scratch<Group> groups;
    prepared_ = prepared.Get(a_.rows * a_.padded_inputs);
    group_ = groups.Get(a_.rows * groups_);
  }

  void Run(ThreadPool& pool) const {
    if (a_.rows == 0) return;
    pool.For(a_.rows, [&](int64_t begin, int64_t end) {
      thread_local Scratch<float> scratch;
      float* values = scratch.Get(a_.padded_inputs);
      for (int64_t row = begin; row < end; ++row) {
        Transform(row, values);
        if (a_.rotated) Rotate(values);
        if constexpr (Dot::kLevels != 0) RoundRow(row, values);
        std::copy(values, values + a_.padded_inputs, prepared_ + row * a_.padded_inputs);
      }
    });
    // Rows go in panels that stay in the second-level cache while all the weights pass by.
    const int64_t row_bytes = a_.padded_inputs * sizeof(Activation);
    const int64_t panels = CeilDiv(a_.rows * row_bytes, kPanelBytes);
    const int64_t panel_rows = RoundUp(CeilDiv(a_.rows, panels), Dot::kTileRows);
    const int64_t blocks = CeilDiv(a_.outputs, kBlockChannels);
    pool.For(CeilDiv(a_.rows, panel_rows) * blocks, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t first = task / blocks * panel_rows;
        MultiplyBlock(first, std::min(a_.rows, first + panel_rows), task % blocks);
      }
    });
  }

 private:
  static constexpr int64_t kPanelBytes = 256 << 10;
  static constexpr int kPrefetchBytes = 2048;
  static constexpr int kStepStored = kBlockChannels * Dot::kDepth / (Dot::kNibbles ? 2 : 1);
  static constexpr int kStepBytes = kStepStored * sizeof(Stored);
  static constexpr int kStepsPerLine = std::max(1, 64 / kStepBytes);

  struct Group {
    float scale;
    int32_t correction;  // Cancels Dot::kOffset.
  };

  // Writes the prologue's result to values[padded_inputs], with zeros as padding.
  void Transform(int64_t row, float* values) const {
    const int64_t n = a_.inputs;
    const float* x = a_.x + row * n * (IsGate(a_.prologue) ? 2 : 1);
    std::copy(x, x + n, values);
    std::fill(values + n, values + a_.padded_inputs, 0.0f);
    if (a_.prologue == Prologue::kRmsNorm) {
      Floats squares{};
      for (int64_t i = 0; i < n; i += kLanes) squares += Load(values + i) * Load(values + i);
      const float inverse_rms = 1 / std::sqrt(SumOf(squares) / n + a_.epsilon);
      for (int64_t i = 0; i < n; ++i) values[i] = values[i] * inverse_rms * a_.gain[i];
    } else if (IsGate(a_.prologue)) {
      const bool gelu = a_.prologue == Prologue::kGeluGate;
      for (int64_t i = 0; i < n; i += kLanes) {
        const Floats gate = Load(values + i);
        // GELU's (1 + tanh(y)) / 2 is the logistic function of 2y.
        const Floats odds = gelu ? 1.59576912f * (gate + 0.044715f * gate * gate * gate) : gate;
        Store(values + i, gate / (1.0f + Exp(-odds)));
      }
      for (int64_t i = 0; i < n; ++i) values[i] *= x[n + i];
    }
  }

  // The fast Walsh-Hadamard transform of each block: first within vectors, then between them.
  void Rotate(float* values) const {
    constexpr int kVectors = kRotationBlock / kLanes;
    for (float* block = values; block < values + a_.padded_inputs; block += kRotationBlock) {
      Floats v[kVectors];
      UNROLL for (int i = 0; i < kVectors; ++i) {
        v[i] = Load(block + i * kLanes) / std::sqrt(float{kRotationBlock});
        UNROLL for (int stride = 1; stride < kLanes; stride *= 2) {
          Floats partner;
          UNROLL for (int lane = 0; lane < kLanes; ++lane) partner[lane] = v[i][lane ^ stride];
          v[i] = partner + Select((LaneIndex() & stride) != 0, -v[i], v[i]);
        }
      }
      UNROLL for (int stride = 1; stride < kVectors; stride *= 2) {
        UNROLL for (int i = 0; i < kVectors; ++i) {
          if (i & stride) continue;
          const Floats sum = v[i] + v[i + stride];
          v[i + stride] = v[i] - v[i + stride];
          v[i] = sum;
        }
      }
      UNROLL for (int i = 0; i < kVectors; ++i) Store(block + i * kLanes, v[i]);
    }
  }

  void RoundRow(int64_t row, float* values) const {
    for (int64_t group = 0; group < groups_; ++group) {
      const int64_t begin = group * Dot::kGroup;
      const int64_t end = std::min(a_.padded_inputs, begin + Dot::kGroup);
      // As integers, magnitudes keep their order and NaN is the largest. It then reaches the
      // output through the scale, where rounding would have hidden it.
      Ints largest{};
      for (int64_t i = begin; i < end; i += kLanes) {
        const Ints magnitude = (Ints)Load(values + i) & INT32_MAX;
        largest = magnitude > largest ? magnitude : largest;
      }
      const int32_t peak_bits = MaxOf(largest);
      const float peak = Read<float>(&peak_bits);
      const float factor = peak > 1e-30f ? Dot::kLevels / peak : 0;
      Floats total{};
      for (int64_t i = begin; i < end; i += kLanes) {
        const Floats level = std::isfinite(peak) ? Round(Load(values + i) * factor) : Floats{};
        Store(values + i, level);
        total += level;
      }
      const int32_t correction = -Dot::kOffset * static_cast<int32_t>(SumOf(total));
      group_[row * groups_ + group] = {peak / Dot::kLevels, correction};
    }
  }

  void MultiplyBlock(int64_t row, int64_t end, int64_t block) const {
    // Even tiles: 7 rows run as 4 + 3, since a tile of one row is mostly overhead.
    for (int64_t tiles = CeilDiv(end - row, Dot::kTileRows); tiles > 0; --tiles) {
      const int height = CeilDiv(end - row, tiles);
      WithConstant<Dot::kTileRows>(height, [&](auto rows) { MultiplyTile<rows>(row, block); });
      row += height;
    }
  }

  template <int kRows>
  __attribute__((noinline)) void MultiplyTile(int64_t row, int64_t block) const {
    const int64_t width = a_.padded_inputs;
    const auto* weights = static_cast<const Stored*>(a_.weights);
    weights += block * (width / Dot::kDepth) * kStepStored;
    const Activation* x = prepared_ + row * width;
    Floats totals[kRows][2] = {};
    for (int64_t g = 0; g < groups_; ++g) {
      const Group* group = group_ + row * groups_ + g;
      Sums sums[kRows][2] = {};
      if constexpr (Dot::kOffset != 0) {
        UNROLL for (int r = 0; r < kRows; ++r) {
          for (Sums& sum : sums[r]) sum += Dot::Start(group[r * groups_].correction);
        }
      }
      const Activation* end = x + std::min<int64_t>(Dot::kGroup, width - g * Dot::kGroup);
      while (x < end) {
        for (int ahead = 0; ahead < kStepBytes; ahead += 64) {
          __builtin_prefetch(reinterpret_cast<const char*>(weights) + kPrefetchBytes + ahead);
        }
        for (int step = 0; step < kStepsPerLine; ++step) {
          const auto low = Dot::LoadWeights(weights, 0);
          const auto high = Dot::LoadWeights(weights, 1);
          UNROLL for (int r = 0; r < kRows; ++r) {
            sums[r][0] = Dot::MultiplyAdd(sums[r][0], low, x + r * width);
            sums[r][1] = Dot::MultiplyAdd(sums[r][1], high, x + r * width);
          }
          weights += kStepStored;
          x += Dot::kDepth;
        }
      }
      UNROLL for (int v = 0; v < 2; ++v) {
        Floats steps = Splat(1);
        if constexpr (Dot::kNibbles) {
          const auto* scales = static_cast<const Bfloat16*>(a_.scales);
          steps = Load(scales + (block * groups_ + g) * kBlockChannels + v * kLanes);
        }
        UNROLL for (int r = 0; r < kRows; ++r) {
          const float scale = Dot::kLevels != 0 ? group[r * groups_].scale : 1;
          totals[r][v] += Dot::Finish(sums[r][v]) * (steps * scale);
        }
      }
    }
    const int64_t channel = block * kBlockChannels;
    const int64_t channels = std::min<int64_t>(kBlockChannels, a_.outputs - channel);
    constexpr bool kScaled = std::is_same_v<Stored, int8_t>;
    const auto* scales = static_cast<const float*>(a_.scales);
    UNROLL for (int r = 0; r < kRows; ++r) {
      float* out = a_.out + (row + r) * a_.outputs + channel;
      for (int v = 0; v < 2; ++v) {
        const int first = v * kLanes;
        const Floats total = totals[r][v];
        if (first + kLanes <= channels) {
          Store(out + first, kScaled ? total * Load(scales + channel + first) : total);
        } else {
          for (int c = first; c < channels; ++c) {
            out[c] = total[c - first] * (kScaled ? scales[channel + c] : 1);
          }
        }
      }
    }
  }

  const LinearArgs a_;
  const int64_t groups_;
  Activation* prepared_;  // [rows, padded_inputs]
  Group* group_;          // [rows, groups]
};

}  // namespace slipstream
