"""Runs in the compiler's process. It is the only module of this package that imports JAX."""

from slipstream_bench.pricing.program_texts import Texts
from slipstream_engine import programs
from slipstream_engine.planning.compiler_process import Job, answer_with
from slipstream_engine.planning.proof import describe_model


def compile_to_text(job: Job) -> Texts:
    model, limits = describe_model(job), job.layout.memory.limits
    texts: Texts = {"forward": {}, "sample": {}}
    wanted = [each for each in programs.start_up_programs(model, limits) if each.kind in texts]
    for (kind, size), compiled in programs.compile_programs(model, limits, wanted).items():
        texts[kind][size] = compiled.as_text() or ""
    return texts


if __name__ == "__main__":
    answer_with(compile_to_text)
