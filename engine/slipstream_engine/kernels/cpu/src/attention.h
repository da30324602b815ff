// Ragged paged attention: rotates queries and keys, writes the cache, then attends.
//
// A page of one KV head holds its keys as [tokens / 16, head size, 16] and then its values as
// [tokens, head size]. Both products then broadcast one number against 16 neighbours in memory,
// and neither sums across lanes. The scales of an int8 cache multiply the scores and the weights.
#pragma once

#include <cfloat>
#include <cmath>
#include <vector>

#include "simd.h"
#include "thread_pool.h"

namespace slipstream {

constexpr int kStrip = 16;  // The page size and the padded head size are multiples of this.

struct AttentionArgs {
  const float* qkv;            // [tokens, heads + 2 * kv_heads, head_size]
  const float* cos;            // [tokens, head_size / 2]
  const float* sin;            // [tokens, head_size / 2]
  const int32_t* positions;    // [tokens]
  const int32_t* span_starts;  // [spans + 1]
  const int32_t* page_table;   // [spans, table_width]
  void* cache;                 // [pages, kv_heads, 2, page_size, padded_head_size]
  float* scales;               // [pages, kv_heads, 2, page_size], for an int8 cache
  float* out;                  // [tokens, heads, head_size]
  int64_t spans, table_width, heads, kv_heads, head_size, padded_head_size, page_size;
  int32_t window;  // Zero for none.
  float soft_cap;  // Zero for none.
};

template <typename Stored>
class Attention {
 public:
  explicit Attention(const AttentionArgs& args) : a_(args), group_(args.heads / args.kv_heads) {}

  void Run(ThreadPool& pool) const {
    const auto write = [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) Write(i / a_.kv_heads, i % a_.kv_heads);
    };
    if (a_.span_starts[a_.spans] < kTokensWorthThreads) {
      write(0, a_.spans * a_.kv_heads);
    } else {
      pool.For(a_.spans * a_.kv_heads, write);
    }

    std::vector<Task> tasks;
    for (int span = 0; span < a_.spans; ++span) {
      const int first = a_.span_starts[span] * group_, end = a_.span_starts[span + 1] * group_;
      for (int head = 0; head < a_.kv_heads; ++head) {
        for (int row = first; row < end; row += kTaskRows) {
          tasks.push_back({span, head, row, std::min(kTaskRows, end - row)});
        }
      }
    }
    pool.For(tasks.size(), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) Attend(tasks[i]);
    });
  }

 private:
  static constexpr int kVectors = kStrip / kLanes;
  static constexpr int kTileRows = 12 / kVectors;  // Twelve registers of sums.
  static constexpr int kTaskRows = 24;             // Rows that share a block while it is cached.
  static constexpr int kBlock = 64;                // Keys between two updates of the softmax.
  static constexpr int kStrips = kBlock / kStrip;
  static constexpr int kTokensWorthThreads = 4;
  static constexpr bool kScaled = std::is_same_v<Stored, int8_t>;

  // A row is one query head of one token, numbered token * group + head within the group.
  struct Task {
    int span, kv_head, first_row, rows;
  };

  // Sixteen tokens of one KV head.
  struct Strip {
    Stored* keys;   // Their values lie ValuesOffset() further on,
    float* scales;  // and the values' scales one page size after the keys'.
  };

  Strip StripAt(int span, int kv_head, int position) const {
    const int64_t page = a_.page_table[span * a_.table_width + position / a_.page_size];
    const int64_t token = position % a_.page_size / kStrip * kStrip;
    const int64_t index = (page * a_.kv_heads + kv_head) * 2 * a_.page_size + token;
    return {static_cast<Stored*>(a_.cache) + index * a_.padded_head_size,
            kScaled ? a_.scales + index : nullptr};
  }
  int64_t ValuesOffset() const { return a_.page_size * a_.padded_head_size; }

  const float* Head(int64_t token, int64_t head) const {
    return a_.qkv + (token * (a_.heads + 2 * a_.kv_heads) + head) * a_.head_size;
  }

  void Rotate(int64_t token, int64_t head, float scale, float* __restrict out) const {
    const int64_t half = a_.head_size / 2;
    const float *x = Head(token, head), *cos = a_.cos + token * half, *sin = a_.sin + token * half;
    for (int64_t i = 0; i < half; ++i) {
      out[i] = (x[i] * cos[i] - x[half + i] * sin[i]) * scale;
      out[half + i] = (x[half + i] * cos[i] + x[i] * sin[i]) * scale;
    }
  }

  // Stores one head with a stride. As int8, it is divided by the scale that this returns.
  float Put(const float* head, Stored* to, int64_t stride) const {
    if constexpr (kScaled) {
      int32_t peak = 0;  // As integers, magnitudes keep their order and NaN is the largest.
      for (int64_t i = 0; i < a_.head_size; ++i) {
        peak = std::max(peak, Read<int32_t>(head + i) & INT32_MAX);
      }
      const float scale = Read<float>(&peak) / 127;
      const bool usable = std::isnormal(scale);
      for (int64_t i = 0; i < a_.head_size; ++i) {
        to[i * stride] = usable ? static_cast<int8_t>(std::nearbyint(head[i] / scale)) : 0;
      }
      return scale;
    } else {
      for (int64_t i = 0; i < a_.head_size; ++i) Narrow(head[i], to + i * stride);
      return 1;
    }
  }

  void Write(int span, int kv_head) const {
    thread_local Scratch<float> scratch;
    float* key = scratch.Get(a_.head_size);
    for (int token = a_.span_starts[span]; token < a_.span_starts[span + 1]; ++token) {
      const int position = a_.positions[token], lane = position % kStrip;
      const Strip strip = StripAt(span, kv_head, position);
      Rotate(token, a_.heads + kv_head, 1, key);
      const float key_scale = Put(key, strip.keys + lane, kStrip);
      const float value_scale = Put(Head(token, a_.heads + a_.kv_heads + kv_head),
                                    strip.keys + ValuesOffset() + lane * a_.padded_head_size, 1);
      if constexpr (kScaled) {
        strip.scales[lane] = key_scale;
        strip.scales[a_.page_size + lane] = value_scale;
      }
    }
  }

  // sums[kRows, 16] += left[kRows, depth] @ right[depth, 16], each with its own row stride.
  // Pages are scattered, so the processor cannot guess the next: each pass fetches for the other.
  template <int kRows>
  static INLINE void Accumulate(Floats (&sums)[kRows][kVectors], const float* left,
                                int64_t left_stride, const Stored* right, int64_t right_stride,
                                int depth, const Stored* wanted_soon) {
    for (int i = 0; i < depth; ++i, right += right_stride) {
      __builtin_prefetch(wanted_soon + i * right_stride, 0, 2);
      Floats columns[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = Load(right + v * kLanes);
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats factor = Splat(left[r * left_stride + i]);
        UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] += factor * columns[v];
      }
    }
  }

  // What one row has gathered from the blocks so far.
  struct Softmax {
    Floats total;  // Of the weights, by lane.
    float peak;    // The largest score, which the weights are relative to.
    int oldest;    // The row sees the keys from this one,
    int visible;   // up to this one.
  };

  // Turns a block's scores into weights, and returns the factor by which older sums shrink.
  INLINE float Weigh(Softmax& row, float* scores, const Strip* strips, int first_key,
                     int keys) const {
    const auto scales = [&](int i) { return strips[i / kStrip].scales + i % kStrip; };
    const float cap = a_.soft_cap;
    Floats peaks = Splat(row.peak);
    for (int i = 0; i < keys; i += kLanes) {
      Floats score = Load(scores + i);
      if constexpr (kScaled) score *= Load(scales(i));
      if (cap != 0) score = cap * Tanh(score / cap);
      // A select, not an added mask: slots past the end may hold anything, NaN included.
      const Ints key = LaneIndex() + first_key + i;
      score = Select((key >= row.oldest) & (key < row.visible), score, Splat(-INFINITY));
      Store(scores + i, score);
      peaks = Max(score, peaks);
    }
    const float peak = MaxOf(peaks);
    const float decay = peak == row.peak ? 1 : Exp(Splat(row.peak - peak))[0];
    Floats total = row.total * decay;
    for (int i = 0; i < keys; i += kLanes) {
      const Floats weight = Exp(Load(scores + i) - peak);
      Store(scores + i, kScaled ? weight * Load(scales(i) + a_.page_size) : weight);
      total += weight;
    }
    row.total = total;
    row.peak = peak;
    return decay;
  }

  template <int kRows>
  __attribute__((noinline)) void AttendBlock(const Strip* strips, int first_key,
                                             const float* queries, Softmax* softmax,
                                             float* mixed) const {
    const int64_t width = a_.padded_head_size;
    const int keys = std::min(kBlock, softmax[kRows - 1].visible - first_key);
    alignas(64) float weights[kRows][kBlock];
    for (int key = 0; key < keys; key += kStrip) {
      Floats sums[kRows][kVectors] = {};
      const Stored* strip = strips[key / kStrip].keys;
      Accumulate(sums, queries, width, strip, kStrip, a_.head_size, strip + ValuesOffset());
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < kVectors; ++v) Store(&weights[r][key + v * kLanes], sums[r][v]);
      }
    }
    float decay[kRows];
    for (int r = 0; r < kRows; ++r) {
      decay[r] = Weigh(softmax[r], weights[r], strips, first_key, keys);
    }
    for (int64_t column = 0; column < width; column += kStrip) {
      Floats sums[kRows][kVectors];
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = Load(mixed + r * width + column + v * kLanes) * decay[r];
        }
      }
      for (int key = 0; key < keys; key += kStrip) {
        const Stored* values = strips[key / kStrip].keys + ValuesOffset() + column;
        Accumulate(sums, &weights[0][key], kBlock, values, width, std::min(kStrip, keys - key),
                   strips[kStrips + key / kStrip].keys + column);
      }
      UNROLL for (int r = 0; r < kRows; ++r) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          Store(mixed + r * width + column + v * kLanes, sums[r][v]);
        }
      }
    }
  }

  void Attend(const Task& task) const {
    const int64_t width = a_.padded_head_size;
    thread_local Scratch<float> scratch;
    float* queries = scratch.Get(2 * kTaskRows * width);  // [rows, width]
    float* mixed = queries + kTaskRows * width;           // [rows, width]
    std::fill(mixed, mixed + task.rows * width, 0.0f);
    const auto token = [&](int r) { return (task.first_row + r) / group_; };
    const auto head = [&](int r) { return task.kv_head * group_ + (task.first_row + r) % group_; };

    Softmax softmax[kTaskRows];
    for (int r = 0; r < task.rows; ++r) {
      Rotate(token(r), head(r), 1 / std::sqrt(float(a_.head_size)), queries + r * width);
      const int visible = a_.positions[token(r)] + 1;
      const int oldest = a_.window ? std::max(0, visible - a_.window) : 0;
      softmax[r] = {Floats{}, -FLT_MAX, oldest, visible};
    }
    // Blocks start at fixed positions, so the result does not depend on how a prompt is chunked.
    const int keys = softmax[task.rows - 1].visible;
    for (int first_key = softmax[0].oldest / kBlock * kBlock; first_key < keys;
         first_key += kBlock) {
      Strip strips[2 * kStrips];  // This block's, then the next one's to prefetch.
      for (int i = 0; i < 2 * kStrips; ++i) {
        strips[i] = StripAt(task.span, task.kv_head, std::min(keys - 1, first_key + i * kStrip));
      }
      for (int r = 0; r < task.rows; r += kTileRows) {
        WithConstant<kTileRows>(std::min(kTileRows, task.rows - r), [&](auto rows) {
          AttendBlock<rows>(strips, first_key, queries + r * width, softmax + r, mixed + r * width);
        });
      }
    }
    for (int r = 0; r < task.rows; ++r) {
      float* out = a_.out + (token(r) * a_.heads + head(r)) * a_.head_size;
      const float inverse_total = 1 / SumOf(softmax[r].total);
      for (int64_t i = 0; i < a_.head_size; ++i) out[i] = mixed[r * width + i] * inverse_total;
    }
  }

  const AttentionArgs a_;
  const int64_t group_;  // Query heads per KV head.
};

}  // namespace slipstream
