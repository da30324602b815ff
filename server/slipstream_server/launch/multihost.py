"""Lays a model out over several hosts, and describes this host's part."""

import dataclasses
import functools
import logging
import zlib

from slipstream_engine.checkpoints.draft import find_draft
from slipstream_engine.checkpoints.locate import Checkpoint
from slipstream_engine.errors import SetupError
from slipstream_engine.options import EngineOptions, HostOptions
from slipstream_engine.planning.hardware import MEMORY_BYTES
from slipstream_engine.planning.records import TargetMachine
from slipstream_engine.platform import host
from slipstream_server import worker
from slipstream_server.config.caps import flag_of
from slipstream_server.launch.huge_pages import warn_of_small_pages
from slipstream_server.multihost.member import Member
from slipstream_server.multihost.secret import find_secret
from slipstream_server.service.draft_vocabulary import check_draft_model
from slipstream_server.telemetry.environment import this_environment

log = logging.getLogger(__name__)

# Hosts may keep a draft model under different paths, so its config is compared instead.
_MAY_DIFFER = ("compile_cache", "cpu_threads", "speculative_config")


def member_of_slice(
    model: Checkpoint, options: EngineOptions, hosts: HostOptions, secret: str | None = None
) -> Member:
    """Checks all that it can now, so that a fault shows before any host waits for another."""
    shared = find_secret(secret, hosts)
    check_draft_model(model, options)
    config, options = model.model_config(), model.resolve(options)
    platform, count = host.choose_platform(options.device), hosts.nnodes
    if platform == "cpu":
        chips = max(1, (options.tensor_parallel_size or count) // count)
        free_bytes = host.available_memory() // chips
    elif platform == "tpu" and (generation := host.tpu_generations()[0]) in MEMORY_BYTES:
        chips, free_bytes = host.tpu_chip_count(), MEMORY_BYTES[generation]
        warn_of_small_pages()
    else:
        raise SetupError("--nnodes works on v5e, v6e and the CPU")
    layout = worker.lay_out(
        config, options, TargetMachine(platform, chips * count, free_bytes, count)
    )
    log.info("Layout: %s", layout)
    options = dataclasses.replace(
        options, tensor_parallel_size=layout.tensor_parallel_size, data_parallel_size=1
    )
    packages, draft = this_environment().packages, find_draft(options)
    settings = {
        **{f"the version of {x}": packages.get(x) for x in ("slipstream", "jax", "jaxlib")},
        "--nnodes": count,
        "the model's config": _checksum(config),
        "--speculative-config": layout.memory.limits.speculation,
        "the draft model's config": draft and _checksum((draft.config, draft.options.quantization)),
        **{
            flag_of(name): "the default" if value is None else value
            for name, value in dataclasses.asdict(options).items()
            if name not in _MAY_DIFFER
        },
        "--device": platform,
    }
    return Member(
        hosts=hosts,
        secret=shared,
        settings={name: str(value) for name, value in settings.items()},
        load=functools.partial(worker.open_part, model, options, hosts),
    )


def _checksum(value: object) -> str:
    return f"checksum {zlib.crc32(repr(value).encode()):08x}"
