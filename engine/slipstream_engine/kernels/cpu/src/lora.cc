// LoRA's two products, which serve every recipe and so are compiled once.

#include "lora.h"

#include <numeric>

namespace slipstream {
namespace {

// Both products keep the sums of kRows rows by kVectors vectors in registers.
constexpr int kRows = kRegisters == 32 ? 6 : 2, kVectors = 4;
constexpr int kPair = 2 * kLanes;

// One of the two vectors in kPair factors. Of bfloat16 those are the even and the odd ones, which
// take one instruction each to widen, where neighbours take two.
INLINE Floats HalfOf(const float* pair, int half) { return Load(pair + half * kLanes); }
INLINE Floats HalfOf(const Bfloat16* pair, int half) {
  return (Floats)(half ? Read<Ints>(pair) & ~0xffff : Read<Ints>(pair) << 16);
}

// Lane i gets the lane index[i] of the two vectors side by side.
INLINE Floats Pick(Floats first, Floats second, Ints index) {
#if defined(__clang__)
  Floats picked;
  UNROLL for (int i = 0; i < kLanes; ++i) {
    picked[i] = index[i] < kLanes ? first[index[i]] : second[index[i] - kLanes];
  }
  return picked;
#else
  return __builtin_shuffle(first, second, index);
#endif
}

// Puts values[count] in the order of bfloat16's halves.
INLINE void SplitPairs(float* values, int64_t count) {
  for (float* pair = values; pair < values + count; pair += kPair) {
    const Floats first = Load(pair), second = Load(pair + kLanes);
    UNROLL for (int half : {0, 1}) {
      Store(pair + half * kLanes, Pick(first, second, 2 * LaneIndex() + half));
    }
  }
}

template <typename Stored>
INLINE void StorePair(float* to, Floats first, Floats second) {
  const Ints joined = (LaneIndex() >> 1) + (LaneIndex() & 1) * kLanes;
  constexpr bool kSplit = std::is_same_v<Stored, Bfloat16>;
  Store(to, kSplit ? Pick(first, second, joined) : first);
  Store(to + kLanes, kSplit ? Pick(first, second, joined + kLanes / 2) : second);
}

// out[kHeight, kVectors] = x[kHeight, width] @ a.T, where `a` has kVectors rows of `inputs`.
template <int kHeight, typename Stored>
NOINLINE void ShrinkTile(const float* x, int64_t width, const Stored* const* a, int64_t inputs,
                         const Stored* wanted, float* out) {
  Floats sums[kHeight][kVectors] = {};
  const auto add = [&](int64_t i, auto pair_of) __attribute__((always_inline)) {
    UNROLL for (int half : {0, 1}) {
      Floats factors[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) factors[v] = HalfOf(pair_of(v), half);
      UNROLL for (int r = 0; r < kHeight; ++r) {
        const Floats values = Load(x + r * width + i + half * kLanes);
        UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] += values * factors[v];
      }
    }
  };
  const int64_t whole = inputs / kPair * kPair;
  Stored rest[kVectors][kPair] = {};
  for (int v = 0; whole < inputs && v < kVectors; ++v) {
    std::copy(a[v] + whole, a[v] + inputs, rest[v]);
  }
  NO_UNROLL for (int64_t i = 0; i < whole; i += kPair) {
    UNROLL for (int v = 0; v < kVectors; ++v) __builtin_prefetch(wanted + v * inputs + i);
    add(i, [&](int v) { return a[v] + i; });
  }
  if (whole < inputs) add(whole, [&](int v) { return rest[v]; });
  UNROLL for (int r = 0; r < kHeight; ++r) {
    UNROLL for (int v = 0; v < kVectors; ++v) out[r * kVectors + v] = SumOf(sums[r][v]);
  }
}

// terms[kHeight, kTotalsWidth] = shrunk[kHeight, rank] @ b[rank, kPairs * kPair].
template <int kHeight, int kPairs, typename Stored>
NOINLINE void ExpandTile(const float* shrunk, int64_t shrunk_stride, const Stored* b,
                         int64_t b_stride, int rank, int64_t ahead, float* terms) {
  Floats sums[kHeight][2 * kPairs] = {};
  NO_UNROLL for (int q = 0; q < rank; ++q, b += b_stride) {
    Floats factors[2 * kPairs];
    UNROLL for (int p = 0; p < kPairs; ++p) __builtin_prefetch(b + ahead + p * kPair);
    UNROLL for (int v = 0; v < 2 * kPairs; ++v) factors[v] = HalfOf(b + v / 2 * kPair, v % 2);
    UNROLL for (int r = 0; r < kHeight; ++r) {
      const Floats value = Splat(shrunk[r * shrunk_stride + q]);
      UNROLL for (int v = 0; v < 2 * kPairs; ++v) sums[r][v] += value * factors[v];
    }
  }
  UNROLL for (int r = 0; r < kHeight; ++r) {
    UNROLL for (int p = 0; p < kPairs; ++p) {
      StorePair<Stored>(terms + r * kTotalsWidth + p * kPair, sums[r][2 * p], sums[r][2 * p + 1]);
    }
  }
}

}  // namespace

LoraTerm::LoraTerm(const LoraArgs& args, const Input& in)
    : l_(args), in_(in), sorted_rows_(in.rows) {
  in_.rotated = false;
  in_.padded_inputs = RoundUp(l_.inputs, kPair);
  thread_local Scratch<float> shrunk;
  shrunk_ = shrunk.Get(l_.parts * in.rows * l_.highest_rank);
  std::iota(sorted_rows_.begin(), sorted_rows_.end(), 0);
  std::stable_sort(sorted_rows_.begin(), sorted_rows_.end(),
                   [&](int32_t x, int32_t y) { return l_.row_slots[x] < l_.row_slots[y]; });
  for (const int32_t& row : sorted_rows_) {
    const int slot = l_.row_slots[row];
    if (slot < 0 || groups_.empty() || groups_.back().slot != slot ||
        groups_.back().count == kRows) {
      groups_.push_back({&row, 0, slot});
    }
    ++groups_.back().count;
  }
}

template <typename Stored>
void LoraTerm::ShrinkAs(int64_t index) const {
  const RowGroup& group = groups_[index];
  const auto factors = [&](int slot, int part, int q) {
    return static_cast<const Stored*>(l_.a) +
           ((slot * l_.parts + part) * l_.highest_rank + q) * l_.inputs;
  };
  // The first part from `part` on that an adapter changes.
  const auto next_part = [&](int slot, int part) {
    while (part < l_.parts && Rank(slot, part) == 0) ++part;
    return part;
  };
  int part = next_part(group.slot, 0);
  if (part == l_.parts) return;

  const int64_t width = in_.padded_inputs;
  thread_local Scratch<float> scratch;
  float* x = scratch.Get(kRows * width);
  for (int r = 0; r < group.count; ++r) {
    Transform(in_, group.rows[r], x + r * width);
    if (std::is_same_v<Stored, Bfloat16>) SplitPairs(x + r * width, width);
  }
  const int next_slot = groups_[std::min<int64_t>(index + 1, groups_.size() - 1)].slot;
  for (int later; part < l_.parts; part = later) {
    later = next_part(group.slot, part + 1);
    const Stored* after = later < l_.parts ? factors(group.slot, later, 0)
                                           : factors(next_slot, next_part(next_slot, 0), 0);
    for (int q = 0, rank = Rank(group.slot, part); q < rank; q += kVectors) {
      const int count = std::min(kVectors, rank - q);
      const Stored* a[kVectors];
      for (int v = 0; v < kVectors; ++v) {
        a[v] = factors(group.slot, part, q + std::min(v, count - 1));
      }
      const Stored* wanted = q + count < rank ? factors(group.slot, part, q + count) : after;
      float sums[kRows * kVectors];
      WithConstant<kRows>(group.count, [&](auto height) {
        ShrinkTile<height>(x, width, a, l_.inputs, wanted, sums);
      });
      for (int r = 0; r < group.count; ++r) {
        float* to = shrunk_ + (part * in_.rows + group.rows[r]) * l_.highest_rank + q;
        for (int v = 0; v < count; ++v) to[v] = sums[r * kVectors + v];
      }
    }
  }
}

template <typename Stored>
void LoraTerm::ExpandAs(int64_t row, int height, int64_t first, int count, int64_t ahead,
                        float* terms) const {
  const int64_t stride = l_.highest_rank;
  for (int r = 0, run; r < height; r += run) {
    const int slot = l_.row_slots[row + r];
    for (run = 1; run < kRows && r + run < height && l_.row_slots[row + r + run] == slot;) ++run;
    const Stored* b = static_cast<const Stored*>(l_.b) + std::max(slot, 0) * stride * l_.channels;
    // A tile may run past its part's end, where the next part then overwrites it.
    for (int64_t part = 0, part_end = 0, c = first; c < first + count; ++part) {
      part_end += l_.widths[part];
      const int64_t end = std::min(part_end, first + count);
      const float* shrunk = shrunk_ + (part * in_.rows + row + r) * stride;
      const int rank = Rank(slot, part);
      while (c < end) {
        float* out = terms + r * kTotalsWidth + c - first;
        const int pairs = end - c >= 2 * kPair ? 2 : 1;
        const Stored* from = b + c;
        int64_t from_stride = l_.channels;
        if (c + kPair > l_.channels) {  // A whole pair would reach past the array's end.
          thread_local Scratch<Stored> scratch;
          Stored* copy = scratch.Get(stride * kPair);
          std::fill_n(copy, rank * kPair, Stored{});
          for (int q = 0; q < rank; ++q) {
            std::copy_n(from + q * l_.channels, end - c, copy + q * kPair);
          }
          from = copy, from_stride = kPair;
        }
        WithConstant<kRows>(run, [&](auto rows) {
          (pairs == 2 ? ExpandTile<rows, 2, Stored> : ExpandTile<rows, 1, Stored>)(
              shrunk, stride, from, from_stride, rank, ahead, out);
        });
        c = std::min(end, c + pairs * kPair);
      }
    }
  }
}

void LoraTerm::Shrink(int64_t group) const {
  l_.float32 ? ShrinkAs<float>(group) : ShrinkAs<Bfloat16>(group);
}

void LoraTerm::Expand(int64_t row, int height, int64_t first, int count, int64_t ahead,
                      float* terms) const {
  l_.float32 ? ExpandAs<float>(row, height, first, count, ahead, terms)
             : ExpandAs<Bfloat16>(row, height, first, count, ahead, terms);
}

}  // namespace slipstream
