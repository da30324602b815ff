"""Chooses the prompts of a data set that fit, and names whatever is left out of them."""

import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from slipstream_bench.load.client import Content, LoadMessage
from slipstream_bench.load.dataset_chats import as_text
from slipstream_bench.load.datasets import Dialogue, Exchange, listed
from slipstream_bench.load.workload import Workload
from slipstream_engine.errors import SetupError

_MARKER_TOKENS = 12  # What a chat template adds around a later turn and the answer before it.
_TOOL_TOKENS = 128  # What it adds to explain how tools are called.

Length = Callable[[Content], int]


class Chosen(NamedTuple):
    source: Dialogue
    turns: tuple[tuple[Content, int], ...]  # Each prompt, and the length of its answer.
    shortened: int  # Answers that a limit made shorter than the data set's.
    # The chat route gets these, where the first prompt is only their text.
    request: tuple[LoadMessage, ...]


def select(
    dialogues: Sequence[Dialogue],
    workload: Workload,
    room: int | None,
    length: Length,
    rng: random.Random,
) -> tuple[list[Chosen], int, dict[str, str]]:
    """Returns the chats that fit in `room` tokens, the number skipped, and the doubts."""
    chats, long, doubts = list[Chosen](), 0, {}
    too_long = f"too long for {_limits_text(workload, room)}"
    for dialogue in filter(lambda x: x.exchanges, rng.sample(dialogues, len(dialogues))):
        if (chat := _fitted(dialogue, workload, room, length)).turns:
            chats.append(chat)
        else:
            long += 1
        if len(chats) == workload.num_prompts:
            break
    if not chats:
        raise SetupError(f"every prompt in {workload.dataset} is {too_long}")
    if workload.api == "chat" and any(isinstance(x.turns[0][0], list) for x in chats):
        raise SetupError(f"{workload.dataset} holds token ids, so leave out --api chat")
    if empty := [number for number, x in enumerate(dialogues, 1) if not x.exchanges]:
        doubts["skipped records"] = (
            f"{len(empty)} of the data set's {len(dialogues)} records were skipped, since they "
            f"have no prompt to generate from; the first is record {empty[0]}"
        )
    if long:
        doubts["skipped prompts"] = (
            f"{long} of the {long + len(chats)} prompts that were drawn from the data set were "
            f"skipped: they are {too_long}"
        )
    return chats, len(empty) + long, doubts | dict(_doubts(chats, workload))


def _doubts(chats: Sequence[Chosen], workload: Workload) -> Iterator[tuple[str, str]]:
    def among(count: int) -> str:
        return f"{count} of {len(chats)} chats"

    if len(chats) < workload.num_prompts:
        count = workload.num_prompts
        yield (
            "repeated prompts",
            f"the {count} prompts repeat the data set's {len(chats)} usable ones",
        )
    if few := sum(len(chat.turns) < workload.turns for chat in chats):
        yield "fewer turns", f"{among(few)} have under {workload.turns} usable turns"
    played = [x.source for x in chats if not _is_sent_whole(x.source, workload)]
    if longer := [len(x.exchanges) for x in played if len(x.exchanges) > workload.turns]:
        yield (
            "later turns",
            f"{among(len(longer))} were cut after turn {workload.turns}; "
            f"--turns {max(longer)} sends every turn",
        )
    if strays := sum(bool(x.strays) for x in played):
        yield (
            "skipped messages",
            f"{among(strays)} have messages that are neither a question nor its answer, such as "
            "tool calls, their results or a later system message. Those were not sent",
        )
    if workload.api != "chat" and (logged := sum(bool(x.request) for x in chats)):
        yield (
            "chats as text",
            f"{among(logged)} were sent as plain text, with any tools written into it; "
            "--api chat sends their messages and tools as they are",
        )
    if losing := [x.source.left_out for x in chats if x.source.left_out]:
        yield (
            "unsent fields",
            f"{len(losing)} of {len(chats)} records have fields that were not sent: "
            f"{listed(set().union(*losing))}",
        )
    if shortened := sum(chat.shortened for chat in chats):
        yield (
            "shortened answers",
            f"{shortened} answers were asked to be shorter than the data set's, to fit the limits",
        )


def _is_sent_whole(dialogue: Dialogue, workload: Workload) -> bool:
    """A logged request is sent with its history, unless the user asks for it turn by turn."""
    return bool(dialogue.request) and (workload.turns == 1 or len(dialogue.exchanges) == 1)


def _limits_text(workload: Workload, room: int | None) -> str:
    limits = {
        "--max-input-len {}": workload.max_input_len,
        "--max-total-len {}": workload.max_total_len,
        "the {} tokens that the context has for a prompt and its answer": room,
    }
    return " or ".join(words.format(x) for words, x in limits.items() if x is not None)


def _fitted(dialogue: Dialogue, workload: Workload, room: int | None, length: Length) -> Chosen:
    """Keeps as many turns as fit."""
    exchanges, request = list(dialogue.exchanges[: workload.turns]), tuple[LoadMessage, ...]()
    if _is_sent_whole(dialogue, workload):
        exchanges, request = [dialogue.exchanges[-1]], dialogue.request
    elif dialogue.tools:
        request = (LoadMessage("user", exchanges[0].prompt),)
    if request:
        exchanges[0] = Exchange(as_text(request, dialogue.tools), exchanges[0].answer)
    if room is not None and workload.api == "chat":
        room -= _MARKER_TOKENS * (len(request) // 2) + _TOOL_TOKENS * bool(dialogue.tools)
    turns, shortened, used = list[tuple[Content, int]](), 0, length(dialogue.system)
    for prompt, answer in exchanges:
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
    return Chosen(dialogue, tuple(turns), shortened, request)
