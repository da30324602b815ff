// Turns a tile's totals into outputs while they are cached: the scales, the bias, the gate and the
// residual. One function serves tiles of every height, so all rows are rounded alike.
#pragma once

#include "tile.h"

namespace slipstream {

enum class Gate { kNone, kSilu, kGeluTanh, kSwigluOai };

// A gate takes two channels for each output, which are `outputs` apart.
struct Output {
  const float* scales;  // [channels], or null
  const float* bias;    // [channels], or null
  float* out;           // [rows, outputs]
  int64_t outputs;
  Gate gate;
  float alpha, limit;                 // Of kSwigluOai.
  bool residual;                      // The result is added to `out`.
  const int32_t* out_rows = nullptr;  // [rows] where each row goes, if not to its own index

  float* Row(int64_t row) const { return out + (out_rows ? out_rows[row] : row) * outputs; }
};

INLINE Floats Activate(Gate gate, Floats x) {
  // GELU's (1 + tanh(y)) / 2 is the logistic function of 2y.
  const Floats odds = gate == Gate::kSilu ? x : 1.59576912f * (x + 0.044715f * x * x * x);
  return x / (1.0f + Exp2(odds * -kLog2E));
}

// Each comparison is false for NaN, which therefore passes.
INLINE Floats SwigluOai(Floats gate, Floats up, float alpha, Floats limit) {
  gate = gate > limit ? limit : gate;
  up = Max(-limit, up > limit ? limit : up);
  return gate / (1.0f + Exp2(gate * (alpha * -kLog2E))) * (up + 1.0f);
}

// The weights have pushed these out of the caches since the last step.
INLINE void PrefetchScales(const Output& to, int64_t first, int count) {
  if (!to.scales) return;
  NO_UNROLL for (int c = 0; c < count; c += kLineFloats) {
    __builtin_prefetch(to.scales + first + c);
    if (to.gate != Gate::kNone) __builtin_prefetch(to.scales + to.outputs + first + c);
  }
}

// A tile's rows are far apart, so the processor cannot foresee them.
INLINE void PrefetchOutput(const Output& to, int64_t row, int height, int64_t first, int count) {
  NO_UNROLL for (int r = 0; r < height; ++r) {
    const float* out = to.Row(row + r) + first;
    NO_UNROLL for (int c = 0; c < count; c += kLineFloats) __builtin_prefetch(out + c, 1);
  }
}

// Writes `count` outputs from `first` on, from totals[height, kTotalsWidth]. LoRA's `terms`, if
// any, have the same shape and add to the bias.
NOINLINE inline void WriteOutput(const Output to, int64_t row, int height, int64_t first,
                                 int count, const float* totals, const float* terms) {
  const int64_t end = first + count;
  const bool gated = to.gate != Gate::kNone;
  const int up = kBlockChannels + to.outputs % kBlockChannels;  // Where the second half lies.
  NO_UNROLL for (int64_t c = first; c < end; c += kLanes, totals += kLanes) {
    const int lanes = std::min<int64_t>(kLanes, end - c);
    const auto at = [&](const float* array, int64_t channel, float otherwise) {
      return array ? LoadFirst(array + channel, lanes) : Splat(otherwise);
    };
    const int64_t up_channel = gated ? to.outputs + c : c;
    const Floats scale = at(to.scales, c, 1), up_scale = at(to.scales, up_channel, 1);
    const Floats bias = at(to.bias, c, 0), up_bias = at(to.bias, up_channel, 0);
    NO_UNROLL for (int r = 0; r < height; ++r) {
      const float* total = totals + r * kTotalsWidth;
      float* out = to.Row(row + r) + c;
      Floats row_bias = bias, row_up_bias = up_bias;
      if (terms) {
        const float* term = terms + r * kTotalsWidth + (c - first);
        row_bias += Load(term);
        if (gated) row_up_bias += Load(term + up);
      }
      Floats y = Load(total) * scale + row_bias;
      if (to.gate == Gate::kSwigluOai) {
        y = SwigluOai(y, Load(total + up) * up_scale + row_up_bias, to.alpha, Splat(to.limit));
      } else if (gated) {
        y = Activate(to.gate, y) * (Load(total + up) * up_scale + row_up_bias);
      }
      if (to.residual) y += LoadFirst(out, lanes);
      StoreFirst(out, y, lanes);
    }
  }
}

}  // namespace slipstream
