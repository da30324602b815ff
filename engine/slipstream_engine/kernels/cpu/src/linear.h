// The matmul: out = prologue(x) @ (weights * scales).T
//
// No row's result depends on another row, so a request gets the same bits alone and in a batch.
#pragma once

#include "dot.h"
#include "rows.h"
#include "thread_pool.h"

namespace slipstream {

constexpr int kInputUnit = 32;  // The packed input width is a multiple of this.

struct LinearArgs : Input {
  const void* weights;  // [blocks, padded_inputs / kDepth, kBlockChannels, kDepth]
  const void* scales;   // int8: [outputs] in float32. int4: [blocks, groups, kBlockChannels]
  float* out;           // [rows, outputs]
  int64_t outputs;
};

template <typename Dot>
class Linear {
  using Stored = typename Dot::Stored;
  using Activation = typename Dot::Activation;
  using Sums = typename Dot::Sums;

 public:
  explicit Linear(const LinearArgs& args)
      : a_(args),
        width_(args.padded_inputs / kInputsPerActivation),
        groups_(CeilDiv(args.padded_inputs, Dot::kGroup)) {
    thread_local Scratch<Activation> prepared;
    thread_local Scratch<Group> groups;
    prepared_ = prepared.Get(a_.rows * width_);
    group_ = groups.Get(a_.rows * groups_);
  }

  void Run(ThreadPool& pool) const {
    if (a_.rows == 0) return;
    pool.For(a_.rows, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) Prepare(row);
    });
    // Rows go in panels that stay in the second-level cache while all the weights pass by.
    const int64_t panels = CeilDiv(a_.rows * width_ * sizeof(Activation), kPanelBytes);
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
  // A pass is one multiply-add for each row and each half of a block.
  static constexpr int kPassInputs = Dot::kDepth * Dot::kSteps;
  static constexpr int kPassStored = kBlockChannels * kPassInputs / (Dot::kNibbles ? 2 : 1);
  static constexpr int kPassBytes = kPassStored * sizeof(Stored);
  static constexpr int kPassesPerLine = std::max(1, 64 / kPassBytes);
  static constexpr int kInputsPerActivation = std::is_class_v<Activation> ? kPassInputs : 1;
  static constexpr int kGroupWidth = Dot::kGroup / kInputsPerActivation;

  void Prepare(int64_t row) const {
    thread_local Scratch<float> scratch;
    float* values = scratch.Get(a_.padded_inputs);
    Transform(a_, row, values);
    for (int64_t g = 0; g < groups_; ++g) {
      const int64_t count = std::min<int64_t>(Dot::kGroup, a_.padded_inputs - g * Dot::kGroup);
      group_[row * groups_ + g] = StoreGroup<Dot>(values + g * Dot::kGroup, count,
                                                  prepared_ + row * width_ + g * kGroupWidth);
    }
  }

  void MultiplyBlock(int64_t row, int64_t end, int64_t block) const {
    const int64_t block_stored = a_.padded_inputs / kPassInputs * kPassStored;
    const Stored* weights = static_cast<const Stored*>(a_.weights) + block * block_stored;
    // The first tile would wait for memory and the rest leave it idle, so each tile fetches its
    // share of the next block.
    int64_t tiles = CeilDiv(end - row, Dot::kTileRows);
    const int64_t lead = tiles > 1 ? block_stored * sizeof(Stored) : kPrefetchBytes;
    const char* wanted_soon = reinterpret_cast<const char*>(weights) + lead;
    const int64_t pace = CeilDiv(kPassBytes, tiles);
    // Even tiles: 7 rows run as 4 + 3, since a tile of one row is mostly overhead.
    for (; tiles > 0; --tiles) {
      const int height = CeilDiv(end - row, tiles);
      WithConstant<Dot::kTileRows>(height, [&](auto rows) {
        MultiplyTile<rows>(row, block, weights, wanted_soon, pace);
      });
      row += height;
      wanted_soon += a_.padded_inputs / kPassInputs * pace;
    }
  }

  // `wanted_soon` moves on by `pace` bytes with each pass.
  template <int kRows>
  __attribute__((noinline)) void MultiplyTile(int64_t row, int64_t block, const Stored* weights,
                                              const char* wanted_soon, int64_t pace) const {
    const int64_t width = width_;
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
      const Activation* end = x + std::min<int64_t>(kGroupWidth, width - g * kGroupWidth);
      while (x < end) {
        UNROLL for (int ahead = 0; ahead < kPassBytes; ahead += 64) {
          __builtin_prefetch(wanted_soon + ahead);
        }
        wanted_soon += pace * kPassesPerLine;
        for (int pass = 0; pass < kPassesPerLine; ++pass) {
          const auto low = Dot::LoadWeights(weights, 0);
          const auto high = Dot::LoadWeights(weights, 1);
          UNROLL for (int r = 0; r < kRows; ++r) {
            sums[r][0] = Dot::MultiplyAdd(sums[r][0], low, x + r * width);
            sums[r][1] = Dot::MultiplyAdd(sums[r][1], high, x + r * width);
          }
          weights += kPassStored;
          x += kPassInputs / kInputsPerActivation;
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
  const int64_t width_, groups_;  // The size of a prepared row.
  Activation* prepared_;          // [rows, width]
  Group* group_;                  // [rows, groups]
};

}  // namespace slipstream
