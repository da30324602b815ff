"""The replicas' first start, and the fallbacks that take new processes."""

import dataclasses
import logging
from collections.abc import Collection, Sequence

from slipstream_engine.checkpoints.identity import ModelIdentity
from slipstream_engine.contract import PROGRAM_FAULT_WARNING, Fallback
from slipstream_engine.errors import SetupError
from slipstream_server.config.options import ServerOptions
from slipstream_server.launch.replicas import Assignment, replica_roles
from slipstream_server.processes.control import Engine
from slipstream_server.processes.supervisor import Child, Supervisor
from slipstream_server.replica.listener import Door

log = logging.getLogger(__name__)


def start_replicas(
    supervisor: Supervisor,
    assignments: Sequence[Assignment],
    doors: Sequence[Door],
    options: ServerOptions,
    identity: ModelIdentity,
) -> list[Engine]:
    """What each has loaded, once all are ready. If they become one, it has the first door."""
    taken: dict[Fallback, str] = {}
    while True:
        roles = replica_roles(assignments, doors[: len(assignments)], options, identity, taken)
        replicas = list(map(supervisor.add, roles))
        try:
            supervisor.await_ready(replicas)
            break
        except SetupError as error:
            if (culprit := supervisor.culprit) not in replicas:
                raise
            assert culprit
            failed = assignments[replicas.index(culprit)]
            kind, warning, assignments = _next_fallback(assignments, failed, culprit, taken, error)
        log.warning("%s", warning)
        taken[kind] = warning
        supervisor.remove(replicas)
    engines = [replica.engine for replica in replicas if replica.engine]
    _warn_for_other_replicas(engines)
    return engines


def _next_fallback(
    assignments: Sequence[Assignment],
    failed: Assignment,
    culprit: Child,
    taken: Collection[Fallback],
    error: SetupError,
) -> tuple[Fallback, str, list[Assignment]]:
    """What to give up, the warning, and the replicas to try next. Or else it raises the error."""
    stage = culprit.stage
    # An error in the check may mean a halted chip. A later one has had its fallbacks already.
    in_a_kernel = stage.checks_kernels or (stage.runs_programs and not culprit.gave_a_cause)
    if in_a_kernel and failed.open_with_xla:
        warning = f"Starting again with XLA's attention, which is slower, since {error}"
        return "kernels", warning, list(map(_with_xla, assignments))
    # If XLA fails as Pallas did, the chips are the likelier cause.
    if failed.fallback and (stage.opens_devices or (in_a_kernel and "kernels" in taken)):
        warning = (
            "Falling back to one replica, which is projected to be slower, since "
            f"{len(assignments)} could not each use chips of their own: {error}"
        )
        return "layout", warning, [failed.fallback]
    remedy = failed.remedy if stage.opens_devices else ""
    raise SetupError(". ".join(filter(None, (str(error), remedy)))) from None


def _with_xla(assignment: Assignment) -> Assignment:
    assert assignment.open_with_xla
    return dataclasses.replace(
        assignment,
        open_executor=assignment.open_with_xla,
        open_with_xla=None,
        fallback=assignment.fallback and _with_xla(assignment.fallback),
    )


def _warn_for_other_replicas(engines: Sequence[Engine]) -> None:
    """Only the first replica has logged its own warnings."""
    said: set[str] = set()
    for index, engine in enumerate(engines):
        faults = {x: PROGRAM_FAULT_WARNING.format(x) for x in engine.info.program_faults}
        for subject, warning in (*engine.info.fallbacks.items(), *faults.items()):
            if index and subject not in said:
                log.warning("Replica %d: %s", index, warning)
            said.add(subject)
