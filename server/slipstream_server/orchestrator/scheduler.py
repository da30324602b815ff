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

from slipstream_engine.contract import Limits, Row, Span, StepPlan, StepResult
from slipstream_engine.sizes import ceil_div
from slipstream_server.orchestrator.messages import ConstrainedRow, Request, Stats, Update
from slipstream_server.orchestrator.pages import PagePool
from slipstream_server.orchestrator.sequence import Sequence

_LONG_STEPS = 4  # A prompt that fills more steps than this is long,
_SHORTER = 4  # and one that is this many times shorter may pass it,
_LOOK_AHEAD = 256  # from so far back in the queue.


class _Step:
    """A plan being built, and the sequence that each of its rows belongs to."""

    def __init__(self, now: float) -> None:
        self.now = now
        self.spans: list[Span] = []
        self.rows: list[Row] = []
        self.owners: list[Sequence] = []
        self.page_copies: list[tuple[int, int]] = []
        self.tokens = 0
        self.filling: set[bytes] = set()  # The keys of the prompt pages that it completes.

    def add(self, sequence: Sequence, count: int) -> None:
        span, rows = sequence.advance(count, self.tokens)
        self.spans.append(span)
        self.rows += rows
        self.owners += [sequence] * len(rows)
        self.tokens += count


class Scheduler:
    def __init__(self, limits: Limits, *, salt: bytes, prefix_caching: bool = True) -> None:
        self._limits = limits
        self._salt = salt
        self._prefix_caching = prefix_caching
        self._pool = PagePool(limits.page_count)
        self._free_slots = list(reversed(range(limits.max_sequences)))
        # Both are by request id: those that run as they started, and those that wait in turn.
        self._running: dict[int, Sequence] = {}
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._uncommitted: deque[_Step] = deque()
        self._steps = self._preemptions = self._prefix_queries = self._prefix_hits = 0
        self._prefill_tokens = self._output_tokens = 0

    @property
    def is_idle(self) -> bool:
        return not (self._running or self._waiting or self._uncommitted)

    def stats(self) -> Stats:
        return Stats(
            running=len(self._running),
            waiting=len(self._waiting),
            pages_in_use=self._pool.in_use,
            steps=self._steps,
            prefill_tokens=self._prefill_tokens,
            output_tokens=self._output_tokens,
            preemptions=self._preemptions,
            prefix_query_tokens=self._prefix_queries,
            prefix_hit_tokens=self._prefix_hits,
        )

    def add(self, request: Request, now: float = 0) -> None:
        """Here and in `plan`, the time is only for reporting how long a request waited."""
        self._waiting[request.id] = Sequence(request, self._limits, self._salt, now)

    def abort(self, request_id: int) -> None:
        """Ends a request with no further update. One that has already ended is ignored."""
        self._waiting.pop(request_id, None)
        if sequence := self._running.pop(request_id, None):
            self._release(sequence)

    def plan(self, now: float = 0) -> StepPlan | None:
        """The next step, or None if there is nothing to compute until a commit or an arrival."""
        step, long_rope = _Step(now), self._limits.long_rope_above is not None
        if long_rope:
            self._requeue_crossed()
        self._add_decodes(step)
        decodes = step.tokens
        self._add_prefills(step)
        self._prefill_tokens += step.tokens - decodes
        if not step.spans:
            return None
        # Only now, so that no span reads a page which another writes in the same step.
        page_size = self._limits.page_size
        for sequence in self._running.values():
            if sequence.computed // page_size > sequence.published:
                self._publish(sequence)
        self._uncommitted.append(step)
        self._steps += 1
        long_slots = [x.slot for x in self._running.values() if x.is_long] if long_rope else ()
        return StepPlan(
            tuple(step.spans), tuple(step.rows), tuple(step.page_copies), tuple(long_slots)
        )

    def constrained_rows(self) -> list[ConstrainedRow]:
        """Of the latest plan."""
        step, found = self._uncommitted[-1], []
        for index, sequence in enumerate(step.owners):
            request = sequence.request
            if (request.grammar or request.min_tokens) and step.rows[index].target is None:
                too_short = step.rows[index].position + 1 - len(request.prompt) < request.min_tokens
                if request.grammar or too_short:
                    found.append(ConstrainedRow(index, request, too_short))
        return found

    def commit(self, result: StepResult) -> list[Update]:
        """Records the result of the oldest uncommitted plan."""
        step = self._uncommitted.popleft()
        updates = []
        for sequence, row, token, logprobs in zip(step.owners, step.rows, *result, strict=True):
            request_id = sequence.request.id
            if request_id not in self._running and request_id not in self._waiting:
                continue  # It ended while this step ran.
            if update := sequence.record(row, token, logprobs):
                updates.append(update)
                self._output_tokens += len(update.tokens)
                if update.finish:
                    self.abort(request_id)
        return updates

    def _add_decodes(self, step: _Step) -> None:
        page_size, spans, rows, owners = self._limits.page_size, step.spans, step.rows, step.owners
        for sequence in list(self._running.values()):
            # Growing may preempt, but only newer sequences, which are not in the step yet.
            if sequence.is_decoding() and (
                sequence.computed < len(sequence.pages) * page_size or self._grow(sequence)
            ):
                span, row = sequence.decode(len(spans))
                spans.append(span)
                rows.append(row)
                owners.append(sequence)
        step.tokens = len(spans)

    def _add_prefills(self, step: _Step) -> None:
        limits = self._limits
        end = limits.max_step_tokens
        if step.tokens:
            end = min(end, step.tokens + limits.max_prefill_beside_decodes)
        # Whatever has no token on its way by now is still working through its prompt.
        unfinished = [each for each in self._running.values() if not each.pending]
        if not unfinished and step.tokens < end and (first := self._admit(step)):
            unfinished.append(first)
        passing = self._add_short_prompts(step, unfinished, end)
        in_turn = (each for each in unfinished if each not in passing)
        while step.tokens < end and len(step.rows) < limits.max_step_rows:
            sequence = next(in_turn, None) or self._admit(step)
            if sequence is None:
                return
            self._add_chunk(step, sequence, end, limits.max_step_rows)

    def _add_short_prompts(self, step: _Step, started: list[Sequence], end: int) -> list[Sequence]:
        """Adds those that pass a long prompt whose turn it is, and gives them."""
        long = started[0] if started else next(iter(self._waiting.values()), None)
        if long is None or len(long.tokens) <= _LONG_STEPS * (end - step.tokens):
            return []
        end, rows = (step.tokens + end) // 2, (len(step.rows) + self._limits.max_step_rows) // 2
        short, passing = len(long.tokens) // _SHORTER, []
        waiting = itertools.islice(self._waiting.values(), _LOOK_AHEAD * bool(self._free_slots))
        for sequence in [x for x in (*started, *waiting) if len(x.tokens) <= short]:
            if step.tokens >= end or len(step.rows) >= rows:
                break
            if sequence.pending:  # Such as a choice that another has brought along.
                continue
            # One that waits for pages is passed only so often, or it might never get them. One
            # that was preempted may have lost them to such, and is not passed at all.
            may_pass = bool(started) or long.overtaken_by < len(long.tokens)
            free = self._pool.free
            if not (sequence.pages or (may_pass and self._admit(step, sequence))):
                break
            self._add_chunk(step, sequence, end, rows)
            if not started:
                taken = max(1, free - self._pool.free) * self._limits.page_size
                long.overtaken_by += taken + sequence.request.max_tokens
            passing.append(sequence)
        return passing

    def _add_chunk(self, step: _Step, sequence: Sequence, end: int, rows: int) -> None:
        step.add(sequence, min(end - step.tokens, sequence.tokens_within(rows - len(step.rows))))
        step.filling.update(map(sequence.key, self._unpublished(sequence)))
        if sequence.pending and not sequence.generated:
            self._branch(step, sequence)

    def _branch(self, step: _Step, leader: Sequence) -> None:
        """Starts the other choices of a prompt that the step has just completed, as far as there
        is room. They share its full pages, and each gets a copy of the one that it will add to."""
        full = leader.computed // self._limits.page_size
        shared, unfinished = leader.pages[:full], leader.pages[full:]
        for choice in map(self._waiting.get, itertools.count(leader.request.id + 1)):
            has_room = self._free_slots and len(step.rows) < self._limits.max_step_rows
            if not (has_room and choice and choice.is_choice_after(leader)):
                return
            pages = self._pool.take(shared, len(unfinished), spare=len(self._running))
            if pages is None:
                return
            self._start(choice, pages, full, step.now)
            step.page_copies += zip(unfinished, pages[full:], strict=True)
            step.rows.append(choice.branch(leader, step.tokens - 1))
            step.owners.append(choice)

    def _admit(self, step: _Step, sequence: Sequence | None = None) -> Sequence | None:
        """Starts a waiting sequence, or the first, with pages for all its tokens, if it can."""
        sequence = sequence or next(iter(self._waiting.values()), None)
        # A preempted sequence cannot be recomputed until the host has seen its last token.
        if sequence is None or sequence.pending or not self._free_slots:
            return None
        if sequence.has_crossed:
            sequence.choose_factors()
        keys = sequence.reusable_keys() if self._prefix_caching else []
        found = self._pool.find(keys)
        # Prompts that arrive together often start alike. One step's wait computes that start once.
        if len(found) < len(keys) and keys[len(found)] in step.filling:
            return None
        new = ceil_div(len(sequence.tokens), self._limits.page_size) - len(found)
        # Without a spare page for each running sequence, this one would soon be preempted.
        pages = self._pool.take(found, new, spare=len(self._running))
        if pages is None:
            return None
        if sequence.cached_tokens is None:
            self._prefix_queries += len(sequence.tokens)
            self._prefix_hits += len(found) * self._limits.page_size
        self._start(sequence, pages, len(found), step.now)
        return sequence

    def _start(self, sequence: Sequence, pages: tuple[int, ...], found: int, now: float) -> None:
        sequence.start(self._free_slots.pop(), pages, found, now)
        self._running[sequence.request.id] = self._waiting.pop(sequence.request.id)

    def _grow(self, sequence: Sequence) -> bool:
        """Finds one more page, at the cost of the newest sequences, itself included."""
        while sequence.pages:
            if page := self._pool.take((), 1):
                sequence.pages += page
                return True
            self._preempt_newest()
        return False

    def _preempt_newest(self) -> None:
        self._requeue(next(reversed(self._running)))
        self._preemptions += 1

    def _requeue_crossed(self) -> None:
        """None of these has a token on its way, since decoding stops at the threshold."""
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
        self._publish(sequence)
        self._pool.release(sequence.pages)
        self._free_slots.append(sequence.slot)
        sequence.pages, sequence.computed = (), 0

    def _publish(self, sequence: Sequence) -> None:
        for page in self._unpublished(sequence):
            self._pool.publish(sequence.pages[page], sequence.key(page))
            sequence.published += 1

    def _unpublished(self, sequence: Sequence) -> range:
        """Which of its pages are full of known tokens, and not yet offered to the prefix cache."""
        full = min(sequence.computed, len(sequence.tokens)) // self._limits.page_size
        return range(sequence.published, full if self._prefix_caching else 0)
