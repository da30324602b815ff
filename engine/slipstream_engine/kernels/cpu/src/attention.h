// Ragged paged attention: rotates queries and keys, writes the cache, then attends.
//
// A page of one KV head holds the keys of its strips (see block.h), and then their values.
#pragma once

#include <cfloat>
#include <cmath>
#include <vector>

#include "byte_products.h"
#include "float_products.h"
#include "thread_pool.h"

namespace slipstream {

struct AttentionArgs {
  const float* qkv;            // [tokens, heads + 2 * kv_heads, head_size]
  const float* cos;            // [tokens, head_size / 2]
  const float* sin;            // [tokens, head_size / 2]
  const float* sinks;          // [heads], or null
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

void Attend(const AttentionArgs& args, bool float32_cache, ThreadPool& pool);

template <typename Stored>
struct ProductsFor : FloatProducts {};
#if defined(VARIANT_VNNI)
template <>
struct ProductsFor<int8_t> : ByteProducts {};
#endif

template <typename Stored>
class Attention {
  using Products = ProductsFor<Stored>;
  using Query = typename Products::Query;

 public:
  explicit Attention(const AttentionArgs& args) : a_(args), group_(args.heads / args.kv_heads) {}

  void Run(ThreadPool& pool) const {
    thread_local std::vector<Task> reused_writes, reused_tasks;
    std::vector<Task>&writes = reused_writes, &tasks = reused_tasks;  // Helpers need this thread's.
    writes.clear();
    tasks.clear();
    for (int span = 0; span < a_.spans; ++span) {
      const int begin = a_.span_starts[span], end = a_.span_starts[span + 1];
      const bool whole = (end - begin) * group_ <= kTaskRows;
      for (int head = 0; head < a_.kv_heads; ++head) {
        for (int row = begin * group_; row < end * group_; row += kTaskRows) {
          tasks.push_back({span, head, row, std::min(kTaskRows, end * group_ - row), whole});
        }
        // Two threads must not share a strip's lines, so writes are cut at the edges of blocks.
        for (int token = begin, count; !whole && token < end; token += count) {
          count = std::min(end - token, kBlock - a_.positions[token] % kBlock);
          writes.push_back({span, head, token * group_, count * group_, true});
        }
      }
    }
    pool.For(writes.size(), [&](const Claim& claim) {
      for (int64_t i = claim.begin; i < claim.end; ++i) Write(writes[i]);
    });
    pool.For(tasks.size(), [&](const Claim& claim) {
      for (int64_t i = claim.begin; i < claim.end; ++i) {
        Attend(tasks[i], tasks[std::min(i + 1, claim.horizon - 1)]);
      }
    });
  }

 private:
  static constexpr int kTaskRows = 96;  // Rows that share a block while it is cached.
  static constexpr bool kScaled = std::is_same_v<Stored, int8_t>;
  static constexpr int kDepth = Products::kDepth;

  // A row is one query head of one token, numbered token * group + head within the group.
  struct Task {
    int span, kv_head, first_row, rows;
    bool writes;  // No other task reads its tokens' keys, so it writes them when it gets there.
  };

  struct Rounding {  // As a Dot describes it.
    static constexpr int kLevels = 127, kOffset = Products::kKeyOffset;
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

  // Writes out[padded_head_size], with zeros as padding.
  NOINLINE void Rotate(int64_t token, int64_t head, float scale, float* out) const {
    const int64_t half = a_.head_size / 2;
    const float *x = Head(token, head), *cos = a_.cos + token * half, *sin = a_.sin + token * half;
    NO_UNROLL for (int64_t i = 0; i < half; i += kLanes) {
      const int lanes = std::min<int64_t>(kLanes, half - i);
      const Floats c = LoadFirst(cos + i, lanes) * scale, s = LoadFirst(sin + i, lanes) * scale;
      const Floats low = LoadFirst(x + i, lanes), high = LoadFirst(x + half + i, lanes);
      StoreFirst(out + i, low * c - high * s, lanes);
      StoreFirst(out + half + i, high * c + low * s, lanes);
    }
    std::fill(out + a_.head_size, out + a_.padded_head_size, 0.0f);
  }

  // Converts a padded head. As int8, it is divided by the scale that this returns.
  float Convert(const float* __restrict head, Stored* __restrict to) const {
    const int64_t width = a_.padded_head_size;
    if constexpr (kScaled) {
      return StoreGroup<Rounding>(head, width, to).scale;
    } else {
      for (int64_t i = 0; i < width; i += kLanes) Store(to + i, Load(head + i));
      return 1;
    }
  }

  NOINLINE void Write(const Task& task) const {
    const int64_t width = a_.padded_head_size;
    thread_local Scratch<float> scratch;
    float* head = scratch.Get(3 * width);
    Stored *key = reinterpret_cast<Stored*>(head + width), *value = key + width;
    const int end = (task.first_row + task.rows) / group_;
    for (int token = task.first_row / group_; token < end; ++token) {
      const float* later = Head(std::min(token + 4, end - 1), a_.heads + task.kv_head);
      NO_UNROLL for (int64_t i = 0; i < a_.head_size; i += kLineFloats) {
        __builtin_prefetch(later + i);
        __builtin_prefetch(later + a_.kv_heads * a_.head_size + i);
      }
      const int position = a_.positions[token], lane = position % kStrip;
      const Strip<Stored> strip = StripAt(task.span, task.kv_head, position);
      Rotate(token, a_.heads + task.kv_head, 1, head);
      const float key_scale = Convert(head, key);
      std::copy_n(Head(token, a_.heads + a_.kv_heads + task.kv_head), a_.head_size, head);
      const float value_scale = Convert(head, value);
      if constexpr (kScaled) {
        strip.key_scales[lane] = key_scale;
        strip.value_scales[lane] = value_scale;
        for (int64_t i = 0; Products::kKeyOffset && i < width; ++i) key[i] ^= Products::kKeyOffset;
      }
      Stored *keys = strip.keys + lane * kDepth;
      Stored *values = strip.values + lane / kDepth * kDepth * width + lane % kDepth;
      NO_UNROLL for (int64_t first = 0; first < width; first += kStrip) {
        UNROLL for (int i = 0; i < kStrip; i += kDepth) {
          std::memcpy(keys + (first + i) * kStrip, key + first + i, kDepth * sizeof(Stored));
        }
        UNROLL for (int i = 0; i < kStrip; ++i) values[(first + i) * kDepth] = value[first + i];
      }
    }
  }

  // The task's block that starts at `first_key`, of `keys` in all.
  Block<Stored> BlockAt(const Task& task, int first_key, int keys) const {
    Block<Stored> block{{}, first_key, a_.head_size, a_.padded_head_size, a_.soft_cap * kLog2E};
    for (int i = 0; i < kStrips; ++i) {
      const int key = std::min(keys - 1, first_key + i * kStrip);
      block.strips[i] = StripAt(task.span, task.kv_head, key);
    }
    return block;
  }

  int KeysOf(const Task& task) const {
    return a_.positions[(task.first_row + task.rows - 1) / group_] + 1;
  }

  Block<Stored> FirstBlock(const Task& task) const {
    const int oldest = Oldest(a_.positions[task.first_row / group_] + 1);
    return BlockAt(task, oldest / kBlock * kBlock, KeysOf(task));
  }

  int Oldest(int visible) const { return a_.window ? std::max(0, visible - a_.window) : 0; }

  static NextBlock StartFetching(const Block<Stored>& block) {
    NextBlock next{{}, kStrip * block.width * int64_t{sizeof(Stored)}};
    for (int i = 0; i < kStrips; ++i) {
      const Strip<Stored>& strip = block.strips[i];
      next.ends[2 * i] = reinterpret_cast<const char*>(strip.keys) + next.left;
      next.ends[2 * i + 1] = reinterpret_cast<const char*>(strip.values) + next.left;
      if (kScaled) __builtin_prefetch(strip.key_scales), __builtin_prefetch(strip.value_scales);
    }
    return next;
  }

  // Where a row's query is read from, and where its result goes.
  const float* QueryOf(const Task& task, int row) const {
    row += task.first_row;
    return Head(row / group_, task.kv_head * group_ + row % group_);
  }
  float* ResultOf(const Task& task, int row) const {
    row += task.first_row;
    return a_.out + (row / group_ * a_.heads + task.kv_head * group_ + row % group_) * a_.head_size;
  }

  // A prompt's rows are far apart, and the matmuls have left few of them in the cache.
  INLINE void PrefetchRows(const Task& task, const Task& next, int first, int count) const {
    NO_UNROLL for (int r = first; r < first + count; ++r) {
      const float *result = ResultOf(task, r), *query = QueryOf(next, std::min(r, next.rows - 1));
      NO_UNROLL for (int64_t i = 0; i < a_.head_size; i += kLineFloats) {
        __builtin_prefetch(result + i, 1);
        __builtin_prefetch(query + i);
      }
    }
  }

  // A copy in floats[2, kBlock, width], so that many rows pay once for the conversion.
  static Block<float> Widened(const Block<Stored>& block, float* floats) {
    Block<float> wide{{}, block.first_key, block.head_size, block.width, block.soft_cap};
    const int64_t size = kStrip * block.width;
    for (int i = 0; i < kStrips; ++i, floats += 2 * size) {
      const Strip<Stored>& strip = block.strips[i];
      for (int64_t at = 0; at < size; at += kLanes) {
        Store(floats + at, Load(strip.keys + at));
        Store(floats + size + at, Load(strip.values + at));
      }
      wide.strips[i] = {floats, floats + size, strip.key_scales, strip.value_scales};
    }
    return wide;
  }

  void Attend(const Task& task, const Task& next) const {
    const int64_t width = a_.padded_head_size;
    thread_local Scratch<float> scratch;
    float* output = scratch.Get(2 * (kTaskRows + kBlock) * width);          // [rows, width]
    Query* queries = reinterpret_cast<Query*>(output + kTaskRows * width);  // [rows, width]
    float* spare = output + 2 * kTaskRows * width;                          // [2, kBlock, width]
    std::fill(output, output + task.rows * width, 0.0f);
    const auto token = [&](int r) { return (task.first_row + r) / group_; };
    const auto head = [&](int r) { return task.kv_head * group_ + (task.first_row + r) % group_; };

    Softmax softmax[kTaskRows];
    const float scale = kLog2E / std::sqrt(float(a_.head_size));
    for (int r = 0; r < task.rows; ++r) {
      const int visible = a_.positions[token(r)] + 1;
      softmax[r] = {Floats{}, -FLT_MAX, Oldest(visible), visible, {}};
      if constexpr (std::is_same_v<Query, float>) {
        Rotate(token(r), head(r), scale, queries + r * width);
      } else {
        Rotate(token(r), head(r), scale, spare);
        softmax[r].query = StoreGroup<Rounding>(spare, width, queries + r * width);
      }
    }
    // Blocks start at fixed positions, so the result does not depend on how a prompt is chunked.
    const int keys = KeysOf(task), first_new = (softmax[0].visible - 1) / kBlock * kBlock;
    Block<Stored> block = FirstBlock(task);
    for (bool last = false; !last;) {
      const int first = block.first_key;
      last = first + kBlock >= keys;
      if (task.writes && first == first_new) Write(task);
      const Block<Stored> following = last ? FirstBlock(next) : BlockAt(task, first + kBlock, keys);
      NextBlock wanted = StartFetching(following);
      const auto attend = [&](const auto& block) {
        for (int r = 0; r < task.rows; r += kTileRows) {
          const int height = std::min(kTileRows, task.rows - r);
          if (first == first_new) PrefetchRows(task, next, r, height);
          if (softmax[r + height - 1].visible <= first) continue;
          WithConstant<kTileRows>(height, [&](auto rows) {
            Products::template Attend<rows>(block, queries + r * width, softmax + r,
                                            output + r * width, wanted);
          });
          for (int round = 0; round < 2; ++round) wanted.Round();
        }
      };
      if constexpr (std::is_same_v<Query, float> && !std::is_same_v<Stored, float>) {
        task.rows > 3 * kTileRows ? attend(Widened(block, spare)) : attend(block);
      } else {
        attend(block);
      }
      while (wanted.left > 0) wanted.Round();
      block = following;
    }
    for (int r = 0; r < task.rows; ++r) {
      float* out = ResultOf(task, r);
      float total = SumOf(softmax[r].total);
      if (a_.sinks) total += std::exp2(a_.sinks[head(r)] * kLog2E - softmax[r].base);
      const float inverse_total = 1 / total;
      NO_UNROLL for (int64_t i = 0; i < a_.head_size; i += kLanes) {
        const int lanes = std::min<int64_t>(kLanes, a_.head_size - i);
        StoreFirst(out + i, Load(output + r * width + i) * inverse_total, lanes);
      }
    }
  }

  const AttentionArgs a_;
  const int group_;  // Query heads per KV head.
};

}  // namespace slipstream
