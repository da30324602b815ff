"""Prevents forged chat turns: a control marker that a client's text spells out stays plain text.

A template may trim, edit and join its inputs, so harmless texts can combine into a marker. We
therefore put a label after each bracket in a client's text, and the label survives the template.
In the prompt, a marker with a label inside it came from the client, and gets a mark that keeps it
text. The other labels are removed, so any other chat renders exactly as it does in transformers.

With ^ for the label and ~ for the mark:

    the client's text    a <b> c <|end|>
    labelled             a <^b> c <^|end|>
    rendered             <|user|>a <^b> c <^|end|><|end|>
    finished             <|user|>a <b> c <~|end|><|end|>
"""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any

from slipstream_server.errors import InvalidRequest
from slipstream_server.text.templates.chat_template import ChatTemplate, MessageDict
from slipstream_server.text.templates.jinja_dialect import LABEL
from slipstream_server.text.templates.template_markers import TAG, find_markers, is_inside_an_answer
from slipstream_server.text.tokenizers.base import Tokenizer
from slipstream_server.text.tokenizers.special_tokens import PLAIN_MARK
from slipstream_server.text.tools.output_spec import END_THINK, THINK
from slipstream_server.text.tools.types import Tool

# The tokenizer drops `PLAIN_MARK`. So this character, which stays, breaks up a marker that is plain
# text, or that the tokenizer would still merge into its token.
_ZERO_WIDTH_SPACE = "\u200b"
_BRACKETS = "<["
_MAX_BRACKETS = 2**20  # In one chat. Each costs a label, and no context holds so many.
_NOTHING = "(?!)"


class MarkerGuard:
    """Pass the template's inputs through `label`, and its output through `finish`.

    Building a guard renders the template several times, so cache it.
    """

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, *, with_tools: bool) -> None:
        source = f"{template.source or ''}\n{template.tool_source or ''}"
        ids = {text: token for token, text in tokenizer.added_spellings.items() if text.strip()[1:]}
        special = {text for text, token in ids.items() if tokenizer.is_special(token)}
        # Many models leave their turns' and tools' markers without the flag "special".
        tokens = special | {text for text in ids if text in source}
        found = find_markers(template, tokens, with_tools=with_tools)
        ends = {text for text, token in ids.items() if token in tokenizer.stop_ids}
        turns = found.turns | ends

        # Each set of guarded markers includes the one before. The first two leave out `<think>`.
        in_system = turns | {text for text in special if not is_inside_an_answer(text)}
        in_answer = in_system | found.results
        in_call = in_answer | found.calls
        in_user = in_call | tokens
        markers = in_user | found.tools
        # A template may look for its own tags in a text, and must still find the unguarded ones.
        known = markers | set(TAG.findall(source))
        self._system, self._answer, self._call, self._user, self._tool = (
            _Labeller(guarded, known, turns)
            for guarded in (in_system, in_answer, in_call, in_user, markers)
        )

        def stays_text(text: str) -> bool:
            marked = text[0] + PLAIN_MARK + text[1:]
            return ids[text] not in tokenizer.encode(marked, add_special_tokens=False)

        splittable = set(filter(stays_text, markers & ids.keys()))
        self._finders = {
            PLAIN_MARK: _labelled_starts(splittable, turns),
            _ZERO_WIDTH_SPACE: _labelled_starts(markers - splittable, turns),
        }
        self._turn_ids = {text: ids[text] for text in turns if text in ids}

    def label(
        self, messages: Sequence[MessageDict], tools: Sequence[Tool], variables: Mapping[str, Any]
    ) -> tuple[list[MessageDict], list[Tool], dict[str, Any]]:
        """Calls' arguments must have been parsed, since JSON can spell a marker in escapes."""
        brackets = 0

        def label(value: Any, labeller: _Labeller) -> Any:
            nonlocal brackets
            if isinstance(value, str):
                brackets += sum(map(value.count, labeller.brackets))
                if brackets > _MAX_BRACKETS:
                    message = f"the chat's texts have more than {_MAX_BRACKETS} opening brackets"
                    raise InvalidRequest(message, param="messages", code="limit_exceeded")
                return labeller(value)
            if isinstance(value, dict):
                return {label(key, labeller): label(x, labeller) for key, x in value.items()}
            if isinstance(value, list | tuple):
                return [label(each, labeller) for each in value]
            return value

        def label_part(role: str, key: str, value: Any) -> Any:
            if key == "tool_calls":
                return [{k: label_part(role, k, x) for k, x in call.items()} for call in value]
            if key == "function":
                return {name: label(each, self._call) for name, each in value.items()}
            if key in ("content", "reasoning_content") and role in ("system", "assistant"):
                return label(value, self._system if role == "system" else self._answer)
            return value if key in ("role", "type") else label(value, self._user)

        try:
            turns = [{key: label_part(m["role"], key, x) for key, x in m.items()} for m in messages]
            return (
                # The last turn may be one to continue, whose thinking the prompt has opened.
                [*map(_with_mentions_labelled, turns[:-1]), *turns[-1:]],
                [Tool(*label([x.name, x.description, x.parameters], self._tool)) for x in tools],
                {name: label(value, self._system) for name, value in variables.items()},
            )
        except RecursionError:  # Only a Python caller can pass a value that holds itself.
            raise InvalidRequest("a chat may hold only what JSON can: it is too deep") from None

    def finish(self, prompt: str) -> str:
        # A PLAIN_MARK from the client would hide a marker from us, and the tokenizer would drop it.
        prompt = prompt.replace(PLAIN_MARK, "\ufffd")
        if LABEL in prompt:
            for mark, finder in self._finders.items():
                prompt = finder.sub(mark, prompt)
        return prompt.replace(LABEL, "")

    def check(self, prompt: str, ids: Sequence[int]) -> None:
        """A tokenizer that normalizes can make a marker of other characters, such as wide ones."""
        for text, token in self._turn_ids.items():
            if ids.count(token) > prompt.count(text):
                raise InvalidRequest(
                    f"the chat holds text that this model's tokenizer reads as the marker {text}",
                    param="messages",
                )


class _Labeller:
    """Labels a text wherever one of the `guarded` markers could be formed from it."""

    def __init__(self, guarded: Set[str], known: Set[str], turns: Set[str]) -> None:
        self.brackets = [x for x in _BRACKETS if any(text[0] == x for text in guarded)]
        allowed = dict(_branches(known - guarded))
        self._starts: dict[str, re.Pattern[str]] = {}  # By the first character.
        for first, rest in _branches(guarded):
            is_not_allowed = f"|(?!{allowed.get(first, _NOTHING)})" * (first in self.brackets)
            self._starts[first] = re.compile(f"{re.escape(first)}(?:(?={rest}){is_not_allowed})")
        # A template may itself put the brackets around a name or a key. So a text is labelled at
        # its start if it is the core of a turn's marker (`end`), or begins as its rest (`end|>`).
        tags = [text for text in turns if text[0] in _BRACKETS]
        rests = {re.escape(text[at:]) for text in tags for at in (1, 2) if text[at + 1 :]}
        cores = {text[at:-end] for text in tags for at in (1, 2) for end in (1, 2)} - {""}
        endings = [*rests, *(rf"{re.escape(core)}\s*\Z" for core in cores)]
        self._rests = re.compile(rf"\s*+(?={'|'.join(endings) or _NOTHING})")

    def __call__(self, text: str) -> str:
        text = text.replace(LABEL, "\ufffd")
        for first, start in self._starts.items():
            if first in text:
                text = start.sub(first.replace("\\", r"\\") + LABEL, text)
        if indent := self._rests.match(text):
            return f"{indent[0]}{LABEL}{text[indent.end() :]}"
        return text


def _with_mentions_labelled(message: MessageDict) -> MessageDict:
    """Templates drop all of an answer before its last `</think>`, even if that ends no thinking."""
    if message["role"] != "assistant" or END_THINK not in message["content"]:
        return message
    before, end, after = message["content"].partition(END_THINK)
    opening = before.replace(LABEL, "")
    # If the prompt opened the thinking, only a line break beside the tag shows what it is.
    is_unopened = THINK not in opening and "\n" in (opening[-1:] or "\n", after[:1] or "\n")
    has_thought = not message.get("reasoning_content") and is_unopened
    mention = END_THINK[0] + LABEL + END_THINK[1:]
    end = end if has_thought or opening.lstrip().startswith(THINK) else mention
    return {**message, "content": before + end + after.replace(END_THINK, mention)}


def _labelled_starts(markers: Collection[str], turns: Collection[str]) -> re.Pattern[str]:
    """Matches a label that follows a marker's first character, or a turn marker's second."""
    gap = f"(?:{LABEL})*"
    branches = _branches(markers, gap)
    patterns = [f"(?<={re.escape(first)}{LABEL})(?={gap}{rest})" for first, rest in branches]
    for text in (x for x in markers if x in turns and x[2:]):
        rest = gap.join(map(re.escape, text[2:]))
        patterns.append(f"(?<={re.escape(text[:2])}{LABEL})(?={rest})")
    return re.compile(f"{LABEL}(?:{'|'.join(patterns) or _NOTHING})")


def _branches(words: Iterable[str], gap: str = "") -> Iterable[tuple[str, str]]:
    """Each first character, and a pattern for what may follow it, with `gap` between characters.
    They form a tree, since a flat list would try each of Gemma 3's thousands in turn."""
    for first, group in itertools.groupby(sorted(words), lambda word: word[0]):
        rests = [word[1:] for word in group]
        below = () if "" in rests else _branches(rests, gap)
        branches = [f"{re.escape(character)}{gap}{rest}" for character, rest in below]
        yield first, f"(?:{'|'.join(branches)})" if branches[1:] else "".join(branches)
