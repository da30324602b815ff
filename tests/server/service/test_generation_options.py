"""A request's settings reach the replica by name, with nothing to edit on the way."""

import dataclasses
import re
from pathlib import Path

import pytest

import slipstream_server
from slipstream_engine.contract import Row, Sampling, StepPlan
from slipstream_engine.runtime import batch
from slipstream_protos.jetstream_pb2 import DecodeRequest
from slipstream_server.orchestrator.messages import Request
from slipstream_server.service.generation_defaults import GenerationDefaults
from slipstream_server.service.generation_options import generation_options
from slipstream_server.service.request_model import parse
from slipstream_server.service.sampling_params import (
    SAMPLING_FIELDS,
    SamplingParams,
    fields_shared_with,
)
from tests.support.fake_executor import limits


def test_every_field_of_sampling_has_a_source():
    """Fails if a new parameter has one name in `Sampling` and another in `SamplingParams`."""
    set_by_the_service = {"choice", "logit_bias", "logprobs", "seed"}
    names = {field.name for field in dataclasses.fields(Sampling) if field.init}
    assert names - set_by_the_service == SAMPLING_FIELDS


def test_every_request_parameter_is_used():
    """Fails if a new parameter would be accepted and then ignored."""
    source = "".join(x.read_text() for x in Path(slipstream_server.__path__[0]).rglob("*.py"))
    passed_on = SAMPLING_FIELDS | fields_shared_with(Request)
    others = SamplingParams.model_fields.keys() - passed_on
    assert [name for name in others if not re.search(rf"\.{name}\b", source)] == []


@pytest.mark.parametrize("name", sorted(SAMPLING_FIELDS))
def test_each_sampling_parameter_reaches_the_device_and_is_in_the_proto(name):
    def packed(sampling):
        plan = StepPlan((), (Row(0, 0, 0, sampling),))
        arrays = batch.pack_sample(plan, limits(), 1), batch.pack_processors(plan, {}, limits(), 1)
        return [array.tobytes() for array in arrays]

    plain = Sampling(temperature=1.0)
    other = 3 if isinstance(getattr(plain, name), int) else 0.5
    assert packed(dataclasses.replace(plain, **{name: other})) != packed(plain)
    assert name in DecodeRequest.DESCRIPTOR.fields_by_name


def test_given_settings_replace_the_models_defaults():
    defaults = GenerationDefaults(sampling=Sampling(temperature=0.7, top_k=20, top_p=0.8))
    params = parse(SamplingParams, {"top_k": -1, "min_p": 0.1, "top_p": None, "cache_salt": "a"})
    request = generation_options(params, defaults, grammar=None).base_request
    assert request.sampling == Sampling(temperature=0.7, top_k=0, top_p=0.8, min_p=0.1)
    assert request.cache_salt == "salt a"
