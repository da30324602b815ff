"""A request's settings reach the replica by name, with nothing to edit on the way."""

import dataclasses

from slipstream_engine.contract import Sampling
from slipstream_server.service.generation_defaults import GenerationDefaults
from slipstream_server.service.generation_options import generation_options
from slipstream_server.service.request_model import parse
from slipstream_server.service.sampling_params import SAMPLING_FIELDS, SamplingParams


def test_every_field_of_sampling_has_a_source():
    """Fails if a new parameter has one name in `Sampling` and another in `SamplingParams`."""
    set_by_the_service = {"choice", "logit_bias", "logprobs", "seed"}
    names = {field.name for field in dataclasses.fields(Sampling) if field.init}
    assert names - set_by_the_service == SAMPLING_FIELDS


def test_given_settings_replace_the_models_defaults():
    defaults = GenerationDefaults(sampling=Sampling(temperature=0.7, top_k=20, top_p=0.8))
    params = parse(SamplingParams, {"top_k": -1, "min_p": 0.1, "top_p": None, "cache_salt": "a"})
    request = generation_options(params, defaults, grammar=None).base_request
    assert request.sampling == Sampling(temperature=0.7, top_k=0, top_p=0.8, min_p=0.1)
    assert request.cache_salt == "salt a"
