"""A request's tokens, and how many of them are in the KV cache."""

from slipstream_engine.contract import (
    LAST_SAMPLED,
    NO_TOKEN,
    History,
    Limits,
    Logprobs,
    Row,
    Sampling,
    Span,
)
from slipstream_server.orchestrator.messages import Finish, PromptReport, Request, Update

NO_SLOT = -1  # A sequence has a slot only while it runs.


class Sequence:
    """`computed`, `scored` and `pending` count work from when it is planned. Steps run in order,
    so whatever a later plan does may rely on it."""

    def __init__(self, request: Request, limits: Limits, now: float) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.pending = 0  # Tokens that are being sampled, and are not in `tokens` yet.
        self.computed = 0  # Tokens whose keys and values are in the pages.
        # Positions whose logits were used to score the next prompt token, or need not be.
        self.scored = request.scored_indices(len(request.prompt)).start - 1
        self.slot = NO_SLOT
        self.cached_tokens: int | None = None  # What the prefix cache gave on first admission.
        self.overtaken_by = 0  # The tokens of later requests that started while this one could not.
        self._prompt_length = len(request.prompt)
        self._final_length = len(request.prompt) + request.max_tokens
        self._arrived_at = now
        self._queued_seconds = 0.0
        self._sends_history = self._is_forked = False
        self._limits = limits
        self._prompt_logprobs: list[Logprobs] = []
        self.choose_factors()

    def choose_factors(self) -> None:
        """Takes the RoPE factors that suit its present length. It must hold no pages."""
        self.is_long = self._limits.is_long(len(self.tokens))
        # Decoding stops at this length: at the end, or where the short factors no longer apply.
        self._decodes_below = self._final_length
        if (threshold := self._limits.long_rope_above) and not self.is_long:
            self._decodes_below = min(self._final_length, threshold + 1)

    @property
    def has_crossed(self) -> bool:
        """Whether it has grown past LongRoPE's threshold, so that its KV cache is stale."""
        return not self.is_long and self._limits.is_long(len(self.tokens))

    @property
    def generated(self) -> int:
        return len(self.tokens) - self._prompt_length

    @property
    def uncomputed(self) -> int:
        """Tokens to compute before the next can be sampled; none once the last is on its way."""
        if self.pending and self.generated + self.pending >= self.request.max_tokens:
            return 0
        return len(self.tokens) + self.pending - self.computed

    def is_decoding(self) -> bool:
        """Whether its prompt is done, and one token is `uncomputed` that its pages can serve."""
        known = len(self.tokens) + self.pending
        return self._prompt_length <= self.computed == known - 1 and known < self._decodes_below

    @property
    def draft_room(self) -> int:
        """How many draft tokens could be accepted before the draw at which decoding stops."""
        return self._decodes_below - len(self.tokens) - 1

    def start(self, slot: int, computed: int, now: float) -> None:
        """Takes a slot. Its pages already hold the first `computed` tokens."""
        self.slot, self.computed = slot, computed
        self._sends_history = self.request.sampling.penalizes
        if self.cached_tokens is None:
            self.cached_tokens, self._queued_seconds = self.computed, now - self._arrived_at

    def is_choice_after(self, other: "Sequence") -> bool:
        """Whether it is a later choice of the same prompt, and has never run."""
        ours, theirs = self.request, other.request
        gap = ours.sampling.choice - theirs.sampling.choice
        same_group = gap == ours.id - theirs.id > 0 and ours.prompt == theirs.prompt
        return same_group and self.cached_tokens is None

    def fork(self, parent: "Sequence", token_index: int) -> Row:
        """Takes the prompt as computed, and draws from the logits of the parent's last token."""
        self.computed, self.scored = parent.computed, parent.scored
        self._is_forked = True
        return self._draw(token_index)

    @property
    def is_scoring(self) -> bool:
        return self.scored < self._prompt_length - 1

    @property
    def reusable_tokens(self) -> int:
        """How many tokens may come from the prefix cache, which has no logits for them."""
        return self.scored if self.is_scoring else len(self.tokens) - 1

    def tokens_within(self, rows: int) -> int:
        """How many tokens can be computed next, given at least one row of logits."""
        unscored = len(self.request.prompt) - 1 - self.scored
        return self.uncomputed if unscored < rows else self.scored + rows - self.computed

    def advance(
        self, count: int, token_index: int, pages: tuple[int, ...]
    ) -> tuple[Span, list[Row]]:
        """Plans the next `count` tokens, the first of which is the step's `token_index`."""
        start, end = self.computed, self.computed + count
        ids = tuple(self.tokens[start:end]) or (LAST_SAMPLED,)
        offset, slot, rows = token_index - start, self.slot, []
        if scoring := range(self.scored, min(end, self._prompt_length - 1)):
            # The request's other settings are for draws, and some would take a slower program.
            plain = Sampling(logprobs=self.request.prompt_logprobs)
            rows = [Row(offset + at, slot, at, plain, self.tokens[at + 1]) for at in scoring]
            self.scored += len(scoring)
        draws, self.computed = count == self.uncomputed, end
        if draws:
            rows.append(self._draw(offset + end - 1))
        return Span(slot, start, ids, pages), rows

    def decode(self, token_index: int, pages: tuple[int, ...]) -> tuple[Span, Row]:
        """A quicker `advance` by one token, for a sequence that is decoding."""
        ids = (LAST_SAMPLED,) if self.pending else (self.tokens[self.computed],)
        span = Span(self.slot, self.computed, ids, pages)
        self.computed += 1
        return span, self._draw(token_index)

    def with_draft(self, span: Span, row: Row, draft: tuple[int, ...]) -> tuple[Span, list[Row]]:
        """Extends a decode. The draft is not `computed`, so no rejected key can be published."""
        rows = [
            Row(row.token_index + n, row.slot, row.position + n, row.sampling, drafts=draft[:n])
            for n in range(1, len(draft) + 1)
        ]
        return Span(span.slot, span.start, span.tokens + draft, span.pages), rows

    def accept(self, row: Row) -> bool:
        """Counts a draft's token as computed, if the row before this one has just drawn it."""
        if len(self.tokens) != row.position + 1 or self.tokens[-1] != row.drafts[-1]:
            return False
        self.computed += 1
        self.pending += 1
        return True

    def _draw(self, token_index: int) -> Row:
        request, history = self.request, None
        if self._sends_history:
            self._sends_history = False
            history = History(request.prompt, tuple(self.tokens[len(request.prompt) :]))
        self.pending += 1
        return Row(token_index, self.slot, self.computed - 1, request.sampling, None, history)

    def record(self, row: Row, token: int, logprobs: Logprobs | None) -> Update | None:
        """Takes in the result of one of the rows that `advance` gave."""
        request = self.request
        if token == NO_TOKEN:
            return Update(request.id, (), (), "error", None)
        reported = () if logprobs is None else (logprobs,)
        if row.target is not None:
            self._prompt_logprobs += reported
            return None
        self.pending -= 1
        prompt = None
        if (length := len(self.tokens)) == self._prompt_length:
            scores, self._prompt_logprobs = tuple(self._prompt_logprobs), []
            prompt = PromptReport(
                self.cached_tokens or 0, scores, self._queued_seconds, self._is_forked
            )
        if request.max_tokens == 0:
            return Update(request.id, (), (), "length", prompt)
        self.tokens.append(token)
        finish: Finish | None = None
        if token in request.stop_ids:
            finish = "stop"
        elif length + 1 == self._final_length:
            finish = "length"
        return Update(request.id, (token,), reported, finish, prompt)
