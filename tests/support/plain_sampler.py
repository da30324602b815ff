"""What the sampler must do, by sorting and plain arithmetic."""

import numpy as np


def distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp((logits[order] - logits.max()) / temperature)
    before = np.cumsum(weights) - weights
    kept = (before < top_p * weights.sum()) | (before == 0)
    kept &= weights >= min_p
    found = np.zeros(len(logits))
    found[order[kept]] = weights[kept] / weights[kept].sum()
    return found
