// The matmul: out = gate(norm(x) @ (weights * scales).T + bias), or out += the same.
//
// No row's result depends on another row, so a request gets the same bits alone and in a batch.
#pragma once

#include "epilogue.h"
#include "thread_pool.h"
#include "tile.h"

namespace slipstream {

constexpr int kInputUnit = 32;  // The packed input width is a multiple of this.

struct LinearArgs : Input, Output {
  const void* weights;    // [blocks, padded_inputs / kDepth, kBlockChannels, kDepth]
  const Bfloat16* steps;  // [blocks, groups, kBlockChannels], for int4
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
        task_outputs_(kBlockChannels * (a_.gate == Gate::kNone ? Dot::kTileBlocks : 1)) {}

  void Run(ThreadPool& pool) const {
    if (a_.rows == 0) return;
    const Schedule own = MakeSchedule(), upcoming = PredictNext(own);
    const auto prepare = [&](const Claim& claim) {
      for (int64_t row = claim.begin; row < claim.end; ++row) rows_.Prepare(a_, row);
    };
    pool.For(a_.rows, prepare, own);
    // Rows go in panels that stay in the second-level cache while all the weights pass by.
    const int64_t panels = CeilDiv(a_.rows * rows_.row_bytes(), kPanelBytes);
    const int64_t panel_rows = RoundUp(CeilDiv(a_.rows, panels), Dot::kTileRows);
    const auto multiply = [&](const Claim& claim) {
      for (int64_t task = claim.begin; task < claim.end; ++task) {
        const int64_t row = task / own.tasks * panel_rows;
        const Fetch next = task + 1 < claim.horizon || !upcoming.start
                               ? own.FetchOf((task + 1) % own.tasks)
                               : upcoming.FetchOf(upcoming.FirstTask(claim.thread, pool.threads()));
        RunTask(row, std::min(a_.rows, row + panel_rows), task % own.tasks * task_outputs_, next);
      }
    };
    pool.For(CeilDiv(a_.rows, panel_rows) * own.tasks, multiply, upcoming);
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

  // Computes task_outputs_ outputs from `first` on, for the rows from `row` to `end`. The first of
  // several tiles would wait for memory and the rest leave it idle, so they share the fetching of
  // the `next` task's weights.
  void RunTask(int64_t row, int64_t end, int64_t first, Fetch next) const {
    const int count = std::min(task_outputs_, a_.outputs - first);
    int64_t blocks[3] = {first / kBlockChannels};
    int used = 1;
    // A gate's second half starts inside a block, unless the outputs fill whole blocks.
    const int64_t second = first + (a_.gate == Gate::kNone ? 0 : a_.outputs);
    if (second != first) blocks[used++] = second / kBlockChannels;
    const int64_t last = (second + count - 1) / kBlockChannels;
    if (last != blocks[used - 1]) blocks[used++] = last;

    PrefetchScales(a_, first, count);
    const int64_t tiles = CeilDiv(end - row, Dot::kTileRows);
    const int64_t pace = CeilDiv(Rows::kPassBytes, tiles);
    alignas(64) float totals[Dot::kTileRows * kTotalsWidth];
    for (int64_t left = tiles; left > 0; --left) {
      // Even tiles: 7 rows run as 4 + 3, since a tile of one row is mostly overhead.
      const int height = CeilDiv(end - row, left);
      PrefetchOutput(a_, row, height, first, count);
      for (int i = 0; i < used; i += Dot::kTileBlocks) {
        const Stored* weights = WeightsOf(blocks[i]);
        float* out = totals + i * kBlockChannels;
        WithConstant<Dot::kTileRows>(height, [&](auto rows) {
          if constexpr (Dot::kTileBlocks == 2) {
            // A block without a partner is multiplied twice.
            const int64_t apart = WeightsOf(blocks[std::min(i + 1, used - 1)]) - weights;
            const int fetching = std::min<int64_t>(tiles, kMostFetchingTiles);
            const int period = i == 0 && left <= fetching ? fetching : 0;
            rows_.template MultiplyPair<rows>(row, weights, apart, next, period, out);
          } else {
            const char* wanted = tiles == 1
                                     ? reinterpret_cast<const char*>(weights) + kPrefetchBytes
                                     : next.next + i * next.twin + (tiles - left) * passes_ * pace;
            const int64_t groups = Dot::kNibbles ? a_.padded_inputs / Dot::kGroup : 0;
            const Bfloat16* steps = a_.steps + blocks[i] * groups * kBlockChannels;
            rows_.template Multiply<rows>(row, weights, steps, wanted, pace, out);
          }
        });
      }
      WriteOutput(a_, row, height, first, count, totals);
      row += height;
    }
  }

  const LinearArgs a_;
  const Rows rows_;
  const int64_t passes_;  // For each block.
  const int64_t task_outputs_;
};

}  // namespace slipstream
