"""A fake executor with windowed pages and recurrent states.

Each of those stores the whole context that made it, and must hold just that when it is read.
"""

import dataclasses

from slipstream_engine.contract import Windows
from tests.support.random_load import LongRopeExecutor

KINDS = ["shared window", "own window", "state", "window and state"]


def with_groups(shape, kind, rng):
    """Adds pools that are from just large enough for the longest sequence to a few times that."""
    if "state" in kind:
        shape = dataclasses.replace(shape, state_count=rng.randint(1, 3 * shape.max_sequences))
    if "window" not in kind:
        return shape
    own = 0 if kind == "own window" else None
    windows = Windows(size=rng.randint(1, 20), groups=rng.randint(1, 3), page_count=own)
    shape = dataclasses.replace(shape, windows=windows)
    least = shape.needs(shape.max_model_len, shape.max_step_tokens)
    more = rng.choice([0, 0, 3, 30])
    if own is None:
        return dataclasses.replace(shape, page_count=least.pages + more)
    windows = dataclasses.replace(windows, page_count=least.window_pages + more)
    return dataclasses.replace(shape, windows=windows)


class HybridExecutor(LongRopeExecutor):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.states = {}

    def forward(self, plan):
        super().forward(plan._replace(page_copies=()))
        written, first_token = [], 0
        for span in plan.spans:
            first_token += len(span.tokens)
            context = tuple(self._contexts[first_token - 1])
            written.append(self._slide(span, context) if self.limits.windows else set())
            if self.limits.state_count:
                self._recur(span, context, [x for x in plan.spans if x is not span])
        for span, own in zip(plan.spans, written, strict=True):
            assert own.isdisjoint(span.pages), "two groups have one page"
            for other in (x for x in plan.spans if x is not span):
                assert own.isdisjoint(other.pages + other.window_pages), "a page has two users"
        self.copy_pages(plan)

    def _slide(self, span, context):
        limits, size, groups = self.limits, self.limits.page_size, self.limits.windows.groups
        first, written = max(span.start - limits.windows.size, 0), set()
        pages = -(-len(context) // size) - first // size
        assert len(set(span.window_pages)) == len(span.window_pages) == groups * pages
        assert pages <= limits.window_span(len(span.tokens))
        ids = range(-limits.pools.window_pages, 0) or range(limits.page_count)
        for position in range(first, len(context)):
            for group in range(groups):
                page = span.window_pages[(position // size - first // size) * groups + group]
                assert page in ids
                if position >= span.start:
                    self.cache[page, position % size] = group, context[: position + 1]
                    written.add(page)
                assert self.cache[page, position % size] == (group, context[: position + 1])
        return written

    def _recur(self, span, context, others):
        read, written = span.states
        assert not span.start or self.states[read] == context[: span.start]
        assert 0 <= written < self.limits.state_count
        assert all(written not in other.states for other in others), "a state has two users"
        self.states[written] = context
