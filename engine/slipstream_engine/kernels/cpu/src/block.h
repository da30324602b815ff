// Attention of a few query rows to one block of keys, as a step of the online softmax.
//
// A strip holds 16 tokens of one KV head: its keys as [head size, 16] and its values as
// [16, head size]. Both products then broadcast one number against 16 neighbours in memory, and
// neither sums across lanes. The scales of an int8 cache multiply the scores and the weights.
#pragma once

#include <cmath>

#include "simd.h"

namespace slipstream {

constexpr int kStrip = 16;  // The page size and the padded head size are multiples of this.
constexpr int kBlock = 64;  // Keys between two updates of the softmax.
constexpr int kStrips = kBlock / kStrip;
constexpr int kStripVectors = kStrip / kLanes;
// A tile's sums fill three quarters of the registers.
constexpr int kTileStrips = kRegisters == 32 ? kStrips : 1;
constexpr int kTileRows = kRegisters * 3 / 4 / (kTileStrips * kStripVectors);

template <typename Stored>
struct Strip {
  Stored *keys, *values;
  float *key_scales, *value_scales;  // Null, unless the cache is int8.
};

// One row's state in the online softmax.
struct Softmax {
  Floats total;  // The sum of the weights, by lane.
  float peak;    // The largest score, which the weights are relative to.
  int oldest;    // The first key that the row sees.
  int visible;   // One past the last key that it sees.
};

template <typename Stored>
struct Block {
  Strip<Stored> strips[kStrips];  // Past the last key, the last strip is repeated.
  // Pages are scattered, so the processor cannot predict the next one. Each product prefetches
  // the next product's data.
  const Stored* next_keys[kStrips];
  int first_key;
  int64_t head_size, width;  // The width is the padded head size.
  float soft_cap;            // Zero for none.

  // Updates softmax[kRows] and output[kRows, width], for queries[kRows, width].
  template <int kRows>
  __attribute__((noinline)) void Attend(const float* queries, Softmax* softmax,
                                        float* output) const {
    const int keys = std::min(kBlock, softmax[kRows - 1].visible - first_key);
    alignas(64) float weights[kRows][kBlock];
    for (int key = 0; key < keys; key += kTileStrips * kStrip) {
      Floats sums[kRows][kTileStrips * kStripVectors] = {};
      const Strip<Stored>* tile = strips + key / kStrip;
      Accumulate(
          sums, queries, width, head_size, [&](int i, int s) { return tile[s].keys + i * kStrip; },
          [&](int i, int s) { return tile[s].values + i * kStrip; });
      StoreSums(sums, &weights[0][key], kBlock);
    }
    float decay[kRows];
    for (int r = 0; r < kRows; ++r) decay[r] = Weigh(softmax[r], weights[r], keys);
    int64_t column = 0;
    for (; column + kTileStrips * kStrip <= width; column += kTileStrips * kStrip) {
      Mix<kTileStrips>(weights, decay, keys, column, output);
    }
    for (; kTileStrips > 1 && column < width; column += kStrip) {
      Mix<1>(weights, decay, keys, column, output);
    }
  }

 private:
  // sums += left[kRows, depth] @ right, where right(i, s) points at row i of its strip s.
  template <int kRows, int kVectors, typename Right, typename Wanted>
  static INLINE void Accumulate(Floats (&sums)[kRows][kVectors], const float* left,
                                int64_t left_stride, int depth, Right right, Wanted wanted_soon) {
    for (int i = 0; i < depth; ++i) {
      Floats columns[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const int strip = v / kStripVectors, lane = v % kStripVectors * kLanes;
        // Floats are mostly a copy that is already cached.
        if (!std::is_same_v<Stored, float> && lane == 0) {
          __builtin_prefetch(wanted_soon(i, strip), 0, 2);
        }
        columns[v] = Load(right(i, strip) + lane);
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats factor = Splat(left[r * left_stride + i]);
        UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] += factor * columns[v];
      }
    }
  }

  template <int kRows, int kVectors>
  static INLINE void StoreSums(const Floats (&sums)[kRows][kVectors], float* to, int64_t stride) {
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) Store(to + r * stride + v * kLanes, sums[r][v]);
    }
  }

  // Turns a row's scores into weights, and returns the factor by which older sums shrink.
  INLINE float Weigh(Softmax& row, float* scores, int keys) const {
    const bool scaled = strips[0].key_scales;
    const bool sees_all = row.oldest <= first_key && first_key + kBlock <= row.visible;
    Floats peaks = Splat(row.peak);
    for (int i = 0; i < keys; i += kLanes) {
      Floats score = Load(scores + i);
      if (scaled) score *= Load(strips[i / kStrip].key_scales + i % kStrip);
      if (soft_cap != 0) score = soft_cap * Tanh(score / soft_cap);
      if (!sees_all) {
        // A select, not an added mask: slots past the end may hold anything, NaN included.
        const Ints key = LaneIndex() + first_key + i;
        score = Select((key >= row.oldest) & (key < row.visible), score, Splat(-INFINITY));
      }
      Store(scores + i, score);
      peaks = Max(score, peaks);
    }
    const float peak = MaxOf(peaks), decay = Exp(Splat(row.peak - peak))[0];
    Floats total = row.total * decay;
    for (int i = 0; i < keys; i += kLanes) {
      Floats weight = Exp(Load(scores + i) - peak);
      total += weight;
      if (scaled) weight *= Load(strips[i / kStrip].value_scales + i % kStrip);
      Store(scores + i, weight);
    }
    row.total = total;
    row.peak = peak;
    return decay;
  }

  // output = output * decay + weights @ values, for kWide strips' width of columns.
  template <int kWide, int kRows>
  INLINE void Mix(const float (&weights)[kRows][kBlock], const float* decay, int keys,
                  int64_t column, float* output) const {
    Floats sums[kRows][kWide * kStripVectors];
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kWide * kStripVectors; ++v) {
        sums[r][v] = Load(output + r * width + column + v * kLanes) * decay[r];
      }
    }
    for (int key = 0; key < keys; key += kStrip) {
      const Stored* values = strips[key / kStrip].values + column;
      const Stored* wanted = next_keys[key / kStrip] + column;
      Accumulate(
          sums, &weights[0][key], kBlock, std::min(kStrip, keys - key),
          [&](int i, int s) { return values + i * width + s * kStrip; },
          [&](int i, int s) { return wanted + i * width + s * kStrip; });
    }
    StoreSums(sums, output + column, width);
  }
};

}  // namespace slipstream
