"""The replicas' first start, and the fallbacks that take new processes."""

import dataclasses
import logging
from collections.abc import Collection, Sequence

from slipstream_engine.checkpoints.identity import ModelIdentity
from slipstream_engine.contract import PROGRAM_FAULT_WARNING, Fallback
from slipstream_engine.errors import SetupError
from slipstream_server.launch.replicas import Assignment, replica_specs
from slipstream_server.processes.control import LoadedEngine
from slipstream_server.processes.supervisor import Child, Supervisor
from slipstream_server.replica.adapters import ReadFiles

log = logging.getLogger(__name__)


def start_replicas(
    supervisor: Supervisor,
    assignments: Sequence[Assignment],
    identity: ModelIdentity,
    read_adapter: ReadFiles | None = None,
) -> list[LoadedEngine]:
    """Returns what each has loaded. After a fallback to one replica, it has the first listener."""
    taken: dict[Fallback, str] = {}
    while True:
        specs = replica_specs(supervisor, assignments, identity, taken, read_adapter)
        replicas = list(map(supervisor.add, specs))
        try:
            supervisor.await_ready(replicas)
            break
        except SetupError as error:
            if not (child := supervisor.failed_at_start) or child not in replicas:
                raise
            failed = assignments[replicas.index(child)]
            kind, warning, assignments = _next_fallback(assignments, failed, child, taken, error)
        log.warning("%s", warning)
        taken[kind] = warning
        supervisor.remove(replicas)
    engines = [replica.engine for replica in replicas if replica.engine]
    _warn_for_other_replicas(engines)
    return engines


def _next_fallback(
    assignments: Sequence[Assignment],
    failed: Assignment,
    child: Child,
    taken: Collection[Fallback],
    error: SetupError,
) -> tuple[Fallback, str, list[Assignment]]:
    """Returns what to give up, the warning and the replicas to try next, or raises the error."""
    kind = child.stage.kind
    # An error in the check may mean a halted chip. A later one has had its fallbacks already.
    in_a_kernel = kind == "check_kernels" or (kind == "run_programs" and not child.gave_a_cause)
    if in_a_kernel and failed.open_with_xla:
        warning = f"Starting again with XLA's attention, which is slower, since {error}"
        return "kernels", warning, list(map(_with_xla, assignments))
    # If XLA fails as Pallas did, the chips are the likelier cause.
    if failed.fallback and (kind == "open_devices" or (in_a_kernel and "kernels" in taken)):
        warning = (
            "Falling back to one replica, which is projected to be slower, since "
            f"{len(assignments)} could not each use chips of their own: {error}"
        )
        return "layout", warning, [failed.fallback]
    remedy = failed.remedy if kind == "open_devices" else ""
    raise SetupError(". ".join(filter(None, (str(error), remedy)))) from None


def _with_xla(assignment: Assignment) -> Assignment:
    assert assignment.open_with_xla
    return dataclasses.replace(
        assignment,
        open_executor=assignment.open_with_xla,
        open_with_xla=None,
        fallback=assignment.fallback and _with_xla(assignment.fallback),
    )


def _warn_for_other_replicas(engines: Sequence[LoadedEngine]) -> None:
    """Only the first replica has logged its own warnings."""
    said: set[str] = set()
    for index, engine in enumerate(engines):
        faults = {x: PROGRAM_FAULT_WARNING.format(x) for x in engine.info.program_faults}
        for subject, warning in (*engine.info.fallbacks.items(), *faults.items()):
            if index and subject not in said:
                log.warning("Replica %d: %s", index, warning)
            said.add(subject)
