"""Start-up fallbacks: drop a compiler option, replace the Pallas kernel, or shrink the KV cache.

A fallback costs speed or context length, never correctness. Explicit flags are never overridden.
"""

import dataclasses
import logging
from dataclasses import dataclass, field

import jax
import numpy as np
from jax.sharding import PartitionSpec

from slipstream_engine.contract import Fallback
from slipstream_engine.errors import OutOfMemory, ProgramError, SetupError, first_line
from slipstream_engine.kernels.select import select_kernels
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.memory import DoesNotFit, plan_memory
from slipstream_engine.planning.records import MemoryPlan
from slipstream_engine.runtime import programs
from slipstream_engine.sizes import format_bytes
from slipstream_engine.weights.model import Model

log = logging.getLogger(__name__)

# The share of the previous cache that each retry keeps. Retries recompile, so there are few.
_SHARES_KEPT = (0.9, 0.75, 0.5, 0.5)


@dataclass(frozen=True)
class Setup:
    """The model and the memory plan for the next attempt at start-up."""

    model: Model
    plan: MemoryPlan
    options: EngineOptions
    free_bytes: int  # Free on each device, before the weights are loaded.
    select_programs: programs.ProgramFilter = list
    hosts: int = 1  # The model spans so many hosts, though a trainer's job may have more.
    fallbacks: dict[Fallback, str] = field(default_factory=dict)
    shrinks: int = 0


def without_refused_options(setup: Setup) -> Setup:
    """Tries each compiler option on an empty program, because compilers' versions differ."""
    model, kept, refusals = setup.model, {}, []
    for name, value in model.compiler_options.items():
        trial = dataclasses.replace(model, compiler_options={name: value})
        try:
            programs.lower(
                trial, abs, (model.replicated((1,), np.int32),), PartitionSpec()
            ).compile()
        except jax.errors.JaxRuntimeError as error:
            refusals.append(f"{name} ({first_line(error)})")
        else:
            kept[name] = value
    if not refusals:
        return setup
    changed = dataclasses.replace(setup, model=dataclasses.replace(model, compiler_options=kept))
    warning = f"Compiling without {' and '.join(refusals)}. Programs may be slower or larger."
    return _with_warning(setup, changed, "compiler_options", warning)


def next_setup(setup: Setup, error: ProgramError) -> Setup:
    """Returns the next setup to try. If there is none, raises the error with its remedy."""
    return _shrunk(setup, error) if isinstance(error, OutOfMemory) else _with_xla(setup, error)


def _with_xla(setup: Setup, error: ProgramError) -> Setup:
    model, options = setup.model, setup.options
    if "kernels" in setup.fallbacks and error.while_running:
        raise SetupError(f"{error}, perhaps since the Pallas kernel halted the chip") from error
    if model.kernels.name != "pallas":
        raise error
    if options.tpu_kernels == "pallas":
        raise SetupError(f"{error}; --tpu-kernels auto or xla serves without it") from error
    _check_hosts_agree(setup, error, "--tpu-kernels xla")
    options = dataclasses.replace(options, tpu_kernels="xla")
    model = dataclasses.replace(model, kernels=select_kernels("tpu", model.dtype, options))
    changed = dataclasses.replace(setup, model=model, options=options)
    changed = _replanned(changed, error, setup.plan.cache_bytes if setup.shrinks else None)
    warning = f"Serving with XLA's kernels, which are slower, since {error}."
    return _with_warning(setup, changed, "kernels", warning)


def _shrunk(setup: Setup, error: OutOfMemory) -> Setup:
    cache_bytes = setup.plan.cache_bytes
    if setup.options.kv_cache_memory_bytes is not None:
        raise SetupError(f"{error}; lower --kv-cache-memory-bytes, or leave it out") from error
    if setup.shrinks == len(_SHARES_KEPT):
        raise SetupError(
            f"{error}, even with a cache of {format_bytes(cache_bytes)} a device; "
            "lower --max-num-batched-tokens or --max-num-seqs"
        ) from error
    unplanned = 0 if setup.shrinks else error.unplanned_bytes  # The first shrink has made room.
    kept = int(max(0, cache_bytes - unplanned) * _SHARES_KEPT[setup.shrinks])
    _check_hosts_agree(setup, error, f"--kv-cache-memory-bytes {kept}")
    changed = _replanned(dataclasses.replace(setup, shrinks=setup.shrinks + 1), error, kept)
    before, after = format_bytes(cache_bytes), format_bytes(changed.plan.cache_bytes)
    warning = f"The cache shrinks from {before} to {after} a device, since {error}."
    return _with_warning(setup, changed, "cache_size", warning)


def _check_hosts_agree(setup: Setup, error: ProgramError, remedy: str) -> None:
    """Refuses a retry on one host alone, which would enter different collectives from the rest."""
    if error.while_running and setup.hosts > 1:
        raise SetupError(f"{error}; give every host {remedy}") from error


def _replanned(setup: Setup, error: SetupError, max_cache_bytes: int | None) -> Setup:
    try:
        plan = plan_memory(setup.model, setup.options, setup.free_bytes, max_cache_bytes)
    except DoesNotFit as refusal:
        remedy = f"; it may fit with --max-model-len {refusal.context}" * bool(refusal.context)
        raise SetupError(f"{error}, and then {refusal}{remedy}") from error
    return dataclasses.replace(setup, plan=plan)


def _with_warning(before: Setup, after: Setup, kind: Fallback, warning: str) -> Setup:
    """Logs a fallback's warning, and returns `after` with a record of it."""
    if (context := after.plan.limits.max_model_len) < before.plan.limits.max_model_len:
        warning += f" The context is now {context} tokens."
    log.warning("%s", warning)
    return dataclasses.replace(after, fallbacks=after.fallbacks | {kind: warning})
