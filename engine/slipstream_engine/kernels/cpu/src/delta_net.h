// Gated DeltaNet: the convolution, the gated delta rule and the gated norm.
//
// Prompts and decodes alike go one token at a time through the same code, so a result does not
// depend on how a prompt was chunked. The columns of a head's state are independent. They are
// stored in panels, each of which stays in the first-level cache while a block of tokens passes.
#pragma once

#include <cmath>

#include "epilogue.h"
#include "thread_pool.h"

namespace slipstream {

struct DeltaNetArgs {
  const float* qkvz;           // [tokens, channels + value_heads * value_size]
  const float* ba;             // [tokens, 2, value_heads]
  const float* kernel;         // [channels, taps]
  const float* a_log;          // [value_heads]
  const float* dt_bias;        // [value_heads]
  const float* gain;           // [value_size]
  const int32_t* positions;    // [tokens]
  const int32_t* span_starts;  // [spans + 1]
  const int32_t* indices;      // [spans, 2] the state to read, and the one to write
  float* conv;                 // [states, taps - 1, channels]
  float* recurrent;            // [states, value_heads, panels, key_size, a panel's columns]
  float* out;                  // [tokens, value_heads, value_size]
  int64_t spans, key_heads, value_heads, key_size, value_size, padded_value_size, channels, taps;
  float epsilon;
};

// One span and one key head, with the value heads that share it. No two have a channel in common.
class DeltaNetTask {
 public:
  DeltaNetTask(const DeltaNetArgs& args, int64_t span, int64_t key_head)
      : a_(args),
        key_head_(key_head),
        group_(args.value_heads / args.key_heads),
        width_(RoundUp(std::max(args.key_size, args.padded_value_size), kLineFloats)),
        begin_(args.span_starts[span]),
        end_(args.span_starts[span + 1]),
        is_new_(args.positions[begin_] == 0),
        read_(args.indices[2 * span + is_new_]),
        write_(args.indices[2 * span + 1]) {}

  void Run() const {
    const int64_t parts = 2 + group_, size = a_.key_size * a_.padded_value_size;
    thread_local Scratch<float> scratch;
    float* kernels = scratch.Get((parts * a_.taps + 3 * kTokens) * width_);  // [parts, taps, width]
    float* queries = kernels + parts * a_.taps * width_;                     // [kTokens, width]
    float *keys = queries + kTokens * width_, *values = keys + kTokens * width_;
    const auto kernel = [&](int64_t part) { return kernels + part * a_.taps * width_; };
    const auto state = [&](int64_t index, int64_t member) {
      return a_.recurrent + (index * a_.value_heads + key_head_ * group_ + member) * size;
    };
    if (is_new_) std::fill_n(state(write_, 0), group_ * size, 0.0f);
    for (int64_t part = 0; part < parts; ++part) Begin(PartAt(part), kernel(part));
    for (int64_t first = begin_; first < end_; first += kTokens) {
      const int count = std::min(kTokens, end_ - first);
      Convolve(PartAt(0), kernel(0), first, count, queries);
      Convolve(PartAt(1), kernel(1), first, count, keys);
      Normalize(queries, count, 1 / std::sqrt(float(a_.key_size)));
      Normalize(keys, count, 1);
      for (int64_t member = 0; member < group_; ++member) {
        const int64_t head = key_head_ * group_ + member;
        Convolve(PartAt(2 + member), kernel(2 + member), first, count, values);
        Recur(head, first, count, queries, keys, values,
              state(first == begin_ ? read_ : write_, member), state(write_, member));
        WriteOutput(head, first, count, values);
      }
    }
    for (int64_t part = 0; part < parts; ++part) KeepLatestInputs(PartAt(part));
  }

 private:
  static constexpr int64_t kTokens = 64;           // In a block.
  static constexpr int kVectors = kRegisters / 8;  // In a row of a panel, unless it is the last.
  static constexpr int kTokensAhead = 4;           // Rows are too far apart to be foreseen.
  static constexpr float kL2Epsilon = 1e-6f;

  struct Part {  // The channels of the query, of the key, or of one value.
    int64_t first, size;
  };

  Part PartAt(int64_t part) const {
    if (part < 2) return {(part * a_.key_heads + key_head_) * a_.key_size, a_.key_size};
    const int64_t head = key_head_ * group_ + part - 2;
    return {2 * a_.key_heads * a_.key_size + head * a_.value_size, a_.value_size};
  }

  const float* Row(int64_t token) const {
    return a_.qkvz + token * (a_.channels + a_.value_heads * a_.value_size);
  }
  float* Past(int64_t state, int64_t row) const {
    return a_.conv + (state * (a_.taps - 1) + row) * a_.channels;
  }
  // The convolution's input at a token, which may lie before the span.
  const float* Input(int64_t token) const {
    return token >= begin_ ? Row(token) : Past(read_, token - begin_ + a_.taps - 1);
  }

  // Transposes the part's weights into kernel[taps, width], and gives a new sequence its zeros.
  void Begin(Part part, float* kernel) const {
    for (int64_t tap = 0; tap < a_.taps; ++tap, kernel += width_) {
      const float* weights = a_.kernel + part.first * a_.taps + tap;
      for (int64_t i = 0; i < part.size; ++i) kernel[i] = weights[i * a_.taps];
      std::fill(kernel + part.size, kernel + width_, 0.0f);
      if (is_new_ && tap > 0) std::fill_n(Past(write_, tap - 1) + part.first, part.size, 0.0f);
    }
  }

  // The oldest row goes first, since a short span moves rows within the state.
  void KeepLatestInputs(Part part) const {
    for (int64_t row = 0; row < a_.taps - 1; ++row) {
      const float* input = Input(end_ - (a_.taps - 1) + row);
      std::copy_n(input + part.first, part.size, Past(write_, row) + part.first);
    }
  }

  // Writes out[count, width], with zeros as padding.
  NOINLINE void Convolve(Part part, const float* kernel, int64_t first, int count,
                         float* out) const {
    NO_UNROLL for (int64_t token = first; token < first + count; ++token, out += width_) {
      const float* later = Row(std::min(token + kTokensAhead, end_ - 1)) + part.first;
      int64_t i = 0;
      NO_UNROLL for (; i < part.size; i += kLanes) {
        __builtin_prefetch(later + i);
        const int lanes = std::min<int64_t>(kLanes, part.size - i);
        Floats sum{};
        NO_UNROLL for (int64_t tap = 0; tap < a_.taps; ++tap) {
          const float* input = Input(token - (a_.taps - 1) + tap) + part.first;
          sum += LoadFirst(input + i, lanes) * Load(kernel + tap * width_ + i);
        }
        Store(out + i, Activate(Gate::kSilu, sum));
      }
      std::fill(out + i, out + width_, 0.0f);
    }
  }

  INLINE float SumOfSquares(const float* row) const {
    Floats sum{};
    NO_UNROLL for (int64_t i = 0; i < width_; i += kLanes) sum += Load(row + i) * Load(row + i);
    return SumOf(sum);
  }

  NOINLINE void Normalize(float* rows, int count, float length) const {
    NO_UNROLL for (int t = 0; t < count; ++t, rows += width_) {
      const float scale = length / std::sqrt(SumOfSquares(rows) + kL2Epsilon);
      NO_UNROLL for (int64_t i = 0; i < width_; i += kLanes) {
        Store(rows + i, Load(rows + i) * scale);
      }
    }
  }

  // Replaces values[count, width] with what each token's query reads from the state.
  NOINLINE void Recur(int64_t head, int64_t first, int count, const float* queries,
                      const float* keys, float* values, const float* from, float* to) const {
    float beta[kTokens], decay[kTokens];
    const float rate = std::exp(a_.a_log[head]);
    NO_UNROLL for (int t = 0; t < count; ++t) {
      const float* b = a_.ba + (first + t) * 2 * a_.value_heads + head;
      const float a = b[a_.value_heads] + a_.dt_bias[head];
      beta[t] = 1 / (1 + std::exp(-*b));
      decay[t] = std::exp(-rate * (std::max(a, 0.0f) + std::log1p(std::exp(-std::abs(a)))));
    }
    for (int64_t column = 0; column < a_.padded_value_size; column += kVectors * kLanes) {
      const int left = (a_.padded_value_size - column) / kLanes;
      WithConstant<kVectors>(std::min(kVectors, left), [&](auto vectors) {
        const float* source = from + column * a_.key_size;
        float* panel = to + column * a_.key_size;
        Floats delta[vectors] = {}, answer[vectors], recalled[vectors];
        // This sweep changes nothing. It copies the panel, and finds what the first key recalls.
        Sweep<vectors>(source, panel, 1, delta, keys, queries, keys, answer, recalled);
        NO_UNROLL for (int t = 0; t < count; ++t) {
          float* value = values + t * width_ + column;
          UNROLL for (int v = 0; v < vectors; ++v) {
            delta[v] = beta[t] * (Load(value + v * kLanes) - decay[t] * recalled[v]);
          }
          Sweep<vectors>(panel, panel, decay[t], delta, keys + t * width_, queries + t * width_,
                         keys + std::min(t + 1, count - 1) * width_, answer, recalled);
          std::memcpy(value, answer, sizeof answer);
        }
      });
    }
  }

  // Applies one token to a panel. The same pass multiplies the result by the token's query and by
  // the next token's key, so a token loads and stores the panel only once.
  template <int kWidth>
  NOINLINE void Sweep(const float* from, float* to, float decay, const Floats* delta,
                      const float* key, const float* query, const float* next_key, Floats* answer,
                      Floats* recalled) const {
    Floats added[kWidth], by_query[kWidth] = {}, by_key[kWidth] = {};
    UNROLL for (int v = 0; v < kWidth; ++v) added[v] = delta[v];
    NO_UNROLL for (int64_t i = 0, rows = a_.key_size; i < rows; ++i) {
      const Floats k = Splat(key[i]), q = Splat(query[i]), next = Splat(next_key[i]);
      UNROLL for (int v = 0; v < kWidth; ++v, from += kLanes, to += kLanes) {
        const Floats state = Load(from) * decay + k * added[v];
        Store(to, state);
        by_query[v] += q * state;
        by_key[v] += next * state;
      }
    }
    UNROLL for (int v = 0; v < kWidth; ++v) answer[v] = by_query[v], recalled[v] = by_key[v];
  }

  NOINLINE void WriteOutput(int64_t head, int64_t first, int count, const float* answers) const {
    const int64_t size = a_.value_size;
    const auto gates = [&](int64_t token) { return Row(token) + a_.channels + head * size; };
    const auto out = [&](int64_t token) { return a_.out + (token * a_.value_heads + head) * size; };
    NO_UNROLL for (int64_t token = first; token < first + count; ++token, answers += width_) {
      const int64_t later = std::min(token + kTokensAhead, end_ - 1);
      const float scale = 1 / std::sqrt(SumOfSquares(answers) / size + a_.epsilon);
      NO_UNROLL for (int64_t i = 0; i < size; i += kLanes) {
        __builtin_prefetch(gates(later) + i);
        __builtin_prefetch(out(later) + i, 1);
        const int lanes = std::min<int64_t>(kLanes, size - i);
        const Floats normed = Load(answers + i) * scale * LoadFirst(a_.gain + i, lanes);
        const Floats gate = Activate(Gate::kSilu, LoadFirst(gates(token) + i, lanes));
        StoreFirst(out(token) + i, normed * gate, lanes);
      }
    }
  }

  const DeltaNetArgs a_;
  const int64_t key_head_, group_;
  const int64_t width_;        // Of a row of scratch memory.
  const int64_t begin_, end_;  // The span's tokens.
  const bool is_new_;          // It zeroes the state that it will write, and reads that.
  const int64_t read_, write_;
};

// Tasks go by head and then by span, so that each thread's share has its part of a long span.
inline void GatedDeltaNet(const DeltaNetArgs& args, ThreadPool& pool) {
  pool.For(args.key_heads * args.spans, [&](const Claim& claim) {
    for (int64_t task = claim.begin; task < claim.end; ++task) {
      DeltaNetTask(args, task % args.spans, task / args.spans).Run();
    }
  });
}

}  // namespace slipstream
