"""How far a quantized model is from float32, through the kernels that serve it.

Run it as `python -m slipstream_bench.quality MODEL TEXT`.
"""

import functools
import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

import click
import numpy as np
from numpy.typing import NDArray

from slipstream_bench.recipes import schema
from slipstream_bench.reports.engine_tables import quality_table
from slipstream_bench.results.files import collect
from slipstream_bench.results.records import QualityResult
from slipstream_bench.targets.engines import Engine, facts_of
from slipstream_bench.targets.subprocess_runner import apart
from slipstream_engine.contract import Row, Sampling, Span, StepPlan
from slipstream_engine.errors import SetupError
from slipstream_engine.kernels.select import check_runnable
from slipstream_engine.models.folder import read_text
from slipstream_engine.options import CpuKernelVariant, KvCacheDtype, Quantization
from slipstream_engine.runtime.executor import JaxExecutor
from slipstream_engine.startup.load import load_executor
from slipstream_server.cli.command import SETTINGS, run_command
from slipstream_server.text.tokenizers.tokenizer import load_tokenizer

_STEP_TOKENS = 64


class Quality(NamedTuple):
    tokens: int
    mean_kl: float
    same_top_token: float
    exact_perplexity: float
    perplexity: float


def compare(
    exact: JaxExecutor, rounded: JaxExecutor, ids: list[int], *, second_halves: bool = False
) -> Quality:
    """Over every next token of the text, read in windows as long as the executors' context.

    With `second_halves`, over the tokens that llama.cpp's llama-perplexity scores.
    """
    window = exact.limits.max_model_len
    if second_halves:
        ids = ids[: len(ids) // window * window]
    scored = np.s_[window // 2 : window - 1] if second_halves else np.s_[:]
    columns = []
    for first in range(0, len(ids) - 1, window):
        inputs, targets = ids[first : first + window], ids[first + 1 : first + window + 1]
        p, q = (
            np.concatenate(list(logprobs_of(executor, inputs[: len(targets)])))[scored]
            for executor in (exact, rounded)
        )  # [tokens, vocab]
        chosen = np.arange(len(p)), targets[scored]
        kl = (np.exp(p) * (p - q)).sum(axis=1)
        columns.append(np.stack([kl, p.argmax(axis=1) == q.argmax(axis=1), p[chosen], q[chosen]]))
    table = np.concatenate(columns, axis=1)  # [4, tokens]
    kl, same, exact_logprob, logprob = table.mean(axis=1).tolist()
    return Quality(table.shape[1], kl, same, math.exp(-exact_logprob), math.exp(-logprob))


def logprobs_of(executor: JaxExecutor, ids: list[int]) -> Iterator[NDArray[np.float64]]:
    """[tokens of a step, vocab], for each step of one sequence."""
    pages, step = tuple(range(executor.limits.page_count)), executor.limits.max_step_rows
    long_slots = (0,) if executor.limits.is_long(len(ids)) else ()
    for start in range(0, len(ids), step):
        tokens = tuple(ids[start : start + step])
        rows = tuple(Row(index, 0, start + index, Sampling()) for index in range(len(tokens)))
        plan = StepPlan((Span(0, start, tokens, pages),), rows, long_slots=long_slots)
        executor.forward(plan)
        logits = executor.logits(plan).astype(np.float64)
        logits -= logits.max(axis=1, keepdims=True)
        yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def measure_quality(engines: Sequence[Engine], quality: schema.Quality) -> Iterator[QualityResult]:
    return apart(functools.partial(_results, engines, [Path(quality.text)], quality.window))


def _results(
    engines: Sequence[Engine], texts: Sequence[Path], window: int, *, second_halves: bool = False
) -> Generator[QualityResult, None, None]:
    for engine in engines:  # Now, and not after minutes spent on the others.
        check_runnable(engine.flags.get("cpu_kernels", "auto"))
    first = engines[0]
    if first.checkpoint.quantization != "none":
        raise SetupError(f"{first.model} is already quantized; give the original")
    tokenizer = load_tokenizer(first.checkpoint.tokenizer, first.checkpoint.config)
    ids = {text: tokenizer.encode(read_text(text), add_special_tokens=True) for text in texts}
    if short := [text for text in texts if len(ids[text]) < (window if second_halves else 2)]:
        raise SetupError(f"{short[0]} has too little text to score")

    def load(engine: Engine) -> JaxExecutor:
        tokens = min(window, _STEP_TOKENS)
        shape = {"max_model_len": window, "max_num_seqs": 1, "max_num_batched_tokens": tokens}
        return load_executor(engine.checkpoint, engine.with_flags(**shape).options)

    floats = {"dtype": "float32", "quantization": "none", "kv_cache_dtype": "auto"}
    exact = load(first.with_flags(**floats, cpu_kernels="reference"))
    for engine in engines:
        rounded = load(engine)
        for text in texts:
            found = compare(exact, rounded, ids[text], second_halves=second_halves)
            yield QualityResult(
                label=engine.label,
                model_id=engine.public_name,
                server=facts_of(rounded.info, rounded.limits),
                text=text.name,
                window=window,
                **found._asdict(),
            )


@click.command("quality", context_settings=SETTINGS)
@click.argument("model")
@click.argument("texts", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--quantization", type=click.Choice(get_args(Quantization)), multiple=True, default=["int8"]
)
@click.option("--kv-cache-dtype", type=click.Choice(get_args(KvCacheDtype)), default="auto")
@click.option(
    "--cpu-kernels", type=click.Choice(get_args(CpuKernelVariant)), multiple=True, default=["auto"]
)
@click.option("--window", type=click.IntRange(min=4), default=1024, help="Tokens of context.")
@click.option("--second-halves", is_flag=True, help="Score the tokens that llama.cpp does.")
def _quality(
    model: str,
    texts: tuple[Path, ...],
    quantization: tuple[Quantization, ...],
    kv_cache_dtype: KvCacheDtype,
    cpu_kernels: tuple[CpuKernelVariant, ...],
    window: int,
    second_halves: bool,
) -> None:
    """Compare MODEL with itself in float32 on the reference kernels, over each of the TEXTS.

    \b
    Example:
      python -m slipstream_bench.quality HuggingFaceTB/SmolLM2-135M-Instruct README.md
    """
    flags = {"kv_cache_dtype": kv_cache_dtype}
    engines = [
        Engine(recipe, model, flags | {"quantization": recipe, "cpu_kernels": variant})
        for recipe, variant in itertools.product(quantization, cpu_kernels)
    ]
    results = _results(engines, texts, window, second_halves=second_halves)
    collect(results, lambda found: click.echo(quality_table(found).markdown()))


if __name__ == "__main__":
    run_command(_quality)
