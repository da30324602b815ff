"""Seeded ragged batches for any attention kernel, and dense attention in NumPy to judge them."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from slipstream_engine.kernels.interface import Rotation, Scoring, Spans

SEQUENCES, SPANS = 5, 6
NO_PAGE = 10**6  # In the page table past a sequence's end. Following it would be a wild read.


@dataclass(frozen=True, kw_only=True)
class Case:
    heads: int
    kv_heads: int
    head_size: int
    page_size: int
    dtype: str = "float32"
    int8: bool = False
    window: int | None = None
    soft_cap: float | None = None
    sinks: bool = False
    tokens: int = 160  # The bucket.
    steps: int = 6
    seed: int = 0

    def __str__(self):
        extras = [self.dtype, "int8" * self.int8, "window" * bool(self.window)]
        extras += ["cap" * bool(self.soft_cap), "sinks" * self.sinks]
        return "-".join([f"{self.heads}on{self.kv_heads}x{self.head_size}", *filter(None, extras)])


class Batches:
    """Five sequences grow over several steps, in shuffled pages of a cache that is full of NaN.

    Sequence 0 grows fastest, and sequence 1 starts from its first page as from a prefix cache.
    The pages behind a window are replaced by one that nobody has written.
    """

    def __init__(self, case):
        self.case, rng = case, np.random.default_rng(case.seed)
        self.steps, lengths = self._draw_steps(rng)
        shape = (case.heads + 2 * case.kv_heads, case.head_size)
        self.qkv = [rng.normal(size=(length, *shape)).astype(case.dtype) for length in lengths]
        self.qkv[1][: case.page_size] = self.qkv[0][: case.page_size]
        self.qkv[2][:, -1] = 0  # A value head of zeros.
        self.angles = rng.uniform(0, 6, (max(lengths), case.head_size // 2))
        width = max(lengths) // case.page_size + 2
        self.table = rng.permutation(SEQUENCES * width).reshape(SEQUENCES, width).astype(np.int32)
        self.foreign_page, self.table[1, 0] = self.table[1, 0], self.table[0, 0]
        self.sinks = np.float32(rng.normal(2, 3, case.heads)) if case.sinks else None

    def _draw_steps(self, rng):
        """Each step is a list of (sequence, first position, count)."""
        page, steps, done = self.case.page_size, [], [0, self.case.page_size, 0, 0, 0]
        for step in range(self.case.steps):
            counts, room = {}, self.case.tokens - (step % 2) * rng.integers(1, 9)
            for index in rng.permutation(range(1 if done[0] >= page else 2, SEQUENCES)):
                to_edge = page - done[index] % page
                count = rng.choice([1, 1, 1, 2, 17, to_edge - 1, to_edge, to_edge + 1])
                if 0 < count < room - self.case.tokens // 4:
                    counts[index], room = count, room - count
            if done[0] >= page and done[1] == page:  # The shared page is ready, and still unused.
                counts.setdefault(1, 1)
                room -= 1
            counts[0] = 1 if step >= self.case.steps - 2 else room
            if step == self.case.steps - 1:
                counts = {0: 1}  # One token, and the rest is padding.
            steps.append([(i, done[i], counts[i]) for i in rng.permutation(list(counts))])
            for index, count in counts.items():
                done[index] += count
        assert done[1] > page, "this seed never uses the shared page"
        return steps, done

    def dense(self):
        """What each real token of each step should get, [tokens, heads * head_size]."""
        whole = [self._attend(np.float64(qkv)) for qkv in self.qkv]
        spans = [span for step in self.steps for span in step]
        return np.concatenate([whole[index][first : first + n] for index, first, n in spans])

    def _attend(self, qkv):
        case, half = self.case, self.case.head_size // 2
        heads, group = case.heads, case.heads // case.kv_heads
        turned = (qkv[..., :half] + 1j * qkv[..., half:]) * np.exp(
            1j * self.angles[: len(qkv), None]
        )
        turned = np.concatenate([turned.real, turned.imag], axis=-1).swapaxes(0, 1)
        keys = np.repeat(turned[heads : heads + case.kv_heads], group, axis=0)
        values = np.repeat(qkv.swapaxes(0, 1)[heads + case.kv_heads :], group, axis=0)
        scores = turned[:heads] @ keys.swapaxes(1, 2) / np.sqrt(case.head_size)
        if case.soft_cap:
            scores = case.soft_cap * np.tanh(scores / case.soft_cap)
        too_old = np.tri(len(qkv), k=-case.window) if case.window else 0
        weights = np.exp(scores) * (np.tri(len(qkv)) - too_old)
        sunk = np.exp(np.float64(self.sinks))[:, None, None] if case.sinks else 0
        mixed = weights / (weights.sum(-1, keepdims=True) + sunk) @ values
        return mixed.swapaxes(0, 1).reshape(len(qkv), heads * case.head_size)

    def through(self, kernels, activations=None):
        """What the kernels give, in the same form. They fill their own cache."""
        attend, pages, found = self.program(kernels), self.pages(kernels), []
        for step in self.steps:
            pages, mixed = attend(pages, *self.inputs(step, activations))
            found.append(np.float32(mixed)[: sum(count for *_, count in step)])
        return np.concatenate(found)

    def program(self, kernels):
        scoring = Scoring(window=self.case.window, soft_cap=self.case.soft_cap)

        def attend(pages, qkv, rotation, spans):
            # Reversed, since the TPU compiler refuses the kernel's own result as a program's.
            return kernels.attend(qkv, rotation, pages, spans, scoring, self.sinks)[::-1]

        return jax.jit(attend, donate_argnums=0)

    def pages(self, kernels):
        case = self.case
        page = kernels.page_type(case.kv_heads, case.head_size, case.page_size, int8=case.int8)
        return jax.tree.map(lambda x: _all_ones((self.table.size, *x.shape), x.dtype), page)

    def inputs(self, step, activations=None):
        case = self.case
        tokens = [(index, first + at) for index, first, count in step for at in range(count)]
        positions = _padded(np.int32([position for _, position in tokens]), case.tokens, 0)
        starts = np.cumsum([0, *(count for *_, count in step)], dtype=np.int32)
        page_starts = np.arange(self.table.shape[1]) * case.page_size
        table = [np.where(page_starts < a + n, self.table[i], NO_PAGE) for i, a, n in step]
        for row, (_, first, _) in zip(table, step, strict=True):
            row[page_starts + case.page_size <= first - (case.window or first)] = self.foreign_page
        spans = Spans(
            np.int32(len(step)),
            _padded(starts, SPANS + 1, len(tokens)),
            positions,
            _padded(table, SPANS, NO_PAGE),
        )
        x = _padded([self.qkv[index][at].ravel() for index, at in tokens], case.tokens, np.nan)
        angles = self.angles[positions]
        rotation = Rotation(*np.float32([np.cos(angles), np.sin(angles)]))
        return x.astype(activations or case.dtype), rotation, spans


def _all_ones(shape, dtype):
    """With every bit set, which is NaN in any float."""
    return jnp.asarray(np.full((*shape, dtype.itemsize), 255, np.uint8).view(dtype)[..., 0])


def _padded(rows, length, fill):
    rows = np.asarray(rows)
    return np.concatenate([rows, np.full((length - len(rows), *rows.shape[1:]), fill, rows.dtype)])
