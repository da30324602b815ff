"""Turns a workload into its conversations."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from slipstream_bench.load.client import Content, LoadMessage, Tools
from slipstream_bench.load.datasets import Dialogue, read_dataset
from slipstream_bench.load.selection import Chosen, Length, select
from slipstream_bench.load.workload import Workload
from slipstream_engine.checkpoints.locate import find_tokenizer
from slipstream_engine.planning.lengths import lognormal_lengths
from slipstream_server.text.tokenizers.tokenizer import load_tokenizer

# These avoid the special tokens at either end of any vocabulary of 32,000 or more.
_TOKEN_IDS = range(1000, 30_000)
# After a space, each is one token in the usual vocabularies.
_WORDS = (  # noqa: SIM905
    "air back bird book city cold day door early eye face fire food game green hand head home "
    "house idea king land late life light line long man money moon music name new night old open "
    "paper part people place point power rain red river road room school sea ship side small snow "
    "song star stone story street table time town tree water week white wind word work world year"
).split()
_TAG_WORDS = 4
_LONGEST_TAG = f"{max(_WORDS, key=len)} " * _TAG_WORDS + "\n"
_CHARACTERS_PER_TOKEN = 4  # A rough figure for English.


class Turn(NamedTuple):
    content: Content
    output_len: int


class Conversation(NamedTuple):
    due: float  # Seconds from the start.
    system: Content  # What comes before the first turn, and may be empty.
    turns: tuple[Turn, ...]
    # The chat route gets these in place of the first turn's content, which is their text.
    request: tuple[LoadMessage, ...] = ()
    tools: Tools = ()
    adapter: str | None = None


class Prompts(NamedTuple):
    chats: list[Conversation]
    skipped: int  # The data set's prompts that were empty or too long.
    doubts: dict[str, str]


def make_prompts(
    workload: Workload,
    vocab_size: int | None,
    *,
    room: int | None = None,
    as_text: bool = False,
    dialogues: Sequence[Dialogue] = (),
) -> Prompts:
    """Random prompts are ids unless `as_text`, since decoding random ids and encoding them again
    changes their number. A data set's prompts have at most `room` tokens, and `dialogues` saves
    reading it again."""
    words, shapes = random.Random(workload.seed), random.Random(workload.shape_seed)
    ids, skipped, doubts = plain_ids(vocab_size), 0, dict[str, str]()

    def say(length: int) -> Content:
        if as_text or workload.dataset:
            return " ".join(words.choices(_WORDS, k=length))
        return words.choices(ids, k=length)

    count = workload.num_prompts
    prefixes = itertools.cycle([say(workload.prefix_len) for _ in range(workload.num_prefixes)])
    if workload.dataset:
        length = _measure(workload.tokenizer)
        if room is not None:
            room = max(0, room - workload.prefix_len - length(_LONGEST_TAG))
        dialogues = dialogues or read_dataset(Path(workload.dataset))
        usable, skipped, doubts = select(dialogues, workload, room, length, shapes)
        # Each pass has one random tag. Its prompts then share prefixes as they do in the data set,
        # but share none with an earlier pass or run.
        tags = (str(say(_TAG_WORDS)) for _ in itertools.count())
        passes = itertools.islice(((chat, tag) for tag in tags for chat in usable), count)
        chats = [_tagged(chat, tag, str(next(prefixes)), ids) for chat, tag in passes]
    else:
        lengths = iter(_lengths(workload, count * workload.turns, shapes))
        chats = [
            Conversation(0, next(prefixes), tuple(Turn(say(a), b) for a, b in turns))
            for turns in (itertools.islice(lengths, workload.turns) for _ in range(count))
        ]
    rate = workload.request_rate
    waits = (shapes.expovariate(rate) if rate else 0.0 for _ in range(count - 1))
    times = itertools.accumulate(waits, initial=0.0)
    timed = [chat._replace(due=due) for due, chat in zip(times, chats, strict=True)]
    if names := workload.lora_modules:  # These draws come last, so that they change no other.
        timed = [chat._replace(adapter=shapes.choice(names)) for chat in timed]
    return Prompts(timed, skipped, doubts)


def plain_ids(vocab_size: int | None) -> range:
    return _TOKEN_IDS if vocab_size is None or vocab_size >= _TOKEN_IDS.stop else range(vocab_size)


def encoder(tokenizer: str) -> Callable[[str], list[int]]:
    loaded = load_tokenizer(find_tokenizer(tokenizer))
    return lambda text: loaded.encode(text, add_special_tokens=False)


def _lengths(workload: Workload, count: int, rng: random.Random) -> list[tuple[int, int]]:
    def draw(mean: int, longest: int) -> list[int]:
        if workload.lengths == "lognormal":
            return lognormal_lengths(count, mean, longest, rng)
        spread = mean // 2 if workload.lengths == "uniform" else 0
        return [rng.randint(mean - spread, mean + spread) for _ in range(count)]

    longest_input, longest_output, total = workload.random_limits
    inputs = draw(workload.input_len, min(longest_input, total - 1))
    pairs = zip(inputs, draw(workload.output_len, longest_output), strict=True)
    if workload.lengths == "lognormal":
        return [(prompt, min(answer, total - prompt)) for prompt, answer in pairs]
    return list(pairs)


def _tagged(chat: Chosen, tag: str, prefix: str, ids: range) -> Conversation:
    """Puts the tag and the shared prefix before a chat, as ids if that is how it is written."""
    (first, *rest), request = itertools.starmap(Turn, chat.turns), chat.request
    system: Content = "\n".join(filter(None, (prefix, chat.source.system)))
    if isinstance(first.content, list):
        shared = random.Random(prefix).choices(ids, k=len(prefix.split()))
        system = random.Random(tag).choices(ids, k=_TAG_WORDS) + shared
    elif system:
        system = f"{tag}\n{system}"
    else:
        first = first._replace(content=f"{tag}\n{first.content}")
        request = (*(x._replace(content=f"{tag}\n{x.content}") for x in request[:1]), *request[1:])
    return Conversation(0, system, (first, *rest), request, chat.source.tools)


def _measure(tokenizer: str | None) -> Length:
    encode = encoder(tokenizer) if tokenizer else None

    def length(content: Content) -> int:
        if not isinstance(content, str):
            return len(content)
        return len(encode(content)) if encode else math.ceil(len(content) / _CHARACTERS_PER_TOKEN)

    return length
