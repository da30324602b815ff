"""How far a quantized model is from float32, through the kernels that serve it.

Run it as `python -m slipstream_bench.quality MODEL TEXT`.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, get_args

import click
import numpy as np
from numpy.typing import NDArray

from slipstream_engine.checkpoints.folder import read_text
from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.contract import Row, Sampling, Span, StepPlan
from slipstream_engine.errors import SetupError
from slipstream_engine.executor import JaxExecutor, load_executor
from slipstream_engine.options import CpuKernels, EngineOptions, KvCacheDtype, Quantization
from slipstream_engine.sizes import format_bytes
from slipstream_server.command import SETTINGS, run_command
from slipstream_server.text.tokenizer import load_tokenizer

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
    kl, same, exact_logprob, logprob = table.mean(axis=1)
    return Quality(table.shape[1], kl, same, np.exp(-exact_logprob), np.exp(-logprob))


def logprobs_of(executor: JaxExecutor, ids: list[int]) -> Iterator[NDArray[np.float64]]:
    """[tokens of a step, vocab], for each step of one sequence."""
    pages, step = tuple(range(executor.limits.page_count)), executor.limits.max_step_rows
    for start in range(0, len(ids), step):
        tokens = tuple(ids[start : start + step])
        rows = tuple(Row(index, 0, start + index, Sampling()) for index in range(len(tokens)))
        plan = StepPlan((Span(0, start, tokens, pages),), rows)
        executor.forward(plan)
        logits = executor.logits(plan).astype(np.float64)
        logits -= logits.max(axis=1, keepdims=True)
        yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


@click.command("quality", context_settings=SETTINGS)
@click.argument("model")
@click.argument("texts", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--quantization", type=click.Choice(get_args(Quantization)), multiple=True, default=["int8"]
)
@click.option("--kv-cache-dtype", type=click.Choice(get_args(KvCacheDtype)), default="auto")
@click.option(
    "--cpu-kernels", type=click.Choice(get_args(CpuKernels)), multiple=True, default=["auto"]
)
@click.option("--window", type=click.IntRange(min=4), default=1024, help="Tokens of context.")
@click.option("--second-halves", is_flag=True, help="Score the tokens that llama.cpp does.")
def _quality(
    model: str,
    texts: tuple[Path, ...],
    quantization: tuple[Quantization, ...],
    kv_cache_dtype: KvCacheDtype,
    cpu_kernels: tuple[CpuKernels, ...],
    window: int,
    second_halves: bool,
) -> None:
    """Compare MODEL with itself in float32 on the reference kernels, over each of the TEXTS."""
    checkpoint = find_model(model)
    if checkpoint.quantization != "none":
        raise SetupError(f"{model} is already quantized; give the original")
    tokenizer = load_tokenizer(checkpoint.tokenizer, checkpoint.config)
    ids = {text: tokenizer.encode(read_text(text), add_special_tokens=True) for text in texts}
    if short := [text for text in texts if len(ids[text]) < (window if second_halves else 2)]:
        raise SetupError(f"{short[0]} has too little text to score")

    def load(**settings: object) -> JaxExecutor:
        shape = {"max_model_len": window, "max_num_seqs": 1, "max_num_batched_tokens": _STEP_TOKENS}
        return load_executor(checkpoint, EngineOptions(**shape, **settings))  # type: ignore[arg-type]

    exact = load(dtype="float32", cpu_kernels="reference")
    columns = "Text,Tokens,Recipe,Kernels,Weights,Mean KL,Same top token,Perplexity,Change"
    click.echo(f"| {columns.replace(',', ' | ')} |\n{'|---' * len(columns.split(','))}|")
    for recipe, variant in itertools.product(quantization, cpu_kernels):
        rounded = load(quantization=recipe, kv_cache_dtype=kv_cache_dtype, cpu_kernels=variant)
        for text in texts:
            found = compare(exact, rounded, ids[text], second_halves=second_halves)
            click.echo(
                f"| {text.name} | {found.tokens:,} | {recipe} | {rounded.info.kernels} "
                f"| {format_bytes(rounded.info.weight_bytes)} | {found.mean_kl:.4f} "
                f"| {found.same_top_token:.1%} "
                f"| {found.exact_perplexity:.3f} to {found.perplexity:.3f} "
                f"| {found.perplexity / found.exact_perplexity - 1:+.2%} |"
            )


if __name__ == "__main__":
    run_command(_quality)
