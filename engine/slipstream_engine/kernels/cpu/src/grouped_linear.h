// The grouped matmul: each row times the matrices of the experts that it chose.
//
// A pair is a row and one of its choices. The pairs are sorted by expert, and the tasks of all
// chosen experts form one list. A row's results are summed in the order of its choices.
#pragma once

#include <numeric>
#include <vector>

#include "linear.h"

namespace slipstream {

struct Routing {
  const int32_t* choices;  // [rows, k]; one that is no expert here is passed over
  const float* weights;    // [rows, k] to sum a row's results with, or null to keep them apart
  int64_t rows, k, experts;
  bool shared_input;  // The input is [rows, inputs], and not [rows, k, inputs].
};

// A counting sort of the pairs.
struct SortedPairs {
  std::vector<int32_t> ends;    // [experts] where each one's pairs end
  std::vector<int32_t> pairs;   // In the experts' order.
  std::vector<int32_t> places;  // [rows * k] each pair's index in `pairs`, or -1
  int64_t live_rows;            // No later row has a pair.

  explicit SortedPairs(const Routing& r) : ends(r.experts + 1), places(r.rows * r.k, -1) {
    const auto is_held = [&](int64_t pair) { return uint32_t(r.choices[pair]) < r.experts; };
    int64_t end = 0;
    for (int64_t pair = 0; pair < r.rows * r.k; ++pair) {
      if (is_held(pair)) ++ends[r.choices[pair] + 1], end = pair + 1;
    }
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    pairs.resize(ends.back());
    for (int64_t pair = 0; pair < end; ++pair) {
      if (is_held(pair)) pairs[places[pair] = ends[r.choices[pair]]++] = pair;
    }
    live_rows = CeilDiv(end, r.k);
  }
};

// Adds a row's weighted results[pairs, outputs] to out[outputs].
NOINLINE inline void AddResults(const float* results, const int32_t* places, const float* weights,
                                int64_t k, int64_t outputs, float* out) {
  for (int64_t j = 0; j < k; ++j) {
    if (places[j] < 0) continue;
    const float* result = results + places[j] * outputs;
    NO_UNROLL for (int64_t c = 0; c < outputs; c += kLanes) {
      const int lanes = std::min<int64_t>(kLanes, outputs - c);
      const Floats sum = LoadFirst(out + c, lanes) + LoadFirst(result + c, lanes) * weights[j];
      StoreFirst(out + c, sum, lanes);
    }
  }
}

template <typename Dot>
void RunGrouped(const LinearArgs& args, const Routing& routing, ThreadPool& pool) {
  const SortedPairs sorted(routing);
  const int64_t k = routing.k;
  if (routing.weights && !args.residual) std::fill_n(args.out, routing.rows * args.outputs, 0.0f);
  if (sorted.pairs.empty()) return;

  thread_local Scratch<float> results;
  LinearArgs of_pairs = args;
  of_pairs.rows = sorted.pairs.size();
  of_pairs.residual = false;
  if (routing.weights) {
    of_pairs.out = results.Get(of_pairs.rows * args.outputs);
  } else {
    of_pairs.out_rows = sorted.pairs.data();
  }
  const Linear<Dot> linear(of_pairs);
  pool.For(sorted.live_rows, [&](const Claim& claim) {
    for (int64_t row = claim.begin; row < claim.end; ++row) {
      for (int64_t pair = row * k, prepared = -1; pair < (row + 1) * k; ++pair) {
        const int64_t place = sorted.places[pair];
        if (place < 0) continue;
        if (routing.shared_input && prepared >= 0) {
          linear.rows().Copy(prepared, place);
        } else {
          linear.rows().Prepare(of_pairs, routing.shared_input ? row : pair, prepared = place);
        }
      }
    }
  });

  std::vector<Panel> panels;
  for (int64_t expert = 0, begin = 0; expert < routing.experts; begin = sorted.ends[expert++]) {
    linear.AddPanels(expert, begin, sorted.ends[expert], panels);
  }
  // Which experts run is new in every step, so the matmul before this one cannot prefetch them.
  const Schedule upcoming = PredictNext({static_cast<const char*>(args.weights)});
  linear.Multiply(pool, panels, upcoming);
  if (!routing.weights) return;

  const auto add = [&](const Claim& claim) {
    for (int64_t row = claim.begin; row < claim.end; ++row) {
      AddResults(of_pairs.out, &sorted.places[row * k], routing.weights + row * k, k, args.outputs,
                 args.out + row * args.outputs);
    }
  };
  pool.For(sorted.live_rows, add, upcoming);
}

}  // namespace slipstream
