"""Finds a request's stop strings in one choice's output."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from slipstream_server.service.generation_options import GenerationOptions
from slipstream_server.text.tokenizers.detokenizer import StopStrings
from slipstream_server.text.tools.cursor import Cursor, Step
from slipstream_server.text.tools.layouts import layout_of
from slipstream_server.text.tools.output_spec import PLAIN

_FIRST_PLACEHOLDER = 0xD800  # Surrogates are never in a decoded text.


def with_special_stops(
    options: GenerationOptions, special_ids: Mapping[str, int]
) -> GenerationOptions:
    """A special token adds no text, so a stop string that spells one would never match.

    A stop string that is such a token, or the start of one, becomes a stop id. In a longer one,
    the token becomes a placeholder, which stands for it in the text that is searched.
    """
    stops, stop_ids = options.stop, set(options.base_request.stop_ids)
    placeholders: dict[int, str] = {}
    starts, all_text, marked = tuple(x for x in stops if x[1:]), "".join(stops), stops
    for spelling, token in special_ids.items():
        is_hidden = token not in options.kept_special_ids
        if spelling in stops or (is_hidden and spelling.startswith(starts)):
            stop_ids.add(token)
        if is_hidden and spelling in all_text:
            placeholders[token] = chr(_FIRST_PLACEHOLDER + len(placeholders))
            marked = tuple(x.replace(spelling, placeholders[token]) for x in marked)
    if options.output.marks_plain_text:
        marked += tuple(x.replace("<", f"<{PLAIN}") for x in (*stops, *marked))
    return replace(
        options,
        base_request=replace(options.base_request, stop_ids=frozenset(stop_ids)),
        stop=tuple(dict.fromkeys(stops + marked)),  # Plain tokens can spell the same text.
        placeholders=placeholders,
    )


class StopChecker:
    """Stop strings apply to the answer. In reasoning, only those that spell its markers do."""

    def __init__(self, options: GenerationOptions, spell: Callable[[int], str]) -> None:
        """`spell` gives what a special token adds to the output's text."""
        self._placeholders = {ord(x): spell(token) for token, x in options.placeholders.items()}
        spec, include = options.output, options.include_stop_str_in_output
        reasons, (opening, closing) = spec.reasoning != "never", spec.reasoning_tags[:2]
        anywhere = [x for x in options.stop if reasons and (opening in x or closing in x)]
        self._anywhere = StopStrings(anywhere, include=include)
        in_answer = [x for x in options.stop if x not in anywhere]
        self._in_answer = StopStrings(in_answer, include=include)
        self._cursor, self._reasoning = Cursor(), list[str]()
        self._steps: Step[None] | None = layout_of(spec).pass_reasoning(
            self._cursor, spec, self._reasoning.append
        )

    @property
    def found(self) -> bool:
        return self._anywhere.found or self._in_answer.found

    @property
    def match(self) -> str:
        """The stop string that was found, with a placeholder for each special token."""
        return (self._in_answer.match or self._anywhere.match).replace(PLAIN, "")

    def add(self, text: str, *, search: bool, final: bool, unsaid: str = "") -> str:
        """Returns the text that is sure to come before any stop string, or to end with the first.

        `unsaid` follows the final text. It may complete a stop string, and is never returned.
        """
        text += unsaid
        if search:
            text = self._anywhere.add(text) + (self._anywhere.flush() if final else "")
        final = final or self._anywhere.found
        reasoning, text = self._split(text, final) if self._steps else ("", text)
        if search:
            text = self._in_answer.add(text) + (self._in_answer.flush() if final else "")
        text = reasoning + text
        if unsaid and not self.found:
            text = text.removesuffix(unsaid)
        return text.translate(self._placeholders) if self._placeholders else text

    def _split(self, text: str, final: bool) -> tuple[str, str]:
        assert self._steps
        self._cursor.text += text
        self._cursor.final, answer = final, ""
        if next(self._steps, True):
            self._steps, answer = None, self._cursor.text
        reasoning = "".join(self._reasoning)
        self._reasoning.clear()
        return reasoning, answer
