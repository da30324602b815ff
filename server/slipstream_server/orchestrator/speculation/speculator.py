"""Decides what to draft for each step, and counts what was accepted."""

import itertools
import weakref
from typing import NamedTuple

from slipstream_engine.contract import Executor, Speculation, StepPlan
from slipstream_server.orchestrator.masks import MaskMaker
from slipstream_server.orchestrator.messages import DraftStats, Update
from slipstream_server.orchestrator.scheduler import Drafts, Scheduler
from slipstream_server.orchestrator.sequence import Sequence
from slipstream_server.orchestrator.speculation.acceptance import Acceptance, Offer, draft_lengths
from slipstream_server.orchestrator.speculation.draft_model import DraftModel
from slipstream_server.orchestrator.speculation.lookup import Lookup

# The first guess for a draft model is hopeful, since one that is never tried is never judged.
_MODEL_PRIOR = 0.8


class _Drafters(NamedTuple):
    """What is kept for one sequence."""

    prediction: Lookup | None
    ngram: Lookup | None
    model: Acceptance


class _Choice(NamedTuple):
    length: int
    lookup: Lookup | None  # None is the draft model.


class _Proposal(NamedTuple):
    slot: int
    tokens: tuple[int, ...]
    lookup: Lookup | None


def has_idle_draft_model(settings: Speculation) -> bool:
    """Whether the draft model costs so much that no sequence would ever try it."""
    offer = Offer(settings.max_draft_tokens, _MODEL_PRIOR, _MODEL_PRIOR, needs_model=True)
    return settings.draft_step_cost is not None and not any(
        any(draft_lengths([offer] * batch, batch, batch * offer.length, settings))
        for batch in range(1, settings.doubling_tokens)
    )


class Speculator:
    def __init__(self, executor: Executor, scheduler: Scheduler, masks: MaskMaker) -> None:
        limits = self._limits = executor.limits
        assert limits.speculation
        self._settings = limits.speculation
        self._scheduler, self._masks = scheduler, masks
        has_model = self._settings.draft_step_cost is not None
        self._model = DraftModel(executor, scheduler.kv_cache) if has_model else None
        self._drafters = weakref.WeakKeyDictionary[Sequence, _Drafters]()
        self._choices: dict[Sequence, _Choice] = {}
        self._proposals: dict[Sequence, _Proposal] = {}
        self.stats = DraftStats(accepted_by_position=(0,) * self._settings.max_draft_tokens)

    def wants_to_draft(self) -> bool:
        """Judges by the tokens that are known. If not, the host can stay a step ahead."""
        self._choices = {}
        # In a larger batch a draft token costs over half as much as a token that is sure to count.
        if self._scheduler.batch_size >= self._settings.doubling_tokens:
            return False
        decoding = self._scheduler.decoding()
        offers = {x: found for x in decoding if (found := self._best_offer(x))}
        # Half of a step's spare rows are left for prompts.
        room = (min(self._limits.max_step_rows, self._limits.max_step_tokens) - len(decoding)) // 2
        lengths = draft_lengths(
            [offer for offer, _ in offers.values()], len(decoding), room, self._settings
        )
        for (sequence, (_, lookup)), length in zip(offers.items(), lengths, strict=True):
            if length:
                self._choices[sequence] = _Choice(length, lookup)
        return bool(self._choices) or any(map(self._is_copying, decoding))

    def propose(self) -> Drafts:
        """Makes the drafts that `wants_to_draft` has just chosen, with no step in flight."""
        kv_cache, drafts, for_the_model = self._scheduler.kv_cache, {}, {}
        for sequence, (wanted, lookup) in self._choices.items():
            # A draft never takes a page that a running sequence needs for its next token.
            if length := kv_cache.reserve_draft(sequence, wanted, spare=self._scheduler.batch_size):
                if lookup:
                    drafts[sequence] = list(lookup.draft(length))
                else:
                    for_the_model[sequence] = length
        if self._model and for_the_model:
            drafts |= self._model.draft(for_the_model)
        self._proposals = {}
        for sequence, draft in drafts.items():
            lookup = self._choices[sequence].lookup
            if tokens := self._usable(sequence, draft):
                self._proposals[sequence] = _Proposal(sequence.slot, tokens, lookup)
        return {sequence: proposal.tokens for sequence, proposal in self._proposals.items()}

    def record(self, plan: StepPlan, updates: list[Update]) -> None:
        """Takes the updates of the step that verified the drafts, and marks a prediction's."""
        by_request = {x: list(own) for x, own in itertools.groupby(updates, lambda x: x.request_id)}
        verified = {row.slot for row in plan.rows if row.drafts}
        for sequence, (slot, draft, lookup) in self._proposals.items():
            if slot not in verified:
                continue  # It was preempted.
            own = by_request[sequence.request.id]
            accepted = sum(x.tokens == (token,) for x, token in zip(own, draft, strict=False))
            self.stats = self.stats.with_draft(len(draft), accepted)
            drafters = self._drafters[sequence]
            if lookup is None:
                for depth in range(min(accepted + 1, len(draft))):
                    drafters.model.record(depth < accepted)
            elif lookup is drafters.prediction:
                for update in own[:accepted]:
                    update.accepted_prediction = 1
                own[-1].rejected_prediction = len(draft) - accepted
        # No step is in flight while any sequence drafts, so `_best_offer` would fade none.
        for sequence in self._scheduler.decoding() if self._model else ():
            if sequence not in self._proposals and sequence in self._drafters:
                self._drafters[sequence].model.fade()
        self._proposals = {}

    def _best_offer(self, sequence: Sequence) -> tuple[Offer, Lookup | None] | None:
        drafters = self._drafters.get(sequence) or self._start(sequence)
        most = min(self._settings.max_draft_tokens, sequence.draft_room)
        if most < 1 or not self._masks.can_look_ahead(sequence.request):
            return None
        offers: list[tuple[Offer, Lookup | None]] = [
            (offer, lookup)
            for lookup in (drafters.prediction, drafters.ngram)
            if lookup and (offer := lookup.offer(most))
        ]
        if self._model and self._model.pays_for(sequence):
            if sequence.pending:  # The step in flight is a plain one.
                drafters.model.fade()
            offers.append((Offer(most, drafters.model.chance, drafters.model.chance, True), None))
        # The client's prediction comes first, unless it has proved unlikely.
        if offers and offers[0][1] is drafters.prediction and offers[0][0].first > 0.3:
            return offers[0]
        return max(offers, key=lambda pair: pair[0].first, default=None)

    def _start(self, sequence: Sequence) -> _Drafters:
        request, tokens, lengths = sequence.request, sequence.tokens, self._settings.prompt_lookup
        prediction = None
        if request.prediction:
            prediction = Lookup(tokens, request.prediction, (1, lengths[1]), len(request.prompt))
        ngram = None if self._model else Lookup(tokens, tokens, lengths)
        self._drafters[sequence] = _Drafters(prediction, ngram, Acceptance(_MODEL_PRIOR))
        return self._drafters[sequence]

    def _is_copying(self, sequence: Sequence) -> bool:
        prediction, ngram, _ = self._drafters[sequence]
        return any(lookup and lookup.is_copying for lookup in (prediction, ngram))

    def _usable(self, sequence: Sequence, draft: list[int]) -> tuple[int, ...]:
        """Nothing follows a stop token, or one that the model lacks or the grammar bans."""
        request, vocab_size = sequence.request, self._limits.vocab_size
        going_on = itertools.takewhile(
            lambda token: 0 <= token < vocab_size and token not in request.stop_ids, draft
        )
        return self._masks.look_ahead(request, tuple(going_on))
