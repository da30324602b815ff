// The threads that the kernels share.
//
// A decode step is some 160 calls of tens of microseconds each, too short to wake a sleeping
// thread for, so helpers spin between calls. They also share their cores with the front end.
// OpenMP would hold every call until each helper had been scheduled; here the caller waits only
// for work that a helper has really taken.
//
// Each thread starts on its own share of the tasks, so it knows what to prefetch. When that is
// done, it takes tasks from the far end of the others' shares.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "lookahead.h"

namespace slipstream {

struct Claim {
  int64_t begin, end;  // The tasks to do now.
  int64_t horizon;     // The thread will probably go on to the tasks before this one.
  int thread;
};

class ThreadPool {
 public:
  explicit ThreadPool(int threads) : shares_(threads) {
    for (int i = 1; i < threads; ++i) std::thread([this, i] { Help(i); }).detach();
  }

  int threads() const { return shares_.size(); }

  // Calls body(claim) with claims that together cover [0, count) once. Threads that run out of
  // work prefetch `upcoming`.
  template <typename Body>
  void For(int64_t count, const Body& body, const Schedule& upcoming = {}) {
    // With several CPU devices, the cores are already taken by the other shards' calls.
    if (count <= 1 || threads() == 1 || busy_.exchange(true, std::memory_order_acquire)) {
      return body(Claim{0, count, count, 0});
    }
    body_ = &body;
    call_ = [](const void* erased, const Claim& claim) {
      (*static_cast<const Body*>(erased))(claim);
    };
    upcoming_ = upcoming;
    unfinished_.store(count, std::memory_order_relaxed);
    for (int i = 0; i < threads(); ++i) {
      const Range share{int32_t(count * i / threads()), int32_t(count * (i + 1) / threads())};
      shares_[i].unclaimed.store(share, std::memory_order_release);
    }
    std::atomic_thread_fence(std::memory_order_seq_cst);  // A sleeper sees a share or is counted.
    if (sleepers_.load() > 0) {
      std::lock_guard<std::mutex> lock(mutex_);
      wake_.notify_all();
    }
    Work(0, callers_lookahead_);
    for (int spins = 0; unfinished_.load(std::memory_order_acquire) > 0;) {
      if (!callers_lookahead_.Advance()) Pause(++spins);
    }
    busy_.store(false, std::memory_order_release);
  }

 private:
  static constexpr int kSpinsBeforeYield = 256;
  static constexpr std::chrono::microseconds kSpinTime{1000};

  struct alignas(8) Range {
    int32_t begin, end;
  };
  struct alignas(64) Share {
    std::atomic<Range> unclaimed{Range{}};
  };

  bool HasShare(int thread) const {
    const Range left = shares_[thread].unclaimed.load();
    return left.begin < left.end;
  }

  // Claims shrink as a share runs out, so that the threads end together.
  void Work(int thread, Lookahead& lookahead) {
    int64_t done = 0;
    for (int i = 0; i < threads(); ++i) {
      std::atomic<Range>& unclaimed = shares_[(thread + i) % threads()].unclaimed;
      Range left = unclaimed.load(std::memory_order_relaxed);
      while (left.begin < left.end) {
        const int32_t take = std::max(1, (left.end - left.begin) / 4);
        const Range rest = i == 0 ? Range{left.begin + take, left.end}
                                  : Range{left.begin, left.end - take};
        if (!unclaimed.compare_exchange_weak(left, rest, std::memory_order_acquire)) continue;
        // The job cannot change until this claim is counted, so its fields are safe to read.
        call_(body_, i == 0 ? Claim{left.begin, rest.begin, left.end, thread}
                            : Claim{rest.end, left.end, left.end, thread});
        done += take;
        left = unclaimed.load(std::memory_order_relaxed);
      }
    }
    if (done == 0) return;
    lookahead.Aim(upcoming_, thread, threads());
    unfinished_.fetch_sub(done, std::memory_order_release);
  }

  void Help(int thread) {
    for (Lookahead lookahead;; Work(thread, lookahead)) {
      while (!HasShare(thread) && lookahead.Advance()) continue;
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      for (int spins = 0; !HasShare(thread); ++spins) {
        Pause(spins);
        if (spins > kSpinsBeforeYield && std::chrono::steady_clock::now() > deadline) {
          Sleep(thread);
          break;
        }
      }
    }
  }

  void Sleep(int thread) {
    std::unique_lock<std::mutex> lock(mutex_);
    ++sleepers_;
    if (!HasShare(thread)) wake_.wait(lock);
    --sleepers_;
  }

  static void Pause(int spins) {
    if (spins > kSpinsBeforeYield) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  std::vector<Share> shares_;  // The caller's comes first.
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;

  alignas(64) std::atomic<bool> busy_{false};
  Lookahead callers_lookahead_;

  alignas(64) std::atomic<int64_t> unfinished_{0};
  void (*call_)(const void*, const Claim&) = nullptr;
  const void* body_ = nullptr;
  Schedule upcoming_;
};

}  // namespace slipstream
