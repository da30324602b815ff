"""Chooses the prompts of a data set that fit, and counts those that do not."""

import random
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from slipstream_bench.load.datasets import Dialogue, read_dataset
from slipstream_bench.load.workload import Workload
from slipstream_engine.errors import SetupError

_MARKER_TOKENS = 12  # What a chat template adds around a later turn and the answer before it.


class Chosen(NamedTuple):
    system: str
    turns: tuple[tuple[str, int], ...]  # Each prompt, and the length of its answer.
    shortened: int  # Answers that a limit made shorter than the data set's.


def select(
    workload: Workload, room: int | None, length: Callable[[str], int], rng: random.Random
) -> tuple[list[Chosen], int, dict[str, str]]:
    """Returns the chats that fit in `room` tokens, the number skipped, and the doubts."""
    path = Path(workload.dataset or "")
    dialogues, chats, skipped = read_dataset(path), list[Chosen](), Counter[str]()
    too_long = f"too long for {_limits_text(workload, room)}"
    for dialogue in rng.sample(dialogues, len(dialogues)):
        if (chat := _fitted(dialogue, workload, room, length)).turns:
            chats.append(chat)
        else:
            skipped[too_long if dialogue.exchanges else "empty"] += 1
        if len(chats) == workload.num_prompts:
            break
    if not chats:
        raise SetupError(f"every prompt in {path} is {too_long}")
    doubts = {}
    if skipped:
        causes = ", and ".join(f"{count} {cause}" for cause, count in skipped.items())
        doubts["skipped prompts"] = (
            f"{skipped.total()} of the {skipped.total() + len(chats)} prompts that were drawn "
            f"from the data set were skipped: {causes}"
        )
    if len(chats) < workload.num_prompts:
        doubts["repeated prompts"] = (
            f"the {workload.num_prompts} prompts repeat the data set's {len(chats)} usable ones"
        )
    if few := sum(len(chat.turns) < workload.turns for chat in chats):
        doubts["fewer turns"] = (
            f"{few} of {len(chats)} chats have under {workload.turns} usable turns"
        )
    if shortened := sum(chat.shortened for chat in chats):
        doubts["shortened answers"] = (
            f"{shortened} answers were asked to be shorter than the data set's, to fit the limits"
        )
    return chats, skipped.total(), doubts


def _limits_text(workload: Workload, room: int | None) -> str:
    limits = {
        "--max-input-len {}": workload.max_input_len,
        "--max-total-len {}": workload.max_total_len,
        "the {} tokens that the context has for a prompt and its answer": room,
    }
    return " or ".join(words.format(x) for words, x in limits.items() if x is not None)


def _fitted(
    dialogue: Dialogue, workload: Workload, room: int | None, length: Callable[[str], int]
) -> Chosen:
    """Keeps as many turns as fit."""
    turns, shortened, used = list[tuple[str, int]](), 0, length(dialogue.system)
    for prompt, answer in dialogue.exchanges[: workload.turns]:
        used += length(prompt)
        free = (workload.max_total_len or sys.maxsize) - used
        if room is not None:
            free = min(free, room - used - _MARKER_TOKENS * len(turns))
        wanted = output_len = workload.output_len
        if answer and workload.own_output_lens:
            wanted = answer if isinstance(answer, int) else max(1, length(answer))
            output_len = min(wanted, workload.max_output_len or wanted, free)
        if used > (workload.max_input_len or used) or not 1 <= output_len <= free:
            break
        turns.append((prompt, output_len))
        shortened += output_len < wanted
        used += output_len
    return Chosen(dialogue.system, tuple(turns), shortened)
