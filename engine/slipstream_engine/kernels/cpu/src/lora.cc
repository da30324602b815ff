// LoRA's two products, which serve every recipe and so are compiled once.

#include "lora.h"

#include <numeric>

namespace slipstream {
namespace {

// The shrink keeps the sums of kRows rows by kVectors ranks in registers.
constexpr int kRows = kRegisters == 32 ? 6 : 2, kVectors = 4;
constexpr int kExpandRows = 6, kPair = kBlockChannels;
constexpr int kBlocksAhead = 2;  // A task may take two blocks.

// One of the two vectors in kPair factors. Of bfloat16 those are the even and the odd ones, which
// take one instruction each to widen, where neighbours take two. `pack_lora` orders b to match.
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

// Multiplies kHeight rows of `shrunk` by a block of b, [rank, kPair]: one for all rows if they
// share it, and otherwise each row's own.
template <int kHeight, bool kShared, typename Stored>
NOINLINE void ExpandTile(const float* shrunk, int64_t stride, const Stored* const* b, int rank,
                         float* terms) {
  Floats sums[kHeight][2] = {};
  NO_UNROLL for (int64_t q = 0; q < rank; ++q) {
    UNROLL for (int r = 0; r < kHeight; ++r) {
      const Stored* pair = b[kShared ? 0 : r] + q * kPair;
      if (!kShared || r == 0) __builtin_prefetch(pair + kBlocksAhead * stride * kPair);
      UNROLL for (int half : {0, 1}) sums[r][half] += shrunk[r * stride + q] * HalfOf(pair, half);
    }
  }
  UNROLL for (int r = 0; r < kHeight; ++r) {
    UNROLL for (int half : {0, 1}) Store(terms + r * kTotalsWidth + half * kLanes, sums[r][half]);
  }
}

}  // namespace

LoraTerm::LoraTerm(const LoraArgs& args, const Input& in)
    : l_(args), in_(in), sorted_rows_(in.rows), run_ends_(in.rows) {
  in_.rotated = false;
  in_.padded_inputs = RoundUp(l_.inputs, kPair);
  thread_local Scratch<float> shrunk;
  shrunk_ = shrunk.Get(l_.parts * in.rows * l_.highest_rank);
  for (int64_t row = in.rows - 1; row >= 0; --row) {
    const bool goes_on = row + 1 < in.rows && l_.row_slots[row + 1] == l_.row_slots[row];
    run_ends_[row] = goes_on ? run_ends_[row + 1] : row + 1;
  }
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
INLINE void LoraTerm::ExpandPart(int64_t row, int height, int64_t block, int part,
                                 float* terms) const {
  const int64_t stride = l_.highest_rank;
  const int32_t* slots = l_.row_slots + row;
  const auto block_of = [&](int slot) {
    return static_cast<const Stored*>(l_.b) +
           (std::max(slot, 0) * l_.blocks + block) * stride * kPair;
  };
  for (int r = 0, run; r < height; r += run) {
    const int rank = Rank(slots[r], part), most = std::min(kExpandRows, height - r);
    const Stored* b[kExpandRows] = {block_of(slots[r])};
    const bool shared = run_ends_[row + r] >= row + r + most;
    for (run = shared ? most : 1; run < most && Rank(slots[r + run], part) == rank; ++run) {
      b[run] = block_of(slots[r + run]);
    }
    const float* shrunk = shrunk_ + (part * in_.rows + row + r) * stride;
    WithConstant<kExpandRows>(run, [&](auto rows) {
      (shared ? ExpandTile<rows, true, Stored> : ExpandTile<rows, false, Stored>)(
          shrunk, stride, b, rank, terms + r * kTotalsWidth);
    });
  }
}

template <typename Stored>
void LoraTerm::ExpandAs(int64_t row, int height, int64_t block, float* terms) const {
  // Where a part starts inside the block, it overwrites the rest of the block.
  for (int64_t part = 0, start = -block * kPair; part < l_.parts; start += l_.widths[part++]) {
    if (start >= kPair || start + l_.widths[part] <= 0) continue;
    alignas(64) float own[kMostRows * kTotalsWidth];
    ExpandPart<Stored>(row, height, block, part, start > 0 ? own : terms);
    for (int at = 0; start > 0 && at < height * kTotalsWidth; at += kTotalsWidth) {
      std::copy(own + at + start, own + at + kPair, terms + at + start);
    }
  }
}

void LoraTerm::Shrink(int64_t group) const {
  l_.float32 ? ShrinkAs<float>(group) : ShrinkAs<Bfloat16>(group);
}

void LoraTerm::Expand(int64_t row, int height, int64_t block, float* terms) const {
  l_.float32 ? ExpandAs<float>(row, height, block, terms)
             : ExpandAs<Bfloat16>(row, height, block, terms);
}

}  // namespace slipstream
