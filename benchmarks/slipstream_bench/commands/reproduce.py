"""Runs a recipe: measures it on its hardware, or projects it for a TPU that is not here."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Generator, Iterator
from pathlib import Path

import msgspec

from slipstream_bench.load.datasets import read_dataset
from slipstream_bench.measures.load import interleaved
from slipstream_bench.measures.steps.timing import price_steps, time_steps
from slipstream_bench.probes.probes import run_probes
from slipstream_bench.projection.project import Projector
from slipstream_bench.recipes.schema import Recipe, Server, as_arguments
from slipstream_bench.results.records import PLAIN, LoadResult, Projection, Result, public_settings
from slipstream_bench.targets import servers
from slipstream_bench.targets.engines import EngineSpec
from slipstream_bench.targets.mock_executor import SLOTS
from slipstream_bench.targets.peers import launch_peer
from slipstream_bench.targets.random_adapters import adapter_names, with_random_adapters
from slipstream_bench.targets.subprocess_runner import in_subprocess
from slipstream_engine.errors import SetupError
from slipstream_engine.planning.hardware import find_hardware
from slipstream_engine.platform import host

log = logging.getLogger(__name__)

_REQUEST_SECONDS = 3600  # If all requests are sent at once, the last waits for the whole run.


def can_measure(recipe: Recipe) -> bool:
    if not recipe.on_tpu:
        return recipe.hardware == "cpu" or host.gpu_count() > 0
    hardware = find_hardware(recipe.hardware)
    return host.tpu_generations().count(hardware.generation) >= hardware.chips


def measured(recipe: Recipe, peers: Path) -> Generator[Result, None, None]:
    for dataset in {each.dataset for each in recipe.workloads.values()}:
        if dataset:  # Refuse a bad data set before any server starts.
            read_dataset(Path(dataset))
    launches = {name: _launch(recipe, x, peers) for name, x in recipe.servers.items()}
    engines, timed = _engines(recipe), []
    if recipe.steps:
        for engine in engines:
            if recipe.on_tpu:  # The host may have more chips than the recipe's.
                layout = engine.layout_on(find_hardware(recipe.hardware))
                engine = engine.with_flags(tensor_parallel_size=layout.tensor_parallel_size)
            for steps in time_steps(engine, recipe.steps):
                timed.append(steps)
                yield steps
    if recipe.workloads:
        # Servers cannot share a chip. On a CPU they all stay up, so that their rounds interleave.
        together = recipe.hardware == "cpu" and recipe.rounds > 1
        for group in [launches] if together else [{x: launches[x]} for x in launches]:
            yield from _under_load(recipe, group)
    if recipe.hardware == "cpu" and recipe.workloads:  # Check the projector against those runs.
        for steps in timed:
            if not steps.server.get("speculation"):
                yield from _projections(recipe, Projector.from_steps(steps))
    if recipe.probes:
        yield from run_probes(engines[0], recipe.probes, recipe.rounds)
    if recipe.quality:
        from slipstream_bench.measures.quality import measure_quality  # Late, since it imports JAX.

        texts, window = [Path(recipe.quality.text)], recipe.quality.window
        yield from in_subprocess(functools.partial(measure_quality, engines, texts, window))


def projected(recipe: Recipe) -> Generator[Result, None, None]:
    hardware = find_hardware(recipe.hardware)
    for engine in _engines(recipe):
        if recipe.steps:
            yield price_steps(engine, recipe.steps, hardware)
        if recipe.workloads:
            server = recipe.servers[engine.label]
            projector = Projector.on_tpu(engine, hardware, server.acceptance)
            adapters = adapter_names(server.random_adapters or 0)
            yield from _projections(recipe, dataclasses.replace(projector, adapters=adapters))


def _engines(recipe: Recipe) -> list[EngineSpec]:
    return [EngineSpec(label, recipe.model, flags) for label, flags in recipe.engines.items()]


def _projections(recipe: Recipe, projector: Projector) -> Iterator[Projection]:
    for name, workload in recipe.workloads.items():
        log.info("Projecting %s for %s", name, projector.label)
        yield msgspec.structs.replace(projector.project(workload, recipe.price), workload_name=name)


def _under_load(recipe: Recipe, launches: dict[str, servers.Launch]) -> Iterator[LoadResult]:
    with contextlib.ExitStack() as stack:
        targets = []
        for label, launch in launches.items():
            log.info("Starting %s", label)
            if count := recipe.servers[label].random_adapters:
                engine = EngineSpec(label, recipe.model, recipe.engines[label])
                launch = stack.enter_context(with_random_adapters(launch, engine, count))
            targets.append(stack.enter_context(servers.started(launch, label, _REQUEST_SECONDS)))
        for name, workload in recipe.workloads.items():
            # Two workloads may differ only in how they sample, and must not share prompts.
            for result in interleaved(
                targets, workload.reseeded(name), recipe.rounds, recipe.price
            ):
                yield msgspec.structs.replace(result, workload_name=name)
                if result.failed and not result.cut_short:
                    raise SetupError(f"{result.failed} requests to {result.label} failed")


def _launch(recipe: Recipe, server: Server, peers: Path) -> servers.Launch:
    launch = _launch_of_kind(recipe, server, peers)
    return launch._replace(facts={**launch.facts, PLAIN: server.plain}) if server.plain else launch


def _launch_of_kind(recipe: Recipe, server: Server, peers: Path) -> servers.Launch:
    flags = recipe.flags_of(server)
    if server.peer:
        return launch_peer(server, recipe.model, peers)
    if server.waiting_ms:
        replicas, slots = flags.get("data_parallel_size", 1), flags.get("max_num_seqs", SLOTS)
        return servers.mock_executor(replicas, server.waiting_ms, slots)
    environment = dict(server.environment)
    if recipe.on_tpu and (chips := find_hardware(recipe.hardware).chips) < host.tpu_chip_count():
        visible = os.environ.get("TPU_VISIBLE_CHIPS") or ",".join(map(str, range(chips)))
        environment["TPU_VISIBLE_CHIPS"] = ",".join(visible.split(",")[:chips])
    launch = servers.slipstream(recipe.model, as_arguments(flags), environment)
    return launch._replace(facts={"variables": public_settings(server.environment)})
