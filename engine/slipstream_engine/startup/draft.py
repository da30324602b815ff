"""Loads and checks the draft model of speculative decoding, if there is one."""

import jax

from slipstream_engine.checkpoints.draft import about_the_draft, find_draft
from slipstream_engine.checkpoints.reading import read_checkpoint
from slipstream_engine.kernels.interface import Matrix
from slipstream_engine.models.parameters import Weights
from slipstream_engine.planning.speculation import draft_limits, draft_of, draft_programs
from slipstream_engine.platform.progress import enter_stage
from slipstream_engine.runtime.executor import JaxExecutor
from slipstream_engine.startup.fallbacks import Setup
from slipstream_engine.startup.self_check import check_attention
from slipstream_engine.weights.loader import load_weights

DraftWeights = Weights[Matrix, jax.Array] | None


def check_draft_attention(setup: Setup) -> None:
    """Its heads have other shapes than the main model's, so the kernel could fail on it alone."""
    if model := draft_of(setup.model, setup.options):
        with about_the_draft():
            check_attention(model, draft_limits(model, setup.plan.limits), setup.select_programs)


def load_draft_weights(setup: Setup) -> DraftWeights:
    model, found = draft_of(setup.model, setup.options), find_draft(setup.options)
    if not (model and found):
        return None
    enter_stage("loading the draft model's weights")
    with about_the_draft():
        return load_weights(model, read_checkpoint(found.checkpoint, model.config, found.options))


def draft_executor(setup: Setup, weights: DraftWeights) -> JaxExecutor | None:
    if not ((model := draft_of(setup.model, setup.options)) and weights):
        return None
    return JaxExecutor(
        model,
        draft_limits(model, setup.plan.limits),
        weights,
        select_programs=lambda every: draft_programs(setup.select_programs(every)),
    )
