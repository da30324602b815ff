"""Continuous batching, as pure bookkeeping: add, abort, plan, commit.

A step holds every running decode, then chunks of prompts in order of arrival, except that a long
prompt leaves up to half of the step to much shorter ones. One plan may be made while the one before
it is still uncommitted. That is safe because the executor runs steps in order: a slot or page that
is handed on is not touched by its new owner until the old one's last step is done.

Under LongRoPE, a sequence's length chooses the factors for all its positions. One that grows past
the threshold gives up its pages, as if preempted, and is computed again with the long factors.
"""

import itertools
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping

import msgspec

from slipstream_engine.contract import Limits, Row, Span, StepPlan, StepResult
from slipstream_server.orchestrator.kv_cache_manager import KVCacheManager
from slipstream_server.orchestrator.messages import ConstrainedRow, Request, Stats, Update
from slipstream_server.orchestrator.sequence import NO_SLOT, Sequence

Drafts = Mapping[Sequence, tuple[int, ...]]

_LONG_STEPS = 4  # A prompt is long if it fills more steps than this.
_SHORTER = 4  # A prompt that is this many times shorter may overtake a long one.
_LOOK_AHEAD = 256  # The search for such short prompts goes so far into the queue.


class Step:
    """A plan being built, and the sequence that each of its rows belongs to."""

    def __init__(self, now: float) -> None:
        self.now = now
        self.spans: list[Span] = []
        self.rows: list[Row] = []
        self.owners: list[Sequence] = []
        self.page_copies: list[tuple[int, int]] = []
        self.tokens = 0


class Scheduler:
    def __init__(self, limits: Limits, *, prefix_caching: bool = True) -> None:
        self._limits = limits
        self.kv_cache = KVCacheManager(limits, prefix_caching=prefix_caching)
        self._free_slots = list(reversed(range(limits.max_sequences)))
        # Both are keyed by request id. The first is in order of starting, the second of arrival.
        self._running: dict[int, Sequence] = {}
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._uncommitted: deque[Step] = deque()
        self._counters = Stats()

    @property
    def is_idle(self) -> bool:
        return not (self._running or self._waiting or self._uncommitted)

    @property
    def batch_size(self) -> int:
        """The sequences that run, or will once their prompts are computed."""
        return min(len(self._running) + len(self._waiting), self._limits.max_sequences)

    def running(self) -> Iterable[Sequence]:
        return self._running.values()

    def decoding(self) -> list[Sequence]:
        return [sequence for sequence in self._running.values() if sequence.is_decoding()]

    def stats(self) -> Stats:
        return msgspec.structs.replace(
            self._counters,
            running=len(self._running),
            waiting=len(self._waiting),
            pages_in_use=self.kv_cache.pages_in_use,
        )

    def add(self, request: Request, now: float = 0) -> None:
        """Here and in `plan`, the time is only for reporting how long a request waited."""
        self._waiting[request.id] = Sequence(request, self._limits, now)

    def abort(self, request_id: int) -> None:
        """Ends a request with no further update. An id that has already ended is ignored."""
        if sequence := self._running.pop(request_id, None) or self._waiting.pop(request_id, None):
            self._release(sequence)

    def plan(self, now: float = 0, drafts: Drafts | None = None) -> StepPlan | None:
        """The next step, or None if there is nothing to compute until a commit or an arrival.

        A plan with drafts must be the only one that is uncommitted, and they must have their pages.
        """
        step, long_rope = Step(now), self._limits.long_rope_above is not None
        if long_rope:
            self._requeue_crossed()
        self._make_room(step)
        self._add_decodes(step, drafts or {})
        decodes = step.tokens
        # A sequence with no token being sampled by now is still in its prefill.
        unfinished = [each for each in self._running.values() if not each.pending]
        self._add_prefills(step, unfinished, beside_decodes=decodes > 0)
        self._counters.prefill_tokens += step.tokens - decodes
        if not step.spans:
            return None
        self.kv_cache.end_step(self._running.values())
        self._uncommitted.append(step)
        self._counters.steps += 1
        long_slots = [x.slot for x in self._running.values() if x.is_long] if long_rope else ()
        return StepPlan(
            spans=tuple(step.spans),
            rows=tuple(step.rows),
            page_copies=tuple(step.page_copies),
            long_slots=tuple(long_slots),
        )

    def constrained_rows(self) -> list[ConstrainedRow]:
        """The rows of the latest plan that need a mask."""
        step, found = self._uncommitted[-1], []
        for index, sequence in enumerate(step.owners):
            request = sequence.request
            if (request.grammar or request.min_tokens) and step.rows[index].target is None:
                row = step.rows[index]
                too_short = row.position + 1 - len(request.prompt) < request.min_tokens
                if request.grammar or too_short:
                    found.append(ConstrainedRow(index, request, too_short, len(row.drafts)))
        return found

    def commit(self, result: StepResult) -> list[Update]:
        """Records the result of the oldest uncommitted plan."""
        step = self._uncommitted.popleft()
        updates = []
        outcomes = zip(step.owners, step.rows, result.tokens, result.logprobs, strict=True)
        for sequence, row, token, logprobs in outcomes:
            request_id = sequence.request.id
            if request_id not in self._running and request_id not in self._waiting:
                continue  # It ended while this step ran.
            if row.drafts and not sequence.accept(row):
                continue
            if update := sequence.record(row, token, logprobs):
                updates.append(update)
                self._counters.generated_tokens += len(update.tokens)
                if update.finish:
                    self.abort(request_id)
        if result.embeddings:
            by_id = {x.request.id: y for x, y in zip(step.owners, result.embeddings, strict=True)}
            for update in updates:
                if update.prompt:
                    update.prompt = update.prompt._replace(embedding=by_id[update.request_id])
        return updates

    def _make_room(self, step: Step) -> None:
        """In order of arrival, no running sequence gives way to a waiting one."""

    def _add_decodes(self, step: Step, drafts: Drafts) -> None:
        spans, rows, owners, has_groups = step.spans, step.rows, step.owners, self.kv_cache.groups
        for sequence in list(self._running.values()):
            if sequence.is_decoding() and (
                pages := self.kv_cache.append_token(sequence) or self._preempt_for(sequence)
            ):
                span, row = sequence.decode(len(rows), pages)
                rows.append(row)
                owners.append(sequence)
                if sequence in drafts:
                    span, verifying = sequence.with_draft(span, row, drafts[sequence])
                    rows += verifying
                    owners += [sequence] * len(verifying)
                spans.append(self.kv_cache.with_groups(sequence, span) if has_groups else span)
        step.tokens = len(rows)

    def _add_prefills(self, step: Step, unfinished: list[Sequence], beside_decodes: bool) -> None:
        limits = self._limits
        end = limits.max_step_tokens
        if beside_decodes:
            end = min(end, step.tokens + limits.max_prefill_beside_decodes)
        if not unfinished and step.tokens < end and (first := self._admit(step)):
            unfinished.append(first)
        overtaking = self._add_short_prompts(step, unfinished, end)
        in_turn = (each for each in unfinished if each not in overtaking)
        while step.tokens < end and len(step.rows) < limits.max_step_rows:
            sequence = next(in_turn, None) or self._admit(step)
            if sequence is None:
                return
            self._add_chunk(step, sequence, end, limits.max_step_rows)

    def _add_short_prompts(self, step: Step, started: list[Sequence], end: int) -> list[Sequence]:
        """If it is a long prompt's turn, adds the short ones that overtake it, and returns them."""
        long = started[0] if started else next(iter(self._waiting.values()), None)
        if long is None or len(long.tokens) <= _LONG_STEPS * (end - step.tokens):
            return []
        end, rows = (step.tokens + end) // 2, (len(step.rows) + self._limits.max_step_rows) // 2
        short, overtaking = len(long.tokens) // _SHORTER, []
        waiting = itertools.islice(self._waiting.values(), _LOOK_AHEAD * bool(self._free_slots))
        for sequence in [x for x in (*started, *waiting) if len(x.tokens) <= short]:
            if step.tokens >= end or len(step.rows) >= rows:
                break
            if sequence.pending:  # It was forked from another choice in this step.
                continue
            # Short prompts overtake a long one that waits for pages only so often, so that it
            # cannot starve. They never overtake a preempted one, whose pages they may have taken.
            may_overtake = bool(started) or long.overtaken_by < len(long.tokens)
            free = self.kv_cache.pool.free
            if sequence.slot == NO_SLOT and not (may_overtake and self._admit(step, sequence)):
                break
            self._add_chunk(step, sequence, end, rows)
            if not started:
                taken = max(1, free - self.kv_cache.pool.free) * self._limits.page_size
                long.overtaken_by += taken + sequence.request.max_tokens
            overtaking.append(sequence)
        return overtaking

    def _add_chunk(self, step: Step, sequence: Sequence, end: int, rows: int) -> None:
        count = min(end - step.tokens, sequence.tokens_within(rows - len(step.rows)))
        # The pages that a window gave back may be shared, and then it can be left without any.
        if not (count := self.kv_cache.reserve_chunk(sequence, count)):
            self._preempt(sequence.request.id)
            return
        span, new_rows = sequence.advance(count, step.tokens, self.kv_cache.pages(sequence))
        step.spans.append(self.kv_cache.with_groups(sequence, span))
        step.rows += new_rows
        step.owners += [sequence] * len(new_rows)
        step.tokens += count
        self.kv_cache.mark_filling(sequence)
        if sequence.pending and not sequence.generated:
            self._fork_choices(step, sequence)

    def _fork_choices(self, step: Step, parent: Sequence) -> None:
        """Starts the other choices of a prompt that the step completes, as far as there is room."""
        in_full_pages = parent.computed - parent.computed % self._limits.page_size
        for choice in map(self._waiting.get, itertools.count(parent.request.id + 1)):
            has_room = self._free_slots and len(step.rows) < self._limits.max_step_rows
            if not (has_room and choice and choice.is_choice_after(parent)):
                return
            if (copies := self.kv_cache.fork(parent, choice, spare=len(self._running))) is None:
                return
            self._start(choice, in_full_pages, step.now)
            step.page_copies += copies
            step.rows.append(choice.fork(parent, step.tokens - 1))
            step.owners.append(choice)

    def _admit(self, step: Step, sequence: Sequence | None = None) -> Sequence | None:
        """Starts a waiting sequence, or the first, with pages for all its tokens, if it can."""
        sequence = sequence or next(iter(self._waiting.values()), None)
        # A preempted sequence cannot be recomputed until the host has seen its last token.
        if sequence is None or sequence.pending or not self._free_slots:
            return None
        if sequence.has_crossed:
            sequence.choose_factors()
        # Without a spare page for each running sequence, this one would soon be preempted.
        if (cached := self.kv_cache.allocate(sequence, spare=len(self._running))) is None:
            return None
        if sequence.cached_tokens is None:
            self._counters.prefix_query_tokens += len(sequence.tokens)
            self._counters.prefix_hit_tokens += cached
        self._start(sequence, cached, step.now)
        return sequence

    def _start(self, sequence: Sequence, computed: int, now: float) -> None:
        sequence.start(self._free_slots.pop(), computed, now)
        self._running[sequence.request.id] = self._waiting.pop(sequence.request.id)

    def _preempt_for(self, sequence: Sequence) -> tuple[int, ...] | None:
        """Preempts the newest sequences until this one gets a page, or is preempted itself.

        The newer sequences are not in the step yet, since decodes are added oldest first.
        """
        while True:
            self._preempt(next(reversed(self._running)))
            if sequence.slot == NO_SLOT:
                return None
            if pages := self.kv_cache.append_token(sequence):
                return pages

    def _preempt(self, request_id: int) -> None:
        self._requeue(request_id)
        self._counters.preemptions += 1

    def _requeue_crossed(self) -> None:
        """Requeues those past LongRoPE's threshold. Decoding stops there, so none is in flight."""
        for sequence in [each for each in reversed(self._running.values()) if each.has_crossed]:
            self._requeue(sequence.request.id)

    def _requeue(self, request_id: int) -> None:
        """Frees a running sequence's slot and pages, and puts it at the head of the queue."""
        sequence = self._running.pop(request_id)
        self._release(sequence)
        sequence.overtaken_by = self._limits.max_model_len
        self._waiting[request_id] = sequence
        self._waiting.move_to_end(request_id, last=False)

    def _release(self, sequence: Sequence) -> None:
        self.kv_cache.free(sequence)
        if sequence.slot != NO_SLOT:
            self._free_slots.append(sequence.slot)
        sequence.slot, sequence.computed = NO_SLOT, 0
