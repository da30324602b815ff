"""Turns a workload into its conversations."""

import itertools
import logging
import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from slipstream_bench.load.datasets import Dialogue, read_dataset
from slipstream_bench.load.workload import Workload
from slipstream_engine.checkpoints.locate import find_tokenizer
from slipstream_engine.errors import SetupError
from slipstream_server.text.tokenizer import load_tokenizer

log = logging.getLogger(__name__)

Content = list[int] | str

# Clear of the special tokens at either end of any vocabulary of 32,000 or more.
_TOKEN_IDS = range(1000, 30_000)
# After a space, each is one token in the usual vocabularies.
_WORDS = (  # noqa: SIM905
    "air back bird book city cold day door early eye face fire food game green hand head home "
    "house idea king land late life light line long man money moon music name new night old open "
    "paper part people place point power rain red river road room school sea ship side small snow "
    "song star stone story street table time town tree water week white wind word work world year"
).split()
_TAG_WORDS = 4
_CHARACTERS_PER_TOKEN = 4  # Of English, roughly.


class Turn(NamedTuple):
    content: Content
    output_len: int


class Conversation(NamedTuple):
    due: float  # Seconds from the start.
    system: Content  # What comes before the first turn, and may be empty.
    turns: tuple[Turn, ...]


def conversations(
    workload: Workload, vocab_size: int | None, *, as_text: bool = False
) -> list[Conversation]:
    """Random prompts are ids unless `as_text`, since decoding random ids and encoding them again
    changes their number. A data set's are always text."""
    words, shapes = random.Random(workload.seed), random.Random(workload.shape_seed)
    ids = _TOKEN_IDS if vocab_size is None or vocab_size >= _TOKEN_IDS.stop else range(vocab_size)

    def say(length: int) -> Content:
        if as_text or workload.dataset:
            return " ".join(words.choices(_WORDS, k=length))
        return words.choices(ids, k=length)

    count = workload.num_prompts
    prefixes = itertools.cycle([say(workload.prefix_len) for _ in range(workload.num_prefixes)])
    if workload.dataset:
        chats = _from_dataset(workload, shapes, say, prefixes)
    else:
        lengths = iter(_lengths(workload, count * workload.turns, shapes))
        chats = [
            (next(prefixes), tuple(Turn(say(a), b) for a, b in turns))
            for turns in (itertools.islice(lengths, workload.turns) for _ in range(count))
        ]
    rate = workload.request_rate
    waits = (shapes.expovariate(rate) if rate else 0.0 for _ in range(count - 1))
    times = itertools.accumulate(waits, initial=0.0)
    return [Conversation(due, *chat) for due, chat in zip(times, chats, strict=True)]


def encoder(tokenizer: str) -> Callable[[str], list[int]]:
    loaded = load_tokenizer(find_tokenizer(tokenizer))
    return lambda text: loaded.encode(text, add_special_tokens=False)


def _lengths(workload: Workload, count: int, rng: random.Random) -> list[tuple[int, int]]:
    def draw(mean: int, longest: int) -> list[int]:
        if workload.lengths == "lognormal":
            return _lognormal(count, mean, longest, rng)
        spread = mean // 2 if workload.lengths == "uniform" else 0
        return [rng.randint(mean - spread, mean + spread) for _ in range(count)]

    total = workload.max_total_len
    inputs = draw(workload.input_len, min(workload.max_input_len, total - 1))
    pairs = zip(inputs, draw(workload.output_len, workload.max_output_len), strict=True)
    if workload.lengths == "lognormal":
        return [(prompt, min(answer, total - prompt)) for prompt, answer in pairs]
    return list(pairs)


def _lognormal(count: int, mean: int, longest: int, rng: random.Random) -> list[int]:
    """With sigma 1, and scaled so that these very draws have that mean once they are clipped."""
    draws = np.array([rng.lognormvariate(0, 1) for _ in range(count)])  # [count]
    low, high = 0.0, longest / draws.min()
    for _ in range(60):
        middle = (low + high) / 2
        too_short = np.clip(np.rint(middle * draws), 1, longest).mean() < mean
        low, high = (middle, high) if too_short else (low, middle)
    return list(map(int, np.clip(np.rint(high * draws), 1, longest)))


def _from_dataset(
    workload: Workload,
    rng: random.Random,
    say: Callable[[int], Content],
    prefixes: "itertools.cycle[Content]",
) -> list[tuple[Content, tuple[Turn, ...]]]:
    path = Path(workload.dataset or "")
    dialogues, length = read_dataset(path), _measure(workload.tokenizer)
    usable, too_long = [], 0
    for dialogue in rng.sample(dialogues, len(dialogues)):
        if turns := _turns(dialogue, workload, length):
            usable.append((dialogue.system, turns))
        too_long += not turns
        if len(usable) == workload.num_prompts:
            break
    limits = f"{min(workload.max_input_len, workload.max_total_len - 1)} tokens"
    if not usable:
        raise SetupError(f"every prompt in {path} is longer than {limits}; see --max-input-len")
    if too_long:
        log.warning("%s: passed over %d prompts of more than %s", path, too_long, limits)
    if (most := max(len(turns) for _, turns in usable)) < workload.turns:
        log.warning(
            "%s: the longest usable chat has %d of the %d turns", path, most, workload.turns
        )
    if len(usable) < workload.num_prompts:
        log.warning("%s has %d usable prompts, so they are used again", path, len(usable))

    chats: list[tuple[Content, tuple[Turn, ...]]] = []
    while len(chats) < workload.num_prompts:
        # One tag for a whole pass: its prompts share what they did, and nothing with an earlier.
        tag = say(_TAG_WORDS)
        for system, (first, *rest) in usable[: workload.num_prompts - len(chats)]:
            if shared := "\n".join(str(part) for part in (next(prefixes), system) if part):
                chats.append((f"{tag}\n{shared}", (first, *rest)))
            else:
                chats.append(("", (first._replace(content=f"{tag}\n{first.content}"), *rest)))
    return chats


def _turns(
    dialogue: Dialogue, workload: Workload, length: Callable[[str], int]
) -> tuple[Turn, ...]:
    """As many as fit."""
    turns, context = [], length(dialogue.system)
    for prompt, answer in dialogue.exchanges[: workload.turns]:
        context += length(prompt)
        if context > workload.max_input_len or context >= workload.max_total_len:
            break
        output_len = workload.output_len
        if answer and workload.own_output_lens:
            own = answer if isinstance(answer, int) else max(1, length(answer))
            output_len = min(own, workload.max_output_len, workload.max_total_len - context)
        turns.append(Turn(prompt, output_len))
        context += output_len
    return tuple(turns)


def _measure(tokenizer: str | None) -> Callable[[str], int]:
    if tokenizer is None:
        return lambda text: math.ceil(len(text) / _CHARACTERS_PER_TOKEN)
    encode = encoder(tokenizer)
    return lambda text: len(encode(text))
