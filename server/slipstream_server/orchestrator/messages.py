"""What goes into a replica and what comes out."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from slipstream_engine.contract import Logprobs, Sampling

# "error" means that the model's logits were not finite, or that the grammar or the adapter failed.
Finish = Literal["stop", "length", "error"]


class GrammarCost(NamedTuple):
    """What a front end measured when it compiled the grammar on trial."""

    seconds: float = 0
    size: int = 0  # In bytes.
    copy_size: int = 0  # What each completion adds to that.


class Adapter(NamedTuple):
    """All that a replica needs to find a LoRA adapter, so that it keeps no list of them."""

    name: str
    location: str  # A folder, on disk or in a bucket.
    digest: str  # Of its files' content. Slots and prefixes go by this, and never by the name.


@dataclass(frozen=True, kw_only=True, slots=True)
class Request:
    """The prompt is not empty, and with `max_tokens` it fits the context."""

    id: int
    prompt: tuple[int, ...]
    max_tokens: int  # May be zero, to score the prompt and nothing else.
    sampling: Sampling
    stop_ids: frozenset[int] = frozenset()
    prompt_logprobs: int | None = None  # Alternatives for each scored token. None scores none.
    prompt_logprobs_start: int = 1  # The index of the first token to score.
    min_tokens: int = 0  # Tokens to draw before any of `stop_ids`.
    grammar: str | None = None  # With one, `stop_ids` must hold the tokenizer's stop tokens.
    grammar_cost: GrammarCost = GrammarCost()  # noqa: RUF009  (A tuple.)
    cache_salt: str = ""  # Only requests with the same one share pages.
    prediction: tuple[int, ...] = ()  # What the client expects the answer to be, as a draft.
    adapter: Adapter | None = None
    priority: int = 0  # Lower goes first, and only under --scheduling-policy priority.

    def scored_indices(self, length: int) -> range:
        """Which tokens of a prompt of this length get logprobs."""
        return range(length if self.prompt_logprobs is None else self.prompt_logprobs_start, length)


class Vocabulary(NamedTuple):
    """What a grammar needs to know of the tokens."""

    tokens: list[bytes]
    special_ids: list[int]
    stop_ids: list[int]  # At least one.


class ConstrainedRow(NamedTuple):
    """A row of a plan that may not draw every token."""

    row: int
    request: Request
    below_min_tokens: bool
    draft_tokens: int = 0  # How many tokens of a draft come before its draw.


class PromptReport(NamedTuple):
    cached_tokens: int
    logprobs: tuple[Logprobs, ...]  # One for each of the request's `scored_indices`.
    queued_seconds: float = 0.0  # From its arrival to its first step.
    is_forked: bool = False  # If so, its logprobs are left out. They are in the report before it.
    embedding: bytes = b""  # From an embedding model, as `StepResult` has it.


class Update(msgspec.Struct, array_like=True, gc=False, omit_defaults=True):
    """What one step added to a request. Each token makes one, and a struct is quick to build."""

    request_id: int
    tokens: tuple[int, ...]
    logprobs: tuple[Logprobs, ...]  # One for each token, or none if they were not asked for.
    finish: Finish | None
    prompt: PromptReport | None  # Only in a request's first update.
    grammar_error: str | None = None
    is_overloaded: bool = False  # The grammar's error is the server's, so a retry may succeed.
    # The tokens of the request's prediction that the step verified.
    accepted_prediction: int = 0
    rejected_prediction: int = 0
    adapter_error: str | None = None


def share_prompt_logprobs(updates: list[Update]) -> list[Update]:
    """Fills in the reports of forked choices, in one step's updates."""
    logprobs: tuple[Logprobs, ...] = ()
    for update in updates:
        if report := update.prompt:
            if report.is_forked:
                update.prompt = report._replace(logprobs=logprobs)
            else:
                logprobs = report.logprobs
    return updates


class DraftStats(NamedTuple):
    drafts: int = 0
    draft_tokens: int = 0
    accepted_by_position: tuple[int, ...] = ()

    def with_draft(self, tokens: int, accepted: int) -> "DraftStats":
        counts = (count + (at < accepted) for at, count in enumerate(self.accepted_by_position))
        return DraftStats(self.drafts + 1, self.draft_tokens + tokens, tuple(counts))


class AdapterStats(NamedTuple):
    """Each is a sorted tuple."""

    on_device: tuple[str, ...] = ()  # Digests,
    on_host: tuple[str, ...] = ()  # as are these.
    running: tuple[str, ...] = ()  # The names of those whose requests the scheduler has,
    waiting: tuple[str, ...] = ()  # and of those whose requests wait for a slot.


class Stats(msgspec.Struct, array_like=True):
    """The scheduler's figures. They reach the metrics through routing/monitor.py."""

    running: int = 0
    waiting: int = 0
    pages_in_use: int = 0
    # The rest count up from the start.
    steps: int = 0
    prefill_tokens: int = 0  # Tokens from the prefix cache are not counted.
    generated_tokens: int = 0
    preemptions: int = 0
    prefix_query_tokens: int = 0
    prefix_hit_tokens: int = 0
    speculation: DraftStats = DraftStats()
