// The threads that the kernels share.
//
// A decode step is some 160 calls of tens of microseconds each, too short to wake a sleeping
// thread for, so helpers spin between calls. They also share their cores with the front end.
// OpenMP would hold every call until each helper had been scheduled; here the caller waits only
// for work that a helper has really taken.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>

namespace slipstream {

class ThreadPool {
 public:
  explicit ThreadPool(int threads) : threads_(threads) {
    for (int i = 1; i < threads; ++i) std::thread([this] { Help(); }).detach();
  }

  // Calls body(begin, end) on ranges that together cover [0, count) once.
  template <typename Body>
  void For(int64_t count, const Body& body) {
    // With several CPU devices, the cores are already taken by the other shards' calls.
    if (count <= 1 || threads_ == 1 || busy_.exchange(true, std::memory_order_acquire)) {
      return body(0, count);
    }
    body_ = &body;
    call_ = [](const void* erased, int64_t begin, int64_t end) {
      (*static_cast<const Body*>(erased))(begin, end);
    };
    count_ = count;
    unfinished_.store(count, std::memory_order_relaxed);
    unclaimed_.store(count);
    if (sleepers_.load() > 0) {
      std::lock_guard<std::mutex> lock(mutex_);
      wake_.notify_all();
    }
    Work();
    for (int spins = 0; unfinished_.load(std::memory_order_acquire) > 0; ++spins) Pause(spins);
    busy_.store(false, std::memory_order_release);
  }

 private:
  static constexpr int kSpinsBeforeYield = 256;
  static constexpr std::chrono::microseconds kSpinTime{1000};

  // Claims shrink as the work runs out: long runs suit the prefetcher, short ones end together.
  void Work() {
    int64_t left = unclaimed_.load(std::memory_order_relaxed);
    while (left > 0) {
      const int64_t take = std::max<int64_t>(1, left / (2 * threads_));
      if (!unclaimed_.compare_exchange_weak(left, left - take, std::memory_order_acquire)) continue;
      // The job cannot change until this claim is finished, so its fields are safe to read.
      call_(body_, count_ - left, count_ - left + take);
      unfinished_.fetch_sub(take, std::memory_order_release);
      left = unclaimed_.load(std::memory_order_relaxed);
    }
  }

  void Help() {
    for (;;) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      for (int spins = 0; unclaimed_.load(std::memory_order_relaxed) == 0; ++spins) {
        Pause(spins);
        if (spins > kSpinsBeforeYield && std::chrono::steady_clock::now() > deadline) {
          Sleep();
          break;
        }
      }
      Work();
    }
  }

  void Sleep() {
    std::unique_lock<std::mutex> lock(mutex_);
    ++sleepers_;
    if (unclaimed_.load() == 0) wake_.wait(lock);
    --sleepers_;
  }

  static void Pause(int spins) {
    if (spins > kSpinsBeforeYield) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  const int threads_;
  std::atomic<bool> busy_{false};
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;

  alignas(64) std::atomic<int64_t> unclaimed_{0};
  std::atomic<int64_t> unfinished_{0};
  void (*call_)(const void*, int64_t, int64_t) = nullptr;
  const void* body_ = nullptr;
  int64_t count_ = 0;
};

}  // namespace slipstream
