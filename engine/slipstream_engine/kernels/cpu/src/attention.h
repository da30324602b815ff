// Ragged paged attention: rotates queries and keys, writes the cache, then attends.
//
// A page of one KV head holds the keys of its strips (see block.h), and then their values.
#pragma once

#include <cfloat>
#include <cmath>
#include <vector>

#include "block.h"
#include "thread_pool.h"

namespace slipstream {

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
      for (int64_t i = begin; i < end; ++i) Attend(tasks[i], tasks[std::min(i + 1, end - 1)]);
    });
  }

 private:
  static constexpr int kTaskRows = 96;  // Rows that share a block while it is cached.
  static constexpr int kTokensWorthThreads = 4;
  static constexpr bool kScaled = std::is_same_v<Stored, int8_t>;

  // A row is one query head of one token, numbered token * group + head within the group.
  struct Task {
    int span, kv_head, first_row, rows;
  };

  Strip<Stored> StripAt(int span, int kv_head, int position) const {
    const int64_t page = a_.page_table[span * a_.table_width + position / a_.page_size];
    const int64_t token = position % a_.page_size / kStrip * kStrip;
    const int64_t key = (page * a_.kv_heads + kv_head) * 2 * a_.page_size + token;
    const int64_t value = key + a_.page_size;
    Stored* cache = static_cast<Stored*>(a_.cache);
    return {cache + key * a_.padded_head_size, cache + value * a_.padded_head_size,
            kScaled ? a_.scales + key : nullptr, kScaled ? a_.scales + value : nullptr};
  }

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
      const Strip<Stored> strip = StripAt(span, kv_head, position);
      Rotate(token, a_.heads + kv_head, 1, key);
      const float key_scale = Put(key, strip.keys + lane, kStrip);
      const float value_scale = Put(Head(token, a_.heads + a_.kv_heads + kv_head),
                                    strip.values + lane * a_.padded_head_size, 1);
      if constexpr (kScaled) {
        strip.key_scales[lane] = key_scale;
        strip.value_scales[lane] = value_scale;
      }
    }
  }

  // The task's block that starts at `first_key`, of `keys` in all.
  Block<Stored> BlockAt(const Task& task, const Task& next, int first_key, int keys) const {
    Block<Stored> block{{}, {}, first_key, a_.head_size, a_.padded_head_size, a_.soft_cap};
    const bool last = first_key + kBlock >= keys;
    const Task& owner = last ? next : task;
    const int newest = last ? a_.positions[next.first_row / group_] : keys - 1;
    for (int i = 0; i < kStrips; ++i) {
      const int key = first_key + i * kStrip, later = last ? i * kStrip : key + kBlock;
      block.strips[i] = StripAt(task.span, task.kv_head, std::min(keys - 1, key));
      block.next_keys[i] = StripAt(owner.span, owner.kv_head, std::min(newest, later)).keys;
    }
    return block;
  }

  // A copy in floats[2, kBlock, width], so that many rows pay once for the conversion.
  static Block<float> Widened(const Block<Stored>& block, float* floats) {
    Block<float> wide{{}, {}, block.first_key, block.head_size, block.width, block.soft_cap};
    const int64_t size = kStrip * block.width;
    for (int i = 0; i < kStrips; ++i, floats += 2 * size) {
      const Strip<Stored>& strip = block.strips[i];
      for (int64_t at = 0; at < size; at += kLanes) {
        Store(floats + at, Load(strip.keys + at));
        Store(floats + size + at, Load(strip.values + at));
      }
      wide.strips[i] = {floats, floats + size, strip.key_scales, strip.value_scales};
      wide.next_keys[i] = floats;
    }
    return wide;
  }

  void Attend(const Task& task, const Task& next) const {
    const int64_t width = a_.padded_head_size;
    thread_local Scratch<float> scratch;
    float* queries = scratch.Get(2 * (kTaskRows + kBlock) * width);  // [rows, width]
    float* output = queries + kTaskRows * width;                     // [rows, width]
    std::fill(output, output + task.rows * width, 0.0f);
    const auto token = [&](int r) { return (task.first_row + r) / group_; };
    const auto head = [&](int r) { return task.kv_head * group_ + (task.first_row + r) % group_; };

    Softmax softmax[kTaskRows];
    for (int r = 0; r < task.rows; ++r) {
      Rotate(token(r), head(r), 1 / std::sqrt(float(a_.head_size)), queries + r * width);
      const int visible = a_.positions[token(r)] + 1;
      const int oldest = a_.window ? std::max(0, visible - a_.window) : 0;
      softmax[r] = {Floats{}, -FLT_MAX, oldest, visible};
    }
    const auto attend = [&](const auto& block) {
      for (int r = 0; r < task.rows; r += kTileRows) {
        const int height = std::min(kTileRows, task.rows - r);
        if (softmax[r + height - 1].visible <= block.first_key) continue;
        WithConstant<kTileRows>(height, [&](auto rows) {
          block.template Attend<rows>(queries + r * width, softmax + r, output + r * width);
        });
      }
    };
    // Blocks start at fixed positions, so the result does not depend on how a prompt is chunked.
    const int keys = softmax[task.rows - 1].visible;
    for (int first = softmax[0].oldest / kBlock * kBlock; first < keys; first += kBlock) {
      const Block<Stored> block = BlockAt(task, next, first, keys);
      if (!std::is_same_v<Stored, float> && task.rows > 3 * kTileRows) {
        attend(Widened(block, output + kTaskRows * width));
      } else {
        attend(block);
      }
    }
    for (int r = 0; r < task.rows; ++r) {
      float* out = a_.out + (token(r) * a_.heads + head(r)) * a_.head_size;
      const float inverse_total = 1 / SumOf(softmax[r].total);
      for (int64_t i = 0; i < a_.head_size; ++i) out[i] = output[r * width + i] * inverse_total;
    }
  }

  const AttentionArgs a_;
  const int64_t group_;  // Query heads per KV head.
};

}  // namespace slipstream
