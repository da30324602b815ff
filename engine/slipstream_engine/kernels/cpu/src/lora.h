// LoRA's term of a matmul: norm(x) @ a.T @ b, with the factors of each row's own adapter.
//
// The first product (the shrink) runs where the rows are prepared, and the second (the expand) in
// the matmul's own tasks, so the term adds no barrier. Both sum in one order for any batch.
#pragma once

#include <vector>

#include "tile.h"

namespace slipstream {

// The arrays of interface.py's `Lora`.
struct LoraArgs {
  const void *a, *b;
  const int32_t *ranks, *widths, *row_slots;
  int64_t slots, parts, highest_rank, inputs, channels;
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

  // Writes terms[height, kTotalsWidth] for `count` channels from `first` on, and may overwrite a
  // block's width after them. It prefetches the factors that lie `ahead` channels further on.
  void Expand(int64_t row, int height, int64_t first, int count, int64_t ahead, float* terms) const;

  bool Adapts(int64_t row, int64_t count) const {
    const int32_t* slots = l_.row_slots + row;
    return std::any_of(slots, slots + count, [](int32_t slot) { return slot >= 0; });
  }

 private:
  template <typename Stored>
  void ShrinkAs(int64_t group) const;
  template <typename Stored>
  void ExpandAs(int64_t row, int height, int64_t first, int count, int64_t ahead,
                float* terms) const;

  int Rank(int slot, int part) const {
    return slot < 0 ? 0 : std::clamp<int>(l_.ranks[slot * l_.parts + part], 0, l_.highest_rank);
  }

  const LoraArgs l_;
  Input in_;
  std::vector<int32_t> sorted_rows_;
  std::vector<RowGroup> groups_;
  float* shrunk_;  // [parts, rows, highest rank]
};

}  // namespace slipstream
