"""An executor whose cache holds token ids in place of keys and values.

It reads each context back through the page table, so a wrong, stale or shared page changes the
answer, as it would on a device.
"""

import threading
import time
from types import SimpleNamespace

from slipstream_engine.contract import (
    LAST_SAMPLED,
    EngineInfo,
    Limits,
    Logprobs,
    Speculation,
    StepResult,
)
from tests.support.tiny_model import EOS


def limits(**changes):
    return Limits(
        **{
            "vocab_size": 1001,
            "max_model_len": 64,
            "max_sequences": 4,
            "max_step_tokens": 16,
            "max_step_rows": 8,
            "max_prefill_beside_decodes": 16,
            "page_size": 4,
            "page_count": 64,
        }
        | changes
    )


def speculation(**changes):
    usual = {"max_draft_tokens": 4, "prompt_lookup": (2, 4), "doubling_tokens": 16}
    return Speculation(**usual | changes)


def hashed_token(context):
    return hash(tuple(context)) % 11


def hashed_logprob(context, token):
    return -(hash((*context, token)) % 1000) / 100


def allowed_token(wanted, mask):
    """In place of a forbidden one: a stop, or what ends a JSON value, or the first allowed."""
    if mask is None:
        return wanted
    candidates = (wanted, EOS, *b'"}]', *range(33, 8 * len(mask)), *range(33))
    return next(token for token in candidates if mask[token // 8] >> token % 8 & 1)


class FakeExecutor:
    info = EngineInfo(
        platform="tpu",
        device="fake",
        chips=2,
        dtype="float32",
        quantization="none",
        kv_cache_dtype="float32",
        dummy_weights=False,
        kernels="none",
        weight_bytes=0,
        cache_bytes=0,
    )

    def __init__(self, limits, next_token=hashed_token, step_seconds=0):
        self.limits = limits
        self.next_token = next_token
        self.plans = []
        self.draft = None  # Another of these, as the draft model.
        self.results_read = 0
        self.blocked = False
        self.unblocked = threading.Event()  # Clear it, and steps do not finish.
        self.unblocked.set()
        self._step_seconds = step_seconds
        self.cache = {}
        self._last_tokens = {}

    def execute(self, plan):
        if plan.draft:
            return self.draft.execute(plan._replace(draft=False))
        if plan.spans:
            self.forward(plan)
        return self.sample(plan) if plan.sample else None

    def forward(self, plan):
        self._check(plan)
        self.plans.append(plan)
        self._contexts = []
        for span in plan.spans:
            cells = [
                (span.pages[position // self.limits.page_size], position % self.limits.page_size)
                for position in range(span.start + len(span.tokens))
            ]
            for cell, token in zip(cells[span.start :], span.tokens, strict=True):
                known = self._last_tokens[span.slot] if token == LAST_SAMPLED else token
                self.cache[cell] = self.stored(plan, span, known)
            context = [self.cache[cell] for cell in cells]
            self._contexts += [context[: end + 1] for end in range(span.start, len(cells))]
        self.copy_pages(plan)

    def copy_pages(self, plan):
        for source, copy in plan.page_copies:
            for at in range(self.limits.page_size):
                self.cache[copy, at] = self.cache.get((source, at))

    def stored(self, plan, span, token):
        """What stands for a token's key and value."""
        return token

    def sample(self, plan):
        tokens, logprobs = [], []
        for index, row in enumerate(plan.rows):
            context = self._contexts[row.token_index]
            assert row.position == len(context) - 1
            token = row.target
            if token is None:
                token = allowed_token(self.next_token(context), (plan.masks or {}).get(index))
                # A device keeps any one of the tokens that a step draws for a slot.
                self._last_tokens[row.slot] = None if row.drafts else token
            tokens.append(token)
            asked, logprob = row.sampling.logprobs, hashed_logprob(context, token)
            top = tuple((65 + rank, -0.5 * rank) for rank in range(asked or 0))
            logprobs.append(None if asked is None else Logprobs(logprob, top))

        def result():
            if self._step_seconds:
                time.sleep(self._step_seconds)
            self.blocked = not self.unblocked.is_set()
            if self.blocked:
                self.unblocked.wait()
            self.results_read += 1
            return StepResult(tokens, logprobs)

        return SimpleNamespace(result=result)

    def _check(self, plan):
        limits = self.limits
        assert 0 < sum(len(span.tokens) for span in plan.spans) <= limits.max_step_tokens
        assert len(plan.rows) <= limits.max_step_rows
        assert len({span.slot for span in plan.spans}) == len(plan.spans)
        for span in plan.spans:
            assert span.tokens and 0 <= span.slot < limits.max_sequences
            assert len(set(span.pages)) == len(span.pages)
            assert all(0 <= page < limits.page_count for page in span.pages)
            assert len(span.pages) <= -(-limits.max_model_len // limits.page_size)
            unfinished = set(span.pages[span.start // limits.page_size :])
            for other in plan.spans:
                assert other is span or unfinished.isdisjoint(other.pages), "a page has two users"
