"""The replicas, as jobs for a supervisor."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from slipstream_engine.checkpoints.identity import ModelIdentity
from slipstream_engine.contract import Executor, Fallback
from slipstream_server.config.options import ServerOptions
from slipstream_server.multihost.member import Member
from slipstream_server.orchestrator.loop import OrchestratorOptions
from slipstream_server.processes.supervisor import Child, Role
from slipstream_server.replica.listener import Door
from slipstream_server.replica.process import MODULE, Start


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """What one replica is to serve, and where."""

    open_executor: Callable[[], Executor] | Member  # It is called in the replica's process.
    environment: Mapping[str, str] = field(default_factory=dict)  # Added to ours.
    cpus: frozenset[int] | None = None
    chips: int = 0  # Zero on a CPU.
    # If this replica cannot open its chips, one takes the place of all, or the user gets advice.
    fallback: "Assignment | None" = None
    remedy: str = ""
    # This takes the place of `open_executor` if the Pallas kernel brings down its process or chip.
    open_with_xla: Callable[[], Executor] | None = None


def queueing_of(options: ServerOptions) -> OrchestratorOptions:
    return OrchestratorOptions(
        max_queued_requests=options.max_queued_requests,
        prefix_caching=options.enable_prefix_caching,
    )


def replica_roles(
    assignments: Sequence[Assignment],
    doors: Sequence[Door],
    options: ServerOptions,
    identity: ModelIdentity,
    fallbacks: Mapping[Fallback, str],
) -> list[Role]:
    """`identity` is the very object in the checkpoint that the assignments open."""

    def start(index: int, child: Child) -> Start:
        return Start(
            open_executor=assignments[index].open_executor,
            identity=identity,
            queueing=queueing_of(options),
            step_timeout=options.step_timeout,
            host_timeout=options.host_timeout,
            cpus=assignments[index].cpus,
            log_format=options.log_format,
            quiet=index > 0 and not child.restarts,
            fallbacks=dict(fallbacks),
            restarts=child.restarts,
            context=child.engine.limits.max_model_len if child.engine else 0,
        )

    return [
        Role(
            name=f"replica {index}",
            module=MODULE,
            start=functools.partial(start, index),
            sockets=[door.inside],
            environment=assignment.environment,
            identity=identity,
            start_timeout=options.start_timeout,
            opening_timeout=options.opening_timeout,
        )
        for index, (assignment, door) in enumerate(zip(assignments, doors, strict=True))
    ]
