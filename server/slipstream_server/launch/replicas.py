"""How to start the replicas."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from slipstream_engine.checkpoints.identity import ModelIdentity
from slipstream_engine.contract import Executor, Fallback
from slipstream_server.multihost.member import Member
from slipstream_server.processes.supervisor import Child, ChildSpec, Supervisor
from slipstream_server.replica.adapters import ReadFiles
from slipstream_server.replica.process import MODULE, ReplicaArguments


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """What one replica is to serve, and where."""

    open_executor: Callable[[], Executor] | Member  # It is called in the replica's process.
    environment: Mapping[str, str] = field(default_factory=dict)  # These are added to ours.
    cpus: frozenset[int] | None = None
    chips: int = 0  # It is zero on a CPU.
    # If this replica cannot open its chips, one takes the place of all, or the user gets advice.
    fallback: "Assignment | None" = None
    remedy: str = ""
    # This takes the place of `open_executor` if the Pallas kernel brings down its process or chip.
    open_with_xla: Callable[[], Executor] | None = None


def replica_specs(
    supervisor: Supervisor,
    assignments: Sequence[Assignment],
    identity: ModelIdentity,
    fallbacks: Mapping[Fallback, str],
    read_adapter: ReadFiles | None = None,
) -> list[ChildSpec]:
    """`identity` is the very object in the checkpoint that the assignments open."""
    options = supervisor.options

    def arguments(index: int, child: Child) -> ReplicaArguments:
        return ReplicaArguments(
            open_executor=assignments[index].open_executor,
            identity=identity,
            options=options,
            cpus=assignments[index].cpus,
            quiet=index > 0 and not child.restarts,
            fallbacks=dict(fallbacks),
            restarts=child.restarts,
            promised_context=child.engine.limits.max_model_len if child.engine else 0,
            read_adapter=read_adapter,
        )

    return [
        ChildSpec(
            name=f"replica {index}",
            module=MODULE,
            arguments=functools.partial(arguments, index),
            sockets=[supervisor.listeners[index].server_end],
            environment=assignment.environment,
            identity=identity,
            start_timeout=options.start_timeout,
            opening_timeout=options.opening_timeout,
        )
        for index, assignment in enumerate(assignments)
    ]
