"""Rearranges a chat's turns, for a template that refuses them or leaves some out."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from slipstream_server.text.templates.chat_template import MessageDict
from slipstream_server.text.tools.output_spec import END_THINK

Turns = Sequence[MessageDict]


def join_neighbours(messages: Turns) -> Iterator[MessageDict]:
    """Joins the turns of one role that follow one another. Calls and results end such a run."""
    run: list[MessageDict] = []
    for message, following in itertools.pairwise([*messages, {"role": None, "content": ""}]):
        run.append(message)
        role = message["role"]
        # Templates drop all of an answer that comes before the end of its thinking.
        would_drop = role == "assistant" and END_THINK in following["content"]
        if role != following["role"] or role == "tool" or "tool_calls" in message or would_drop:
            joined = {key: value for turn in run for key, value in turn.items()}
            for key in joined.keys() & {"content", "reasoning_content"}:
                joined[key] = "\n\n".join(filter(None, (turn.get(key) for turn in run)))
            yield joined
            run = []


def fold_later_systems(messages: Turns) -> Iterator[MessageDict]:
    return join_neighbours([*messages[:1], *map(_system_as_user, messages[1:])])


def fold_systems(messages: Turns) -> Iterator[MessageDict]:
    return join_neighbours(list(map(_system_as_user, messages)))


def alternate(messages: Turns) -> Iterator[MessageDict]:
    """Adds an empty turn where the user or the assistant has missed one.

    Mistral's templates count neither calls nor results, so they miss an answer before a user who
    follows a result. Joining those two instead would pass the user's words off as the tool's.
    """
    due = "user"
    for message in messages:
        if (role := message["role"]) in ("user", "assistant"):
            if role != due:
                yield {"role": due, "content": ""}
            due = "assistant" if role == "user" or "tool_calls" in message else "user"
        yield message


def drop_empty_turns(messages: Turns) -> Iterator[MessageDict]:
    """Keeps the first and the last, since they say who begins and whose turn is next."""
    kept = [
        x
        for at, x in enumerate(messages)
        if x["content"] or x["role"] == "tool" or "tool_calls" in x or at in (0, len(messages) - 1)
    ]
    return join_neighbours(kept)


def _system_as_user(message: MessageDict) -> MessageDict:
    return {**message, "role": "user"} if message["role"] == "system" else message


# Each is applied to the result of the one before, so the mildest comes first.
REARRANGEMENTS: dict[str, Callable[[Turns], Iterator[MessageDict]]] = {
    "as they are": iter,
    "joining turns of one role": join_neighbours,
    "giving later system messages to the user": fold_later_systems,
    "adding an empty turn where one is missing": alternate,
    "giving system messages to the user": fold_systems,
    "dropping empty turns": drop_empty_turns,
}
