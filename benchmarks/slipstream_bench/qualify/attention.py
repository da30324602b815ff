"""The stage that runs the kernels' self-checks, with no weights."""

import dataclasses
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from slipstream_bench.qualify.stage import Findings, StageContext, log_error
from slipstream_bench.results.records import Check
from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.errors import SetupError
from slipstream_engine.platform import host
from slipstream_engine.platform.progress import enter_stage

if TYPE_CHECKING:
    from slipstream_engine.startup.fallbacks import Setup

_CACHE_BYTES = 4 * 2**30  # Without a cap, a single layer would get all the device's memory.


def self_check(cases: Mapping[str, EngineSpec], context: StageContext) -> Findings:
    yield _open_device(next(iter(cases.values())))
    for subject, engine in cases.items():
        try:
            setup = on_one_device(context.on_working_kernels(engine))
        except SetupError as error:
            yield Check(subject, "failed", str(error))
            continue
        for name, warning in setup.fallbacks.items():
            yield Check(f"{subject}, fallback: {name}", "degraded", warning)
        yield checked(subject, setup)


def checked(subject: str, setup: "Setup") -> Check:
    from slipstream_engine.startup.delta_net_check import check_delta_net
    from slipstream_engine.startup.expert_check import check_experts
    from slipstream_engine.startup.self_check import check_attention  # Late, since they import JAX.

    enter_stage(f"checking {subject}")
    start = time.monotonic()
    try:
        error = check_attention(setup.model, setup.plan.limits)
        check_delta_net(setup.model, setup.plan.limits)
        check_experts(setup.model)
    except SetupError as fault:
        log_error(fault)
        return Check(subject, "failed", str(fault))
    figures = {"largest error": error, "seconds": time.monotonic() - start}
    return Check(subject, "passed", f"{setup.model.kernels.name} kernels", figures)


def on_one_device(engine: EngineSpec) -> "Setup":
    """Builds a model with one layer of each kind and no weights, which fits any device."""
    from slipstream_engine.planning.memory import plan_memory
    from slipstream_engine.platform import compile_cache, devices
    from slipstream_engine.startup import fallbacks  # Late, since they import JAX.
    from slipstream_engine.weights.model import make_model

    options, first = engine.options, devices.open_devices(engine.options.device, 1)[:1]
    compile_cache.configure(enabled=options.compile_cache)
    kinds = (*engine.config.attention_kinds, engine.config.delta_net)
    config = dataclasses.replace(engine.config, attention=tuple(filter(None, kinds)))
    platform, free = host.choose_platform(options.device), devices.free_memory(first)
    model = make_model(config, devices.mesh_of(first), platform, options)
    plan = plan_memory(model, options, free, _CACHE_BYTES)
    # Otherwise the kernel would get the blame for an option that this libtpu does not know.
    return fallbacks.without_refused_options(fallbacks.Setup(model, plan, options, free))


def _open_device(engine: EngineSpec) -> Check:
    from slipstream_engine.platform import devices  # Late, since it imports JAX.

    enter_stage("opening the devices")
    start = time.monotonic()
    found = devices.open_devices(engine.options.device, 1)
    figures = {"seconds": time.monotonic() - start, "free GiB": devices.free_memory(found) / 2**30}
    return Check("opening", "passed", f"{len(found)} x {found[0].device_kind}", figures)
