// Keeps the memory busy, which a decode step is bound by: while a block is multiplied, between two
// matmuls, and while one thread waits for another.
#pragma once

#include <algorithm>
#include <cstdint>
#include <unordered_map>

#include "simd.h"

namespace slipstream {

// One core reads eight streams up to a third faster than one, on an Ice Lake Xeon, because the
// hardware's prefetcher runs ahead in each. Only first-level prefetches set that going.
constexpr int kStreams = 8;

// Two equal pieces of memory, prefetched as kStreams streams.
struct Fetch {
  const char* next;
  int64_t twin;          // From the first piece to the second.
  int64_t stream_bytes;  // From one stream of a piece to the next.

  // Moves each stream on by a line.
  INLINE void Round() {
    UNROLL for (int i = 0; i < kStreams / 2; ++i) {
      __builtin_prefetch(next + i * stream_bytes);
      __builtin_prefetch(next + i * stream_bytes + twin);
    }
    next += kLineBytes;
  }
};

// A matmul's weights, as its tasks read them. They are only prefetched, which cannot fault, so
// they may have been freed.
struct Schedule {
  const char* start = nullptr;
  int64_t tasks = 0, stride = 0;      // Without tasks, there is nothing to prefetch.
  int64_t piece_bytes = 0, twin = 0;  // Each task reads two pieces.

  int64_t FirstTask(int thread, int threads) const { return tasks * thread / threads; }
  Fetch FetchOf(int64_t task) const {
    return {start + task * stride, twin, piece_bytes / (kStreams / 2)};
  }
};

// The weights that followed these the last time. Every step runs its matmuls in the same order.
inline Schedule PredictNext(const Schedule& current) {
  constexpr size_t kMostMatrices = 4096;  // A process may load one model after another.
  thread_local std::unordered_map<const char*, Schedule> successors;
  thread_local Schedule* previous = nullptr;
  if (previous) *previous = current;
  if (successors.size() > kMostMatrices) successors.clear();
  previous = &successors[current.start];
  return *previous;
}

// An idle thread's progress through its share of the next matmul.
class Lookahead {
 public:
  void Aim(const Schedule& schedule, int thread, int threads) {
    if (!schedule.tasks || schedule.start == schedule_.start) return;
    schedule_ = schedule;
    task_ = schedule.FirstTask(thread, threads);  // The last matmul has fetched this one.
    end_ = std::min(schedule.FirstTask(thread + 1, threads),
                    task_ + kBytes / (2 * schedule.piece_bytes));
    rounds_ = 0;
  }

  // Fetches only a few lines, so that new work is seen soon. Returns whether any were left.
  bool Advance() {
    if (rounds_ == 0) {
      if (task_ + 1 >= end_) return false;
      fetch_ = schedule_.FetchOf(++task_);
      rounds_ = CeilDiv(fetch_.stream_bytes, kLineBytes);
    }
    fetch_.Round();
    --rounds_;
    return true;
  }

 private:
  static constexpr int64_t kBytes = 512 << 10;  // The second-level cache of an older EPYC.

  Schedule schedule_;
  Fetch fetch_{};
  int64_t task_ = 0, end_ = 0, rounds_ = 0;
};

}  // namespace slipstream
