// Chooses each row's experts. XLA's softmax would round differently from one batch to the next.
#pragma once

#include <cmath>

#include "simd.h"

namespace slipstream {

// Writes the k best of logits[experts] to choices[k], from the best down, and their weights[k].
// The choices are experts even if a logit is NaN.
inline void TopKSoftmax(const float* logits, int experts, int k, bool renormalize,
                        int32_t* choices, float* weights) {
  for (int expert = 0; expert < experts; ++expert) {
    int at = std::min(expert, k);
    for (; at > 0 && logits[expert] > logits[choices[at - 1]]; --at) {
      if (at < k) choices[at] = choices[at - 1];
    }
    if (at < k) choices[at] = expert;
  }
  const float peak = logits[choices[0]];
  float total = 0;
  for (int i = 0; i < k; ++i) weights[i] = std::exp(logits[choices[i]] - peak);
  for (int i = 0; i < (renormalize ? k : experts); ++i) {
    total += renormalize ? weights[i] : std::exp(logits[i] - peak);
  }
  for (int i = 0; i < k; ++i) weights[i] /= total;
}

}  // namespace slipstream
