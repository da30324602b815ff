// Prints this processor's best bytes read, float operations and int8 operations in a second.
// Usage: probe THREADS

#include <immintrin.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__AVX512BW__)
#define VECTOR(name) _mm512_##name
using Ints = __m512i;
using Floats = __m512;
#else
#define VECTOR(name) _mm256_##name
using Ints = __m256i;
using Floats = __m256;
#endif

// The compiler must take the value as used and as changed, so it can neither drop nor hoist work.
#define KEEP(value) asm volatile("" : "+v"(value))
#define UNROLL _Pragma("GCC unroll 16")

constexpr size_t kBytes = size_t{1} << 30;  // Far more than any cache holds.
constexpr int kChains = 10;                 // Enough to hide an instruction's latency.
constexpr int kStreams = 4;                 // One alone does not fill the prefetchers.
constexpr long kTurns = 10'000'000;

template <typename Work>
double BestSeconds(int threads, Work work) {
  double best = 1e9;
  for (int attempt = 0; attempt < 7; ++attempt) {
    auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> running;
    for (int index = 0; index < threads; ++index) running.emplace_back(work, index);
    for (auto& thread : running) thread.join();
    std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::min(best, taken.count());
  }
  return best;
}

void MultiplyFloats(int) {
  Floats sums[kChains] = {}, factor = VECTOR(set1_ps)(1);
  for (long turn = 0; turn < kTurns; ++turn) {
    UNROLL for (auto& sum : sums) {
      sum = VECTOR(fmadd_ps)(factor, factor, sum);
      KEEP(sum);
    }
  }
}

void MultiplyBytes(int) {
  Ints sums[kChains] = {}, factor = VECTOR(set1_epi16)(1);
  for (long turn = 0; turn < kTurns; ++turn) {
    UNROLL for (auto& sum : sums) {
      KEEP(factor);
#if defined(__AVX512VNNI__)
      sum = VECTOR(dpbusd_epi32)(sum, factor, factor);
#else
      Ints pairs = VECTOR(maddubs_epi16)(factor, factor);
      sum = VECTOR(add_epi32)(sum, VECTOR(madd_epi16)(pairs, factor));
#endif
      KEEP(sum);
    }
  }
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  const std::vector<Ints> memory(kBytes / sizeof(Ints), VECTOR(set1_epi16)(1));
  const size_t length = memory.size() / threads / kStreams;
  auto read = [&](int index) {
    Ints sum = {};
    for (size_t at = 0; at < length; ++at) {
      UNROLL for (int stream = 0; stream < kStreams; ++stream) {
        sum ^= memory[(index * kStreams + stream) * length + at];
      }
    }
    KEEP(sum);
  };
  const double operations = 2.0 * threads * kTurns * kChains * sizeof(Ints);
  std::printf("%g %g %g\n", kBytes / BestSeconds(threads, read),
              operations / sizeof(float) / BestSeconds(threads, MultiplyFloats),
              operations / BestSeconds(threads, MultiplyBytes));
}
