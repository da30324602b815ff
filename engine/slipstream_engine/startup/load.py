"""Loads a model into a warmed-up executor, taking fallbacks where the device needs them."""

import dataclasses
import gc
import logging
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from slipstream_engine.checkpoints.locate import Checkpoint, find_model
from slipstream_engine.checkpoints.reading import read_checkpoint
from slipstream_engine.contract import PROGRAM_FAULT_WARNING
from slipstream_engine.errors import OutOfMemory, ProgramError, first_line
from slipstream_engine.kernels.interface import Matrix
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.models.parameters import Weights
from slipstream_engine.options import EngineOptions, HostOptions
from slipstream_engine.planning import audit
from slipstream_engine.planning.hardware import CHIPS
from slipstream_engine.planning.layout import choose_layout
from slipstream_engine.planning.records import MemoryPlan, TargetMachine
from slipstream_engine.platform import compile_cache, devices, host
from slipstream_engine.platform.progress import enter_stage
from slipstream_engine.runtime import compilation, programs
from slipstream_engine.runtime.executor import JaxExecutor
from slipstream_engine.runtime.pooling_executor import PoolingExecutor
from slipstream_engine.startup import draft, fallbacks
from slipstream_engine.startup.delta_net_check import check_delta_net
from slipstream_engine.startup.expert_check import check_experts
from slipstream_engine.startup.fallbacks import Setup
from slipstream_engine.startup.self_check import check_attention
from slipstream_engine.weights import sharding
from slipstream_engine.weights.loader import load_weights
from slipstream_engine.weights.model import make_model

log = logging.getLogger(__name__)


def load_executor(
    source: str | Checkpoint,
    options: EngineOptions,
    hosts: HostOptions = HostOptions(),
    select_programs: programs.ProgramFilter = list,
) -> JaxExecutor:
    """Loads a model, by its name or as `find_model` found it, and runs every program once."""
    checkpoint = find_model(source) if isinstance(source, str) else source
    config, options = checkpoint.model_config(), checkpoint.resolve(options)
    sharding.check_shard_count(config, options.tensor_parallel_size or 1)
    platform = host.choose_platform(options.device)
    enter_stage(f"opening the {platform.upper()}", "open_devices")
    found = devices.open_devices(options.device, options.tensor_parallel_size or 1, hosts)
    compile_cache.configure(enabled=options.compile_cache)
    if platform == "tpu":  # The supervisor falls back from wrong pinning if this stage fails.
        devices.check_links(found, options.tensor_parallel_size or 1)
    machine = machine_of(platform, found, hosts.nnodes)
    enter_stage("planning the memory")
    layout = choose_layout(config, options, machine)
    if (size := layout.tensor_parallel_size) < len(found):
        log.warning("Using %d of %d devices; see --data-parallel-size", size, len(found))
    mesh = devices.mesh_of(found[:size])
    return load_on_mesh(checkpoint, config, options, mesh, machine, layout.memory, select_programs)


def load_on_mesh(
    checkpoint: Checkpoint,
    config: ModelConfig,
    options: EngineOptions,
    mesh: Mesh,
    machine: TargetMachine,
    memory: MemoryPlan,
    select_programs: programs.ProgramFilter = list,
) -> JaxExecutor:
    """The part of a load that changes none of the process's settings."""
    if memory.notice:
        log.warning("%s", memory.notice)
    model = make_model(config, mesh, machine.platform, options)
    setup = _checked(
        Setup(model, memory, options, machine.free_bytes, select_programs, machine.hosts)
    )
    enter_stage("loading the weights")
    weights = load_weights(setup.model, read_checkpoint(checkpoint, config, options))
    draft_weights = draft.load_draft_weights(setup)
    while True:
        try:
            executor = _warmed_up(setup, weights, draft_weights)
            break
        except ProgramError as error:
            setup = fallbacks.next_setup(setup, error)
        gc.collect()  # Free this attempt's arrays and programs for the next one.
        setup = _checked(setup)
    host.trim_heap()
    return executor


def machine_of(platform: str, found: Sequence[Any], hosts: int = 1) -> TargetMachine:
    generation = next(iter(host.tpu_generations()), None) if platform == "tpu" else None
    free_bytes, known = devices.free_memory(found), generation if generation in CHIPS else None
    return TargetMachine(platform, len(found), free_bytes, hosts, generation=known)


def _checked(setup: Setup) -> Setup:
    """Returns the first setup that passes the kernels' self-checks. A CPU relies on the tests."""
    if setup.model.platform == "cpu":
        return fallbacks.without_refused_options(setup)
    with compile_cache.compile_lock(repr((setup.model.config, setup.options))):
        enter_stage("trying the compiler's options")
        setup = fallbacks.without_refused_options(setup)
        check_experts(setup.model)  # They run in XLA already, so no fallback would help.
        while True:
            try:
                check_attention(setup.model, setup.plan.limits, setup.select_programs)
                check_delta_net(setup.model, setup.plan.limits, setup.select_programs)
                draft.check_draft_attention(setup)
                return setup
            except ProgramError as error:
                setup = fallbacks.next_setup(setup, error)


def _warmed_up(
    setup: Setup, weights: Weights[Matrix, jax.Array], draft_weights: draft.DraftWeights
) -> JaxExecutor:
    with compilation.as_program_errors(setup.model, running=True):
        dummy = setup.options.load_format == "dummy"
        kind = PoolingExecutor if setup.model.config.pooling else JaxExecutor
        executor = kind(
            setup.model,
            setup.plan.limits,
            weights,
            dummy=dummy,
            select_programs=setup.select_programs,
        )
        executor.draft = draft.draft_executor(setup, draft_weights)
    try:
        with compilation.as_program_errors(setup.model, running=True):
            devices.wait_for_hosts(setup.model.mesh)
            executor.warm_up()
    except OutOfMemory as error:
        error.unplanned_bytes = audit.unplanned_bytes(setup.plan, executor.programs)
        raise
    faults = () if setup.model.platform == "cpu" else _audited(setup, executor)
    draft_info = executor.draft.info if executor.draft else None
    executor.info = dataclasses.replace(
        executor.info,
        fallbacks=setup.fallbacks,
        program_faults=faults,
        draft_bytes=draft_info.weight_bytes + draft_info.cache_bytes if draft_info else 0,
    )
    return executor


def _audited(setup: Setup, executor: JaxExecutor) -> tuple[str, ...]:
    enter_stage("auditing the programs")
    try:
        faults = audit.at_start_up(setup.model, setup.plan, executor.programs)
    except Exception as error:  # The audit parses HLO text, and its failure must not stop serving.
        log.warning("The compiled programs could not be audited (%s).", first_line(error))
        return ()
    for fault in faults:
        log.warning("%s", PROGRAM_FAULT_WARNING.format(fault))
    return faults
