// The matmul's inner loops: a few prepared rows times a block or two of weights, in registers.
#pragma once

#include <numeric>

#include "dot.h"
#include "lookahead.h"
#include "rows.h"

namespace slipstream {

// A row of totals has room for two tiles' blocks, since a gate's second half can straddle two.
constexpr int kTotalsWidth = 4 * kBlockChannels;

// The scales and zero points of weights in four bits, each [blocks, count, kBlockChannels].
struct WeightGroups {
  static constexpr int kZeroSteps = 16;  // As in quantization.py.

  const char* scales = nullptr;
  const int8_t* zeros = nullptr;
  int64_t count = 0;
  int shift = 0;        // A group of weights is as long as 2^shift groups of activations.
  int scale_bytes = 0;  // Those of a bfloat16 or a float, or one for mxfp4.

  WeightGroups OfBlock(int64_t block) const {
    const int64_t first = block * count * kBlockChannels;
    return {scales + first * scale_bytes, zeros + first, count, shift, scale_bytes};
  }
  INLINE Floats Scales(int64_t at) const {
    return scale_bytes == sizeof(float) ? Load(reinterpret_cast<const float*>(scales) + at)
                                        : Load(reinterpret_cast<const Bfloat16*>(scales) + at);
  }
  // mxfp4's scale is a float's exponent field. It is halved, since the values were doubled.
  INLINE Floats HalvedPowers(int64_t at) const {
    return 0.5f * (Floats)((LoadInts(reinterpret_cast<const int8_t*>(scales) + at) & 0xff) << 23);
  }
};

// A matmul's input in the form that `Dot` multiplies.
template <typename Dot>
class PreparedRows {
  using Stored = typename Dot::Stored;
  using Activation = typename Dot::Activation;
  using Sums = typename Dot::Sums;

 public:
  // A pass is one multiply-add for each row and each half of a block.
  static constexpr int kPassInputs = Dot::kDepth * Dot::kSteps;
  static constexpr int kPassStored = kBlockChannels * kPassInputs / (Dot::kNibbles ? 2 : 1);
  static constexpr int kPassBytes = kPassStored * sizeof(Stored);
  // Where a group's weights are as many bytes as a round of a Fetch, each group fetches one.
  static constexpr bool kFetchesRounds =
      Dot::kGroup / kPassInputs * kPassBytes == kStreams * kLineBytes;

  explicit PreparedRows(const Input& in)
      : width_(in.padded_inputs / kInputsPerActivation),
        groups_(CeilDiv(in.padded_inputs, Dot::kGroup)) {
    thread_local Scratch<Activation> activations;
    thread_local Scratch<Group> groups;
    activations_ = activations.Get(in.rows * width_);
    group_ = groups.Get(in.rows * groups_);
    thread_local Scratch<float> zero_factors;
    zero_factors_ = zero_factors.Get(kHasZeros ? in.rows * groups_ : 0);
  }

  int64_t row_bytes() const { return width_ * sizeof(Activation); }

  // Row `from` of the input becomes the prepared row `row`.
  void Prepare(const Input& in, int64_t from, int64_t row) const {
    thread_local Scratch<float> scratch;
    float* values = scratch.Get(in.padded_inputs);
    Transform(in, from, values);
    for (int64_t g = 0; g < groups_; ++g) {
      const int64_t count = std::min<int64_t>(Dot::kGroup, in.padded_inputs - g * Dot::kGroup);
      const float* first = values + g * Dot::kGroup;
      Group group = StoreGroup<Dot>(first, count, GroupAt(row, g));
      if constexpr (Dot::kCorrectsHalves) group.correction = Dot::Correction(GroupAt(row, g));
      group_[row * groups_ + g] = group;
      if constexpr (kHasZeros) {
        float sum;
        if constexpr (Dot::kOffset != 0) {
          sum = group.correction / -Dot::kOffset;
        } else {
          sum = std::accumulate(first, first + count, 0.0f);
        }
        zero_factors_[row * groups_ + g] = sum / -WeightGroups::kZeroSteps;
      }
    }
  }

  void Copy(int64_t from, int64_t row) const {
    std::copy_n(GroupAt(from, 0), width_, GroupAt(row, 0));
    std::copy_n(group_ + from * groups_, groups_, group_ + row * groups_);
    if constexpr (kHasZeros) {
      std::copy_n(zero_factors_ + from * groups_, groups_, zero_factors_ + row * groups_);
    }
  }

  // Writes out[kRows, kTotalsWidth] for one block, which has groups only in four bits.
  // The prefetches start at `wanted`, and move on by `pace` bytes with each pass. If it fetches
  // rounds, they are of `next`, as in MultiplyPair.
  template <int kRows>
  NOINLINE void Multiply(int64_t row, const Stored* weights, const WeightGroups of_block,
                         const char* wanted, int64_t pace, Fetch& next, int period,
                         float* out) const {
    int64_t wait = period;
    Fetch fetch = next;
    const int64_t width = width_;
    const Activation* x = GroupAt(row, 0);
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
      if (kFetchesRounds && --wait == 0) {
        fetch.Round();
        wait = period;
      }
      while (x < end) {
        UNROLL for (int ahead = 0; !kFetchesRounds && ahead < kPassBytes; ahead += kLineBytes) {
          __builtin_prefetch(wanted + ahead);
        }
        wanted += pace * kPassesPerLine;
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
        Floats step = Splat(1), zero{};
        if constexpr (Dot::kFp4) {
          step = of_block.HalvedPowers(g * kBlockChannels + v * kLanes);
        } else if constexpr (kHasZeros) {
          const int64_t at = (g >> of_block.shift) * kBlockChannels + v * kLanes;
          step = of_block.Scales(at);
          zero = Load(of_block.zeros + at);
        }
        UNROLL for (int r = 0; r < kRows; ++r) {
          const float scale = Dot::kLevels != 0 ? group[r * groups_].scale : 1;
          Floats sum = Dot::Finish(sums[r][v]);
          if constexpr (kHasZeros) sum += zero * zero_factors_[(row + r) * groups_ + g];
          totals[r][v] += sum * (step * scale);
        }
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < 2; ++v) Store(out + r * kTotalsWidth + v * kLanes, totals[r][v]);
    }
    next = fetch;
  }

  // The same for two blocks, which lie `apart`. A period of one fetches as many bytes as it
  // reads, a period of two half as many, and zero none.
  template <int kRows>
  NOINLINE void MultiplyPair(int64_t row, const Stored* weights, int64_t apart, Fetch& wanted,
                             int period, float* out) const {
    constexpr int kPasses = kStreams * kLineBytes / (2 * kPassBytes);  // They read one round.
    const int64_t width = width_;
    const Activation* x = GroupAt(row, 0);
    int64_t wait = period;
    for (int64_t g = 0; g < groups_; ++g) {
      const Group* group = group_ + row * groups_ + g;
      Sums sums[kRows][4];
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (Sums& sum : sums[r]) sum = group[r * groups_].correction + Sums{};
      }
      const Activation* end = x + std::min<int64_t>(kGroupWidth, width - g * kGroupWidth);
      do {
        if (--wait == 0) {
          wanted.Round();
          wait = period;
        }
        UNROLL for (int pass = 0; pass < kPasses; ++pass) {
          typename Dot::Weights columns[4];
          UNROLL for (int v = 0; v < 4; ++v) {
            columns[v] = Dot::LoadWeights(weights + v / 2 * apart, v % 2);
          }
          UNROLL for (int r = 0; r < kRows; ++r) {
            UNROLL for (int v = 0; v < 4; ++v) {
              sums[r][v] = Dot::MultiplyAdd(sums[r][v], columns[v], x + r * width);
            }
          }
          weights += kPassStored;
          x += kPassInputs;
        }
      } while (x < end);
      UNROLL for (int r = 0; r < kRows; ++r) {
        const float scale = group[r * groups_].scale;
        UNROLL for (int v = 0; v < 4; ++v) {
          float* total = out + r * kTotalsWidth + v * kLanes;
          Store(total, (g ? Load(total) : Floats{}) + Dot::Finish(sums[r][v]) * scale);
        }
      }
    }
  }

 private:
  static constexpr bool kHasZeros = Dot::kNibbles && !Dot::kFp4;
  static constexpr int kPassesPerLine = std::max(1, kLineBytes / kPassBytes);
  static constexpr int kInputsPerActivation = std::is_class_v<Activation> ? kPassInputs : 1;
  static constexpr int kGroupWidth = Dot::kGroup / kInputsPerActivation;

  Activation* GroupAt(int64_t row, int64_t g) const {
    return activations_ + row * width_ + g * kGroupWidth;
  }

  const int64_t width_, groups_;  // The size of a row.
  Activation* activations_;       // [rows, width]
  Group* group_;                  // [rows, groups]
  float* zero_factors_;           // [rows, groups] what a zero point of one adds to a sum, in int4
};

}  // namespace slipstream
