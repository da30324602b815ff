"""The compiler's subprocess: compiles what `serve` would, without chips, and checks the result
against the plan. compiler_process.py starts it, with the environment that it needs."""

from jax.experimental import topologies

from slipstream_engine.errors import SetupError, first_line
from slipstream_engine.planning.audit import audit
from slipstream_engine.planning.compiler_process import Job, answer_with, compiler_name
from slipstream_engine.planning.records import CompiledProgram, Proof
from slipstream_engine.platform import devices
from slipstream_engine.runtime import compilation, programs
from slipstream_engine.sizes import format_bytes
from slipstream_engine.weights.model import Model, device_bytes, make_model


def describe_model(job: Job) -> Model:
    size = job.layout.tensor_parallel_size
    shape = job.hardware.topology if job.hardware.chips > 1 else "2x2"  # libtpu's smallest shape.
    try:
        chips = topologies.get_topology_desc(f"{job.hardware.generation}:{shape}", "tpu").devices
    except RuntimeError as error:
        raise SetupError(
            f"the TPU compiler does not start ({first_line(error)}); "
            "it cannot while another process on this machine has libtpu loaded"
        ) from error
    return make_model(job.config, devices.mesh_of(chips[:size]), "tpu", job.options)


def compile_and_audit(job: Job) -> Proof:
    model, plan = describe_model(job), job.layout.memory
    every = programs.start_up_programs(model, plan.limits)
    wanted = every
    if job.ends_only:
        ends = programs.smallest_and_largest(every)
        # `sample_with_processors` is slow to compile, so take only its largest bucket.
        largest = [each for each in ends if each.kind == programs.WITH_PROCESSORS][-1]
        wanted = list(
            dict.fromkeys(largest if x.kind == programs.WITH_PROCESSORS else x for x in ends)
        )
    compiled = compilation.compile_programs(model, plan.limits, wanted)
    found = {program: audit(model, plan, program, compiled[program]) for program in wanted}

    def code_bytes(program: programs.Program) -> int:
        """A program that was not compiled counts as the largest of its kind."""
        alike = [each for each in wanted if each.kind == program.kind]
        return max(found[each].code_bytes for each in ([program] if program in found else alike))

    weights = model.weight_types()
    head_bytes = device_bytes((weights.final_norm, weights.head))
    return _summarize(job, tuple(found.values()), sum(map(code_bytes, every)), head_bytes)


def _summarize(job: Job, found: tuple[CompiledProgram, ...], code: int, head_bytes: int) -> Proof:
    plan = job.layout.memory
    forward, sample = (
        [each for each in found if each.kind in kinds]
        for kinds in (["forward"], ["sample", programs.WITH_PROCESSORS])
    )
    # These sizes include padding. The compiler drops arguments that `forward` does not read.
    arguments = max(each.argument_bytes for each in forward) + head_bytes + plan.counts_bytes
    outputs = 2 * sum(max(each.output_bytes for each in kind) for kind in (forward, sample))
    total = arguments + code + max(each.scratch_bytes for each in found) + outputs
    total += plan.draft_bytes  # A draft model's programs are not compiled here.
    faults = [f"{each.kind} {each.size}: {fault}" for each in found for fault in each.faults]
    if code > plan.code_bytes:
        faults.append(f"the code takes {format_bytes(code)}, more than was set aside")
    if total > job.hardware.memory_bytes:
        faults.append(f"together they take {format_bytes(total)}, more than the chip has")
    return Proof(compiler=compiler_name(), programs=found, total_bytes=total, faults=tuple(faults))


def main() -> None:
    answer_with(compile_and_audit)


if __name__ == "__main__":
    main()
