// LoRA's term of a matmul: norm(x) @ a.T @ b, with the factors of each row's own adapter.
//
// The first product (the shrink) runs where the rows are prepared, and the second (the expand) in
// the matmul's own tasks, so the term adds no barrier. Both sum in one order for any batch.
#pragma once

#include <vector>

#include "tile.h"

namespace slipstream {

// The arrays of interface.py's `Lora`, from its first slot on.
struct LoraArgs {
  const void* a;
  const void* b;  // [slots, blocks, highest_rank, kBlockChannels]
  const int32_t *ranks, *widths, *row_slots;
  int64_t parts, highest_rank, inputs, blocks;
  bool float32;  // The factors are otherwise bfloat16.
};

class LoraTerm {
 public:
  // A few rows of one adapter, or one row that has none.
  struct RowGroup {
    const int32_t* rows;
    int count, slot;
  };

  LoraTerm(const LoraArgs& args, const Input& in);

  const std::vector<RowGroup>& groups() const { return groups_; }

  // Multiplies a group's rows by `a`, and prefetches for the group after it.
  void Shrink(int64_t group) const;

  static constexpr int kMostRows = 8;

  // Writes a block's channels of terms[height, kTotalsWidth], for up to kMostRows rows. A thread
  // reads each adapter's blocks in order, so it prefetches later ones.
  void Expand(int64_t row, int height, int64_t block, float* terms) const;

  bool Adapts(int64_t row, int64_t count) const {
    return l_.row_slots[row] >= 0 || run_ends_[row] < row + count;
  }

 private:
  template <typename Stored>
  void ShrinkAs(int64_t group) const;
  template <typename Stored>
  void ExpandAs(int64_t row, int height, int64_t block, float* terms) const;
  template <typename Stored>
  void ExpandPart(int64_t row, int height, int64_t block, int part, float* terms) const;

  int Rank(int slot, int part) const {
    return slot < 0 ? 0 : std::clamp<int>(l_.ranks[slot * l_.parts + part], 0, l_.highest_rank);
  }

  const LoraArgs l_;
  Input in_;
  std::vector<int32_t> sorted_rows_;
  std::vector<int32_t> run_ends_;  // For each row, the next one with another slot.
  std::vector<RowGroup> groups_;
  float* shrunk_;  // [parts, rows, highest rank]
};

}  // namespace slipstream
