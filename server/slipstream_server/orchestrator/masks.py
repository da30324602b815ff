"""Which tokens a request may draw next, under its grammar and its `min_tokens`."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import llguidance

from slipstream_engine.contract import Masks
from slipstream_engine.sizes import ceil_div
from slipstream_server.orchestrator.messages import ConstrainedRow, Request, Update, Vocabulary

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_MOST_COPIED_BYTES = 2**20  # Copying a larger matcher at each step would cost what a draft gains.


class GrammarCompiler:
    """Any thread may call it. llguidance releases the GIL while it compiles."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        stops = list(vocabulary.stop_ids)
        wrapped = llguidance.TokenizerWrapper(
            _Tokens(vocabulary.tokens, vocabulary.special_ids, stops[0])
        )
        self._tokenizer = llguidance.LLTokenizer(wrapped, eos_token=stops)

    def compile(self, grammar: str) -> llguidance.LLMatcher:
        """A grammar that fails gives a matcher that allows only a stop, and knows why."""
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # The first mask builds part of the lexer.
        return matcher


class _Tokens(NamedTuple):
    """A tokenizer as llguidance reads one."""

    tokens: Sequence[bytes]
    special_token_ids: Sequence[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return []  # Only forcing tokens would need to encode, and our grammars turn that off.


class MaskMaker:
    """Only the thread that runs the engine core may call it."""

    def __init__(self, vocab_size: int) -> None:
        self.matchers: dict[int, llguidance.LLMatcher] = {}  # By request id.
        self._vocab_size = vocab_size
        self._size = 4 * ceil_div(vocab_size, 32)
        self._everything = b"\xff" * self._size
        self._after_drafts: dict[int, list[bytes]] = {}  # A mask for each token of each draft.

    def masks(self, rows: Iterable[ConstrainedRow]) -> Masks:
        """A grammar must have been advanced by every earlier token of its request."""
        masks = {}
        for row in rows:
            if (matcher := self.matchers.get(row.request.id)) is None:
                mask = self._everything
            elif row.draft_tokens:
                mask = self._after_drafts[row.request.id][row.draft_tokens - 1]
            else:
                mask = matcher.compute_bitmask()[: self._size]
            if row.below_min_tokens:
                mask = self._without(mask, row.request.stop_ids)
            masks[row.row] = mask
        self._after_drafts.clear()
        return masks

    def can_look_ahead(self, request: Request) -> bool:
        return request.grammar_cost.copy_size <= _MOST_COPIED_BYTES

    def look_ahead(self, request: Request, draft: tuple[int, ...]) -> tuple[int, ...]:
        """Cuts a draft to what the grammar allows, and keeps its masks for the next step.

        A copy follows the draft, because a matcher cannot roll back a failure, or every grammar.
        """
        if not (draft and (matcher := self.matchers.get(request.id))):
            return draft
        ahead, masks = matcher.deep_copy(), []
        for token in draft:
            if not ahead.try_consume_tokens([token]):
                break
            mask = ahead.compute_bitmask()[: self._size]
            if ahead.is_error():
                break
            masks.append(mask)
        self._after_drafts[request.id] = masks
        return draft[: len(masks)]

    def advance(self, update: Update) -> Update:
        """Feeds a token to its grammar. A failed grammar forces a stop, which becomes an error."""
        if (matcher := self.matchers.get(update.request_id)) is None:
            return update
        if not update.finish:
            matcher.consume_tokens(list(update.tokens))
            return update
        del self.matchers[update.request_id]
        if not matcher.is_error():
            return update
        cause = matcher.get_error().splitlines()[0]
        return Update(update.request_id, (), (), "error", update.prompt, cause)

    def _without(self, mask: bytes, tokens: Iterable[int]) -> bytes:
        """Bans the tokens, unless no other would be left, as at the end of a grammar."""
        rest = bytearray(mask)
        for token in tokens:
            if 0 <= token < self._vocab_size:
                rest[token // 8] &= ~(1 << token % 8)
        return mask if rest == bytes(self._size) else bytes(rest)
