// A block of cached keys, and the online softmax that a query row takes from block to block.
//
// A strip holds 16 tokens of one KV head: its keys as [head size, 16] and its values as
// [16, head size]. Both products then broadcast one number against 16 neighbours in memory, and
// neither sums across lanes. The scales of an int8 cache multiply the scores and the weights.
#pragma once

#include <cmath>

#include "lookahead.h"
#include "rows.h"

namespace slipstream {

constexpr int kStrip = 16;  // The page size and the padded head size are multiples of this.
constexpr int kBlock = 64;  // Keys between two updates of the softmax.
constexpr int kStrips = kBlock / kStrip;
constexpr int kStripVectors = kStrip / kLanes, kBlockVectors = kBlock / kLanes;
// A tile's sums fill three quarters of the registers.
constexpr int kTileStrips = kRegisters == 32 ? kStrips : 1;
constexpr int kTileRows = kRegisters * 3 / 4 / (kTileStrips * kStripVectors);

template <typename Stored>
struct Strip {
  Stored *keys, *values;
  float *key_scales, *value_scales;  // Null, unless the cache is int8.
};

template <typename Stored>
struct Block {
  Strip<Stored> strips[kStrips];  // Past the last key, the last strip is repeated.
  int first_key;
  int64_t head_size, width;  // The width is the padded head size.
  float soft_cap;            // Zero for none.
};

// Pages are scattered, so the processor cannot predict the next block. The products fetch it.
struct NextBlock {
  const char* ends[2 * kStrips];  // Of each strip's keys and values.
  int64_t left;                   // The bytes before each end that are still to be fetched.

  INLINE void Round() {
    if (left <= 0) return;
    UNROLL for (const char* end : ends) __builtin_prefetch(end - left);
    left -= kLineBytes;
  }
};

// One query row's state. Scores are in units of ln 2, so that a weight is a power of two.
struct Softmax {
  Floats total;  // The sum of the weights, by lane.
  float base;    // The score that has a weight of one.
  int oldest;    // The first key that the row sees.
  int visible;   // One past the last key that it sees.
  Group query;   // The query's scale, if it was rounded.

  // The keys of a block's first strips that lie wholly behind the window. Their page may be another
  // sequence's by now and hold NaN, which a weight of zero would not hide.
  INLINE int Expired(int first_key) const { return std::max(0, oldest - first_key) & -kStrip; }

  // Turns a block's scores into weights. If the base moves, output[width] is scaled to match.
  INLINE void Weigh(Floats (&scores)[kBlockVectors], int first_key, float soft_cap, float* output,
                    int64_t width) {
    // The base may lag this far behind the largest score, so most blocks need not look for it.
    constexpr float kSlack = 8;
    if (soft_cap != 0) {
      UNROLL for (Floats& score : scores) score = soft_cap * Tanh(score / soft_cap);
    }
    if (first_key < oldest || visible < first_key + kBlock) {
      UNROLL for (int v = 0; v < kBlockVectors; ++v) {
        // A select, not an added mask: slots past the end may hold anything, NaN included.
        const Ints key = LaneIndex() + (first_key + v * kLanes);
        scores[v] = Select((key >= oldest) & (key < visible), scores[v], Splat(-INFINITY));
      }
    }
    Floats peaks = scores[0];
    UNROLL for (int v = 1; v < kBlockVectors; ++v) peaks = Max(scores[v], peaks);
    if (AnyAbove(peaks, base + kSlack)) {
      const float peak = MaxOf(peaks);
      const Floats decay = Exp2(Splat(base - peak));
      NO_UNROLL for (int64_t i = 0; i < width; i += kLanes) {
        Store(output + i, Load(output + i) * decay);
      }
      total *= decay;
      base = peak;
    }
    UNROLL for (Floats& score : scores) {
      score = Exp2(score - base);
      total += score;
    }
  }
};

}  // namespace slipstream
