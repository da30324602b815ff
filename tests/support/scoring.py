"""A model's whole distributions, at the price of two small programs."""

import numpy as np

from slipstream_bench.measures.quality import logprobs_of
from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.options import EngineOptions, SourceOptions
from slipstream_engine.runtime import programs
from slipstream_engine.startup.load import load_executor
from tests.reference import IDS, family_scores

STEP = 16  # So a window spans steps, and keys come from the cache.


def load(model, source=None, **options):
    small = {"device": "cpu", "dtype": "float32", "max_num_seqs": 1, "max_num_batched_tokens": STEP}
    checkpoint = find_model(str(model), SourceOptions(**source or {}))
    only_forward = [programs.Program("forward", STEP)]
    options = EngineOptions(**small | options)
    return load_executor(checkpoint, options, select_programs=lambda _: only_forward)


def score(model, source=None, ids=IDS, **options):
    """[tokens, vocab] logprobs."""
    return np.concatenate(list(logprobs_of(load(model, source, **options), ids)))


def assert_as_transformers(logprobs, name, which="whole"):
    np.testing.assert_allclose(logprobs[:, 3:6], family_scores(name, which), atol=1e-4)
