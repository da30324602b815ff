import collections
import dataclasses

import jax.numpy as jnp
import msgspec
import numpy as np
import pytest

from slipstream_engine.contract import Limits, Row, Sampling, Span, StepPlan
from slipstream_engine.runtime import batch

LIMITS = Limits(
    vocab_size=256,
    max_model_len=64,
    max_sequences=4,
    max_step_tokens=8,
    max_step_rows=4,
    max_prefill_beside_decodes=8,
    page_size=16,
    page_count=8,
)
DRAWING = Sampling(
    temperature=0.5,
    top_k=7,
    top_p=0.75,
    min_p=0.25,
    presence_penalty=1.5,
    logit_bias=((3, 2.0),),
    seed=(5 << 32) + 6,
    choice=2,
    logprobs=3,
)
PLAN = StepPlan(
    spans=(Span(1, 17, (9,), (4, 5)), Span(2, 0, (7, 8, 6), (3,))),
    rows=(Row(0, 1, 17, DRAWING), Row(2, 2, 1, Sampling(), target=6)),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LargerSampling(Sampling):
    added: float = 0.5


def with_a_new_field(record, index, **changes):
    values = record._asdict() if isinstance(record, tuple) else msgspec.structs.asdict(record)
    fields = list(values)
    fields.insert(index, "added")
    return collections.namedtuple("Larger", fields)(added=99, **values | changes)


def larger(sampling):
    names = [field.name for field in dataclasses.fields(sampling) if field.init]
    return LargerSampling(**{name: getattr(sampling, name) for name in names})


def packed(plan):
    return (
        batch.pack_forward(plan, LIMITS, 8),
        batch.pack_sample(plan, LIMITS, 4),
        batch.needs_processors(plan),
        batch.pack_processors(plan, {}, LIMITS, 4),
        batch.pack_biases(plan, 4),
    )


@pytest.mark.parametrize("index", [0, 100], ids=["first", "last"])
def test_a_new_field_in_each_record_changes_no_packed_input(index):
    spans = tuple(with_a_new_field(span, index) for span in PLAN.spans)
    rows = tuple(with_a_new_field(row, index, sampling=larger(row.sampling)) for row in PLAN.rows)
    plan = with_a_new_field(PLAN, index, spans=spans, rows=rows)
    np.testing.assert_equal(packed(plan), packed(PLAN))


def test_each_sampling_parameter_reaches_the_device_under_its_own_name():
    inputs = batch.unpack_sample(jnp.asarray(batch.pack_sample(PLAN, LIMITS, 4)), 4)
    assert {name: column[0].tolist() for name, column in inputs.options._asdict().items()} == {
        "temperature": 0.5,
        "top_k": 7,
        "top_p": 0.75,
        "log_min_p": pytest.approx(np.log(0.25)),
        "seed": [6, 5],
        "choice": 2,
        "position": 17,
        "target": -1,
        "logprobs": 3,
    }
    # A row that scores a target, and a row of padding, keep their token in no slot.
    assert inputs.live_rows == 2 and inputs.slots.tolist() == [1, 4, 4, 4]
    assert inputs.options.target.tolist() == [-1, 6, -1, -1]
    assert inputs.options.logprobs.tolist() == [3, -1, -1, -1]
