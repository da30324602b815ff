import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from slipstream_engine.kernels import reference_lora
from slipstream_engine.kernels.interface import GatedActivation, Lora, RmsNorm
from slipstream_engine.kernels.reference import ReferenceKernels, stored_as
from slipstream_engine.quantization import quantize
from tests.support.recipes import packed

HIGHEST = 7
RANKS = np.int32([[7, 3, 0], [0, 0, 0], [1, 7, 5], [0, 4, 4]])  # [slots, parts]
# Runs of every length, as prompts and decodes give.
ROW_SLOTS = np.int32([0] * 13 + [2, -1, 3, 0, 1, 2, 2] + [-1] * 12 + [3] * 5 + [0] * 4 + [2] * 3)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


class Case:
    def __init__(self, kernels, recipe, inputs, widths):
        self.kernels, self.rng, self.widths = kernels, np.random.default_rng(0), widths
        weights = np.float32(self.rng.normal(size=(sum(widths), inputs)))
        self.matrix = packed(kernels, quantize(weights, recipe))
        self.ranks = RANKS[:, : len(widths)]
        is_used = np.arange(HIGHEST) < self.ranks[..., None]  # [slots, parts, rank]
        self.a = self.normal(*is_used.shape, self.matrix.inputs) * is_used[..., None]
        self.b = self.normal(len(RANKS), HIGHEST, sum(widths))
        self.b *= np.repeat(is_used, widths, axis=1).transpose(0, 2, 1)
        self.x = np.float32(self.normal(len(ROW_SLOTS), inputs))

    def normal(self, *shape):
        return self.rng.normal(size=shape).astype(self.kernels.dtype)

    def run(self, row_slots, rows=slice(None), live=None, **fused):
        x, matrix, stored = self.x[rows], self.matrix, stored_as(self.kernels.dtype, int8=False)
        if row_slots is not None:
            a, b = self.a.reshape(len(RANKS), -1, matrix.inputs).view(stored), self.b.view(stored)
            b = np.stack(list(map(self.kernels.pack_lora, b)))
            # Another layer's slots come first.
            a, b, ranks = (np.concatenate([own[::-1], own]) for own in (a, b, self.ranks))
            lora = Lora(
                a=a,
                b=b,
                ranks=ranks,
                slots=len(RANKS),
                first_slot=np.int32(len(RANKS)),
                widths=self.widths,
                row_slots=np.int32(row_slots),
            )
            matrix = dataclasses.replace(matrix, lora=lora)
        run = jax.jit(lambda *operands: self.kernels.linear(*operands, float32=True, **fused))
        return np.asarray(run(x, matrix, np.int32(live or len(x))))

    def term(self, x):
        a, b = np.float64(self.a[ROW_SLOTS, ..., : x.shape[1]]), np.float64(self.b[ROW_SLOTS])
        shrunk = np.repeat(np.einsum("ri,rpqi->rqp", x, a), self.widths, axis=2)
        return (shrunk * b).sum(axis=1) * (ROW_SLOTS >= 0)[:, None]


@pytest.mark.parametrize(
    ("recipe", "dtype", "inputs", "widths", "gated"),
    [
        ("w8a8", jnp.bfloat16, 100, (70, 13, 50), False),
        ("int8", jnp.float32, 50, (45, 45), True),
        slow("w8a8", jnp.bfloat16, 1100, (96, 96), True),
        slow("int4", jnp.bfloat16, 96, (75, 75), True),
        slow("none", jnp.float32, 64, (128, 32, 32), False),
        slow("none", jnp.bfloat16, 33, (3,), False),
    ],
)
def test_each_row_gets_its_own_adapters_term(kernels_for, recipe, dtype, inputs, widths, gated):
    case = Case(kernels_for(dtype), recipe, inputs, widths)
    norm = RmsNorm(np.float32(case.normal(inputs)), 0.1)
    bias = np.float32(case.normal(sum(widths)))
    residual = np.float32(case.normal(len(case.x), sum(widths) // (2 if gated else 1)))
    gate = GatedActivation("silu") if gated else None

    found = case.run(ROW_SLOTS, norm=norm, bias=bias, gate=gate, residual=residual)

    x = np.float64(case.x)
    term = case.term(x / np.sqrt((x**2).mean(axis=1, keepdims=True) + 0.1) * norm.gain)
    exact = case.run(None, norm=norm) + term + bias
    if gated:
        y, up = np.split(exact, 2, axis=1)
        exact = y * (1 + np.tanh(y / 2)) / 2 * up
    # XLA rounds the input of each product to the model's dtype.
    rounds = case.kernels.name == "reference" and dtype == jnp.bfloat16
    allowed = (1e-2 if rounds else 2e-6) * np.abs(exact).max(axis=1, keepdims=True)
    assert (np.abs(found - residual - exact) <= allowed + 1e-6).all()


@pytest.mark.parametrize(("recipe", "dtype"), [("w8a8", jnp.bfloat16), slow("int8", jnp.float32)])
def test_a_rows_bits_depend_on_no_other_row(kernels_for, recipe, dtype):
    case = Case(kernels_for(dtype), recipe, 200, (75, 75))
    if case.kernels.name == "reference":
        pytest.skip("XLA chooses its own order of summing for each shape")
    fused = {"norm": RmsNorm(case.x[0], 0.1), "gate": GatedActivation("silu")}
    fused["bias"] = case.x[1, :150]
    mixed, base = case.run(ROW_SLOTS, **fused), case.run(None, **fused)

    is_plain = np.isin(ROW_SLOTS, (-1, 1))  # The adapter in slot 1 leaves this matrix alone.
    np.testing.assert_array_equal(mixed[is_plain], base[is_plain])
    for rows in ([5], [36, 13, 2, 41]):
        np.testing.assert_array_equal(case.run(ROW_SLOTS[rows], rows, **fused), mixed[rows])


def test_nan_stays_in_its_row_and_with_its_adapter(kernels_for):
    case = Case(kernels_for(np.float32), "none", 40, (20, 12))
    exact = case.run(None) + case.term(np.float64(case.x))
    case.x[[3, 14, -1]], case.a[2, 1, 0, 0] = np.nan, np.nan

    found = case.run(ROW_SLOTS, live=len(ROW_SLOTS) - 1)[:-1]

    is_spoiled = ((ROW_SLOTS == 2) | np.isnan(case.x[:, 0]))[:-1]
    np.testing.assert_array_equal(~np.isfinite(found).all(axis=1), is_spoiled)
    np.testing.assert_allclose(found[~is_spoiled], exact[:-1][~is_spoiled], atol=1e-4)


def test_xla_visits_tiles_and_blocks_that_are_not_whole(monkeypatch):
    monkeypatch.setattr(reference_lora, "lora_tiling", lambda *_: (16, 3))
    case = Case(ReferenceKernels(np.dtype(np.float32)), "none", 40, (20, 12))
    exact = case.run(None) + case.term(np.float64(case.x))
    np.testing.assert_allclose(case.run(ROW_SLOTS), exact, atol=1e-4)


def test_a_slot_past_the_arrays_is_refused_and_not_read(kernels_for):
    case = Case(kernels_for(np.float32), "none", 40, (20,))
    if case.kernels.name == "reference":
        pytest.skip("XLA keeps every slice within its array")
    with pytest.raises(jax.errors.JaxRuntimeError, match="adapter's slot"):
        case.run([len(RANKS)], [0])
