// Attention of a few query rows to one block of keys, in float32.
#pragma once

#include "block.h"

namespace slipstream {

class FloatProducts {
 public:
  using Query = float;
  static constexpr int kDepth = 1, kKeyOffset = 0;  // As in ByteProducts.

  // Updates softmax[kRows] and output[kRows, width], for queries[kRows, width].
  template <int kRows, typename Stored>
  NOINLINE static void Attend(const Block<Stored>& block, const float* queries, Softmax* softmax,
                              float* output, NextBlock& next) {
    const int keys = std::min(kBlock, softmax[kRows - 1].visible - block.first_key);
    alignas(64) float weights[kRows][kBlock];
    for (int key = 0; key < keys; key += kTileStrips * kStrip) {
      Floats sums[kRows][kTileStrips * kStripVectors] = {};
      const Strip<Stored>* tile = block.strips + key / kStrip;
      Accumulate(sums, queries, block.width, block.head_size, next,
                 [&](int i, int s) { return tile[s].keys + i * kStrip; });
      StoreSums(sums, &weights[0][key], kBlock);
    }
    Weigh(block, kRows, softmax, weights[0], output);
    const int expired = softmax[0].Expired(block.first_key);
    int64_t column = 0;
    for (; column + kTileStrips * kStrip <= block.width; column += kTileStrips * kStrip) {
      Mix<kTileStrips>(block, weights, expired, keys, column, output, next);
    }
    for (; kTileStrips > 1 && column < block.width; column += kStrip) {
      Mix<1>(block, weights, expired, keys, column, output, next);
    }
  }

 private:
  // sums += left[kRows, depth] @ right, where right(i, s) points at row i of its strip s.
  template <int kRows, int kVectors, typename Right>
  static INLINE void Accumulate(Floats (&sums)[kRows][kVectors], const float* left,
                                int64_t left_stride, int depth, NextBlock& next, Right right) {
    constexpr int kPeriod = 4 * kStrips / kTileStrips;  // This many steps read a round's bytes.
    NO_UNROLL for (int i = 0; i < depth; ++i) {
      // Floats are mostly a copy, which many rows share.
      if (sizeof *right(i, 0) < 4 && i % kPeriod == 0) next.Round();
      Floats columns[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const int strip = v / kStripVectors, lane = v % kStripVectors * kLanes;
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

  // Turns scores[rows, kBlock] into weights.
  template <typename Stored>
  NOINLINE static void Weigh(const Block<Stored>& block, int rows, Softmax* softmax, float* scores,
                             float* output) {
    const bool scaled = block.strips[0].key_scales;
    NO_UNROLL for (int r = 0; r < rows; ++r, scores += kBlock) {
      Floats row[kBlockVectors];
      UNROLL for (int v = 0; v < kBlockVectors; ++v) row[v] = Load(scores + v * kLanes);
      if (scaled) {
        UNROLL for (int i = 0; i < kBlock; i += kLanes) {
          row[i / kLanes] *= Load(block.strips[i / kStrip].key_scales + i % kStrip);
        }
      }
      softmax[r].Weigh(row, block.first_key, block.soft_cap, output + r * block.width, block.width);
      if (scaled) {
        UNROLL for (int i = 0; i < kBlock; i += kLanes) {
          row[i / kLanes] *= Load(block.strips[i / kStrip].value_scales + i % kStrip);
        }
      }
      UNROLL for (int v = 0; v < kBlockVectors; ++v) Store(scores + v * kLanes, row[v]);
    }
  }

  // output += weights @ values, for kWide strips' width of columns.
  template <int kWide, int kRows, typename Stored>
  static INLINE void Mix(const Block<Stored>& block, const float (&weights)[kRows][kBlock],
                         int expired, int keys, int64_t column, float* output, NextBlock& next) {
    const int64_t width = block.width;
    Floats sums[kRows][kWide * kStripVectors];
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kWide * kStripVectors; ++v) {
        sums[r][v] = Load(output + r * width + column + v * kLanes);
      }
    }
    NO_UNROLL for (int key = expired; key < keys; key += kStrip) {
      const Stored* values = block.strips[key / kStrip].values + column;
      Accumulate(sums, &weights[0][key], kBlock, std::min(kStrip, keys - key), next,
                 [&](int i, int s) { return values + i * width + s * kStrip; });
    }
    StoreSums(sums, output + column, width);
  }
};

}  // namespace slipstream
