// The matmul: out = gate(norm(x) @ (weights * scales).T + bias), or out += the same.
//
// No row's result depends on another row, so a request gets the same bits alone and in a batch.
#pragma once

#include <vector>

#include "epilogue.h"
#include "lora.h"
#include "thread_pool.h"
#include "tile.h"

namespace slipstream {

constexpr int kInputUnit = 32;  // The packed input width is a multiple of this.

// With experts, each array of the weights has a first axis for them.
struct LinearArgs : Input, Output {
  const void* weights;  // [blocks, padded_inputs / kDepth, kBlockChannels, kDepth]
  WeightGroups groups;  // In four bits.
  int64_t blocks;
  const LoraTerm* lora = nullptr;  // Null if no row has an adapter.
};

// Rows that stay in the second-level cache while all the weights of one expert pass by.
struct Panel {
  int64_t expert, begin, end;
};

template <typename Dot>
class Linear {
  using Stored = typename Dot::Stored;
  using Rows = PreparedRows<Dot>;

 public:
  explicit Linear(const LinearArgs& args)
      : a_(args),
        rows_(args),
        passes_(args.padded_inputs / Rows::kPassInputs),
        task_outputs_(kBlockChannels * (a_.gate == Gate::kNone ? Dot::kTileBlocks : 1)),
        own_(MakeSchedule()) {}

  void Run(ThreadPool& pool) const {
    if (a_.rows == 0) return;
    const Schedule upcoming = PredictNext(own_);
    const auto prepare = [&](const Claim& claim) {
      for (int64_t row = claim.begin; row < claim.end; ++row) rows_.Prepare(a_, row, row);
    };
    const auto prepare_and_shrink = [&](const Claim& claim) {
      for (int64_t index = claim.begin; index < claim.end; ++index) {
        const LoraTerm::RowGroup& group = a_.lora->groups()[index];
        for (int r = 0; r < group.count; ++r) rows_.Prepare(a_, group.rows[r], group.rows[r]);
        a_.lora->Shrink(index);
      }
    };
    if (a_.lora) {
      pool.For(a_.lora->groups().size(), prepare_and_shrink, own_);
    } else {
      pool.For(a_.rows, prepare, own_);
    }
    std::vector<Panel> panels;
    AddPanels(0, 0, a_.rows, panels);
    Multiply(pool, panels, upcoming);
  }

  const Rows& rows() const { return rows_; }

  void AddPanels(int64_t expert, int64_t begin, int64_t end, std::vector<Panel>& panels) const {
    if (begin == end) return;
    const int64_t count = CeilDiv((end - begin) * rows_.row_bytes(), kPanelBytes);
    const int64_t size = RoundUp(CeilDiv(end - begin, count), Dot::kTileRows);
    for (; begin < end; begin += size) {
      panels.push_back({expert, begin, std::min(end, begin + size)});
    }
  }

  void Multiply(ThreadPool& pool, const std::vector<Panel>& panels,
                const Schedule& upcoming) const {
    const int64_t tasks = own_.tasks, count = panels.size() * tasks;
    const int64_t expert_bytes = a_.blocks * passes_ * Rows::kPassBytes;
    const auto fetch_of = [&](int64_t task) {
      Fetch fetch = own_.FetchOf(task % tasks);
      fetch.next += panels[task % count / tasks].expert * expert_bytes;
      return fetch;
    };
    const auto multiply = [&](const Claim& claim) {
      for (int64_t task = claim.begin; task < claim.end; ++task) {
        const Fetch next = task + 1 < claim.horizon || !upcoming.tasks
                               ? fetch_of(task + 1)
                               : upcoming.FetchOf(upcoming.FirstTask(claim.thread, pool.threads()));
        RunTask(panels[task / tasks], task % tasks * task_outputs_, next);
      }
    };
    pool.For(count, multiply, upcoming);
  }

 private:
  static constexpr int64_t kPanelBytes = 256 << 10;
  static constexpr int kPrefetchBytes = 2048;
  static constexpr int kMostFetchingTiles = 8;  // A longer period would mislead branch prediction.

  Schedule MakeSchedule() const {
    const char* start = static_cast<const char*>(a_.weights);
    const int64_t tasks = CeilDiv(a_.outputs, task_outputs_), block = passes_ * Rows::kPassBytes;
    if (a_.gate != Gate::kNone) {
      return {start, tasks, block, block, a_.outputs / kBlockChannels * block};
    }
    const int64_t half = Dot::kTileBlocks * block / 2;
    return {start, tasks, 2 * half, half, half};
  }

  const Stored* WeightsOf(int64_t block) const {
    return static_cast<const Stored*>(a_.weights) + block * passes_ * Rows::kPassStored;
  }

  // Computes task_outputs_ outputs from `first` on, for a panel's rows. The first of several
  // tiles would wait for memory and the rest leave it idle, so they share the fetching of the
  // `next` task's weights.
  void RunTask(const Panel& panel, int64_t first, Fetch next) const {
    int64_t row = panel.begin;
    const int64_t end = panel.end;
    const int count = std::min(task_outputs_, a_.outputs - first);
    int64_t blocks[3] = {first / kBlockChannels};
    int used = 1;
    // A gate's second half starts inside a block, unless the outputs fill whole blocks.
    const int64_t second = first + (a_.gate == Gate::kNone ? 0 : a_.outputs);
    if (second != first) blocks[used++] = second / kBlockChannels;
    const int64_t last = (second + count - 1) / kBlockChannels;
    if (last != blocks[used - 1]) blocks[used++] = last;
    for (int64_t& block : blocks) block += panel.expert * a_.blocks;

    Output to = a_;
    const int64_t earlier_channels = panel.expert * to.outputs * (to.gate == Gate::kNone ? 1 : 2);
    if (to.scales) to.scales += earlier_channels;
    if (to.bias) to.bias += earlier_channels;
    PrefetchScales(to, first, count);
    const int64_t tiles = CeilDiv(end - row, Dot::kTileRows);
    const int64_t pace = CeilDiv(Rows::kPassBytes, tiles);
    alignas(64) float totals[Dot::kTileRows * kTotalsWidth], terms[Dot::kTileRows * kTotalsWidth];
    for (int64_t left = tiles; left > 0; --left) {
      // Even tiles: 7 rows run as 4 + 3, since a tile of one row is mostly overhead.
      const int height = CeilDiv(end - row, left);
      PrefetchOutput(to, row, height, first, count);
      for (int i = 0; i < used; i += Dot::kTileBlocks) {
        const Stored* weights = WeightsOf(blocks[i]);
        float* out = totals + i * kBlockChannels;
        WithConstant<Dot::kTileRows>(height, [&](auto rows) {
          const int fetching = std::min<int64_t>(tiles, kMostFetchingTiles);
          if constexpr (Dot::kTileBlocks == 2) {
            // A block without a partner is multiplied twice.
            const int64_t apart = WeightsOf(blocks[std::min(i + 1, used - 1)]) - weights;
            const int period = i == 0 && left <= fetching ? fetching : 0;
            rows_.template MultiplyPair<rows>(row, weights, apart, next, period, out);
          } else {
            const char* wanted = tiles == 1
                                     ? reinterpret_cast<const char*>(weights) + kPrefetchBytes
                                     : next.next + i * next.twin + (tiles - left) * passes_ * pace;
            const WeightGroups groups = a_.groups.OfBlock(blocks[i]);
            const int period = i < 2 && left <= fetching ? fetching : 0;
            rows_.template Multiply<rows>(row, weights, groups, wanted, pace, next, period, out);
          }
        });
      }
      const bool adapted = a_.lora && a_.lora->Adapts(row, height);
      for (int i = 0; adapted && i < used; ++i) {
        static_assert(Dot::kTileRows <= LoraTerm::kMostRows);
        a_.lora->Expand(row, height, blocks[i], terms + i * kBlockChannels);
      }
      WriteOutput(to, row, height, first, count, totals, adapted ? terms : nullptr);
      row += height;
    }
  }

  const LinearArgs a_;
  const Rows rows_;
  const int64_t passes_;  // For each block.
  const int64_t task_outputs_;
  const Schedule own_;  // With experts, that of the first one.
};

}  // namespace slipstream
