// Attention of a few query rows to one block of an int8 cache, with VNNI's products of bytes.
//
// A query is rounded as a key is. A row's weights are rounded to 255 levels, with a scale for each
// block. A lane multiplies four neighbours at once, so a strip holds its keys as
// [head size / 4, 16, 4], with 128 added, and its values as [16 / 4, head size, 4].
#pragma once

#include "block.h"

namespace slipstream {

#if defined(VARIANT_VNNI)

class ByteProducts {
 public:
  using Query = int8_t;
  static constexpr int kDepth = 4, kKeyOffset = 128;

  // Updates softmax[kRows] and output[kRows, width], for queries[kRows, width].
  template <int kRows>
  NOINLINE static void Attend(const Block<int8_t>& block, const int8_t* queries, Softmax* softmax,
                              float* output, NextBlock& next) {
    const int64_t width = block.width;
    Ints sums[kRows][kStrips], scores[kRows][kStrips];
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (Ints& sum : sums[r]) sum = softmax[r].query.correction + Ints{};
    }
    NO_UNROLL for (int64_t i = 0; i < width; i += kDepth) {
      Ints keys[kStrips];
      if (i % kPeriod == 0) next.Round();
      UNROLL for (int s = 0; s < kStrips; ++s) {
        keys[s] = Read<Ints>(block.strips[s].keys + i * kStrip);
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Ints query = Broadcast(queries + r * width + i);
        UNROLL for (int s = 0; s < kStrips; ++s) {
          sums[r][s] = AddByteProducts(sums[r][s], keys[s], query);
        }
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int s = 0; s < kStrips; ++s) scores[r][s] = sums[r][s];
    }
    Weights weights[kRows];
    const int keys = std::min(kBlock, softmax[kRows - 1].visible - block.first_key);
    Weigh(block, kRows, keys, scores, softmax, weights, output);
    int64_t column = 0;
    for (; column + kBlock <= width; column += kBlock) {
      Mix<kStrips>(block, weights, keys, column, output, next);
    }
    for (; column < width; column += kStrip) Mix<1>(block, weights, keys, column, output, next);
  }

 private:
  static constexpr int kPeriod = 2 * kDepth;  // Two steps read a round's bytes.

  struct alignas(16) Weights {
    uint8_t levels[kBlock];
    float scale;
  };

  NOINLINE static void Weigh(const Block<int8_t>& block, int rows, int keys,
                             const Ints (*scores)[kStrips], Softmax* softmax, Weights* weights,
                             float* output) {
    Floats key_scales[kStrips], value_scales[kStrips], scaled[kTileRows][kStrips];
    const int expired = softmax[0].Expired(block.first_key);
    UNROLL for (int s = 0; s < kStrips; ++s) {
      key_scales[s] = Load(block.strips[s].key_scales);
      const Ints written = LaneIndex() + s * kStrip < (s * kStrip < expired ? 0 : keys);
      value_scales[s] = Select(written, Load(block.strips[s].value_scales), Floats{});
    }
    // Two short loops, since the processor can overlap more of their rows than of one long one's.
    NO_UNROLL for (int r = 0; r < rows; ++r) {
      Floats row[kStrips];
      UNROLL for (int s = 0; s < kStrips; ++s) {
        row[s] = BaseDot::Finish(scores[r][s]) * (key_scales[s] * softmax[r].query.scale);
      }
      softmax[r].Weigh(row, block.first_key, block.soft_cap, output + r * block.width, block.width);
      UNROLL for (int s = 0; s < kStrips; ++s) scaled[r][s] = row[s] * value_scales[s];
    }
    NO_UNROLL for (int r = 0; r < rows; ++r) {
      Ints largest = (Ints)scaled[r][0];  // As integers, weights keep their order.
      UNROLL for (int s = 1; s < kStrips; ++s) {
        largest = (Ints)scaled[r][s] > largest ? (Ints)scaled[r][s] : largest;
      }
      const float peak = PeakOf(largest), factor = 255 / std::max(peak, 1e-30f);
      UNROLL for (int s = 0; s < kStrips; ++s) {
        const Bytes levels = ToBytes(RoundToInts(scaled[r][s] * factor));
        std::memcpy(weights[r].levels + s * kStrip, &levels, sizeof levels);
      }
      weights[r].scale = peak * (1.0f / 255);
    }
  }

  // output += weights @ values, for kWide vectors of columns.
  template <int kWide, int kRows>
  static INLINE void Mix(const Block<int8_t>& block, const Weights (&weights)[kRows], int keys,
                         int64_t column, float* output, NextBlock& next) {
    const int64_t width = block.width;
    Ints sums[kRows][kWide] = {};
    NO_UNROLL for (unsigned key = 0; key < unsigned(keys); key += kDepth) {
      const int64_t at = key % kStrip * width + column * kDepth;
      if (key % kPeriod == 0) next.Round();
      Ints values[kWide];
      UNROLL for (int v = 0; v < kWide; ++v) {
        values[v] = Read<Ints>(block.strips[key / kStrip].values + at + v * sizeof(Ints));
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Ints levels = Broadcast(weights[r].levels + key);
        UNROLL for (int v = 0; v < kWide; ++v) {
          sums[r][v] = AddByteProducts(sums[r][v], levels, values[v]);
        }
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kWide; ++v) {
        float* out = output + r * width + column + v * kLanes;
        Store(out, Load(out) + BaseDot::Finish(sums[r][v]) * weights[r].scale);
      }
    }
  }
};

#endif

}  // namespace slipstream
