"""The lengths of prompts and answers in chats, for plans and benchmarks alike."""

import random

import numpy as np


def lognormal_lengths(count: int, mean: int, longest: int, rng: random.Random) -> list[int]:
    """With sigma 1, and scaled so that these very draws have that mean once they are clipped."""
    draws = np.array([rng.lognormvariate(0, 1) for _ in range(count)])  # [count]
    low, high = 0.0, longest / draws.min()
    for _ in range(60):
        middle = (low + high) / 2
        too_short = np.clip(np.rint(middle * draws), 1, longest).mean() < mean
        low, high = (middle, high) if too_short else (low, middle)
    return list(map(int, np.clip(np.rint(high * draws), 1, longest)))
