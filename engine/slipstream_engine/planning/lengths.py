"""The lengths of prompts and answers in chats, for plans and benchmarks alike."""

import random
from typing import NamedTuple

import numpy as np


class Lengths(NamedTuple):
    """The lengths of one request, in tokens."""

    prompt: int
    output: int
    cached: int = 0  # The prefix cache holds this much of the prompt,
    shared: int = 0  # and other sequences hold this much of that in the same pages.


class ChatLengths(NamedTuple):
    """A lognormal distribution of lengths, in tokens."""

    input_len: int  # These two are means.
    output_len: int
    longest: int  # The limit for a prompt, and for an answer.


# Layouts are compared on these, which are ShareGPT's with Llama-3's tokenizer.
CHAT = ChatLengths(121, 233, 1024)
_CHAT_REQUESTS = 400


def chat_lengths(context: int) -> list[Lengths]:
    """Draws requests from CHAT, and cuts each prompt and each answer to half the context."""
    rng, half = random.Random(0), max(1, context // 2)
    prompts, outputs = (
        [min(x, half) for x in lognormal_lengths(_CHAT_REQUESTS, mean, CHAT.longest, rng)]
        for mean in (CHAT.input_len, CHAT.output_len)
    )
    return list(map(Lengths, prompts, outputs))


def lognormal_lengths(count: int, mean: int, longest: int, rng: random.Random) -> list[int]:
    """Draws lengths with sigma 1, scaled so that this sample has exactly that mean once clipped."""
    draws = np.array([rng.lognormvariate(0, 1) for _ in range(count)])  # [count]
    low, high = 0.0, longest / draws.min()
    for _ in range(60):
        middle = (low + high) / 2
        too_short = np.clip(np.rint(middle * draws), 1, longest).mean() < mean
        low, high = (middle, high) if too_short else (low, middle)
    return list(map(int, np.clip(np.rint(high * draws), 1, longest)))
