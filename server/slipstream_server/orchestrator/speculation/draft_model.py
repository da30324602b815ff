"""Drafts with a small model, whose cache has the same page ids as the main model's.

Its keys are computed only once a sequence is drafted for, so a step without drafts pays nothing.
"""

from collections.abc import Mapping
from dataclasses import replace

from slipstream_engine.contract import (
    LAST_SAMPLED,
    Executor,
    PendingStep,
    Row,
    Sampling,
    Span,
    StepPlan,
)
from slipstream_server.orchestrator.kv_cache_manager import KVCacheManager
from slipstream_server.orchestrator.sequence import Sequence

# Reading a prompt may take this share of the steps that its answer could still need.
_CATCH_UP_SHARE = 0.25


class DraftModel:
    def __init__(self, executor: Executor, kv_cache: KVCacheManager) -> None:
        limits = executor.limits
        assert limits.speculation and limits.speculation.draft_step_cost
        cost = limits.speculation.draft_step_cost
        self._executor, self._kv_cache = executor, kv_cache
        self._tokens_in_a_step = limits.speculation.doubling_tokens / cost
        # Catching up delays the running streams no more than a prefill does.
        beside_decodes = max(1, int(limits.max_prefill_beside_decodes / cost))
        self._budget = min(limits.max_step_tokens, beside_decodes)

    def pays_for(self, sequence: Sequence) -> bool:
        """Whether enough of the answer is left to win back the time of catching up."""
        behind = len(sequence.tokens) - self._kv_cache.drafted_tokens(sequence)
        return behind / self._tokens_in_a_step <= _CATCH_UP_SHARE * sequence.draft_room

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Each sequence must hold pages for its draft. One that is still behind gets none."""
        spans, ready = self._catch_up(list(lengths))
        settings = {sequence: _without_processors(sequence) for sequence in ready}
        steps: list[tuple[dict[Sequence, int], PendingStep]] = []
        while spans:
            rows = [
                Row(index, x.slot, len(x.tokens) - 1 + len(steps), settings[x])
                for x, index in ready.items()
            ]
            plan = StepPlan(tuple(spans), tuple(rows), draft=True)
            steps.append((ready, self._executor.execute(plan)))
            # The device looks up each step's token for the next, so the host waits only once.
            longer = [x for x in ready if lengths[x] > len(steps)]
            ready = {x: index for index, x in enumerate(longer)}
            spans = [self._span(x, len(x.tokens) - 1 + len(steps), (LAST_SAMPLED,)) for x in longer]
        drafts: dict[Sequence, list[int]] = {}
        for owners, step in steps:
            for sequence, token in zip(owners, step.result().tokens, strict=True):
                drafts.setdefault(sequence, []).append(token)
        return drafts

    def _catch_up(self, sequences: list[Sequence]) -> tuple[list[Span], dict[Sequence, int]]:
        """The first step's spans, and the index of the last token of each that gets to its end."""
        starts = {x: min(self._kv_cache.drafted_tokens(x), len(x.tokens) - 1) for x in sequences}
        spans, ready, total, written = [], {}, 0, set[int]()
        for sequence in sorted(sequences, key=lambda x: len(x.tokens) - starts[x]):
            start = starts[sequence]
            end = min(len(sequence.tokens), start + self._budget - total)
            page = self._kv_cache.pages(sequence)[start // self._executor.limits.page_size]
            if start == end or page in written:  # A shared prefix is computed only once.
                continue
            written.add(page)
            spans.append(self._span(sequence, start, tuple(sequence.tokens[start:end])))
            self._kv_cache.mark_drafted(sequence, end)
            total += end - start
            if end == len(sequence.tokens):
                ready[sequence] = total - 1
        return spans, ready

    def _span(self, sequence: Sequence, start: int, tokens: tuple[int, ...]) -> Span:
        return Span(sequence.slot, start, tokens, self._kv_cache.pages(sequence))


def _without_processors(sequence: Sequence) -> Sampling:
    """The seed stays, so that where the two models agree, their draws do too."""
    return replace(
        sequence.request.sampling,
        presence_penalty=0,
        frequency_penalty=0,
        repetition_penalty=1,
        logit_bias=(),
        logprobs=None,
    )
