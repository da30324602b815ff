"""Measures how far a quantized model is from float32, through the kernels that serve it."""

import math
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slipstream_bench.results.records import QualityResult
from slipstream_bench.targets.engines import EngineSpec, facts_of
from slipstream_engine.contract import Row, Sampling, StepPlan
from slipstream_engine.errors import SetupError
from slipstream_engine.kernels.select import check_runnable
from slipstream_engine.models.folder import read_text
from slipstream_engine.runtime.executor import JaxExecutor
from slipstream_engine.runtime.static_spans import static_span
from slipstream_engine.startup.load import load_executor
from slipstream_server.text.tokenizers.tokenizer import load_tokenizer

_STEP_TOKENS = 64


class Divergence(NamedTuple):
    tokens: int
    mean_kl: float
    same_top_token: float
    exact_perplexity: float
    perplexity: float


def compare(
    exact: JaxExecutor, rounded: JaxExecutor, ids: list[int], *, second_halves: bool = False
) -> Divergence:
    """Scores every next token of the text, in windows as long as the executors' context.

    With `second_halves`, it scores only the tokens that llama.cpp's llama-perplexity scores.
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
    return Divergence(table.shape[1], kl, same, math.exp(-exact_logprob), math.exp(-logprob))


def logprobs_of(executor: JaxExecutor, ids: list[int]) -> Iterator[NDArray[np.float64]]:
    """Yields logprobs of shape [tokens of a step, vocab] for each step of one sequence."""
    step = executor.limits.max_step_rows
    long_slots = (0,) if executor.limits.is_long(len(ids)) else ()
    for start in range(0, len(ids), step):
        tokens = tuple(ids[start : start + step])
        rows = tuple(Row(index, 0, start + index, Sampling()) for index in range(len(tokens)))
        span = static_span(executor.limits, 0, start, tokens, len(ids), step)
        plan = StepPlan((span,), rows, long_slots=long_slots)
        executor.execute(plan._replace(sample=False))
        logits = executor.logits(plan).astype(np.float64)
        logits -= logits.max(axis=1, keepdims=True)
        yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def measure_quality(
    engines: Sequence[EngineSpec],
    texts: Sequence[Path],
    window: int,
    *,
    second_halves: bool = False,
) -> Generator[QualityResult, None, None]:
    for engine in engines:  # Refuse unusable kernels now, before minutes are spent on the others.
        check_runnable(engine.flags.get("cpu_kernels", "auto"))
    first = engines[0]
    if first.checkpoint.is_quantized():
        raise SetupError(f"{first.model} is already quantized; give the original")
    tokenizer = load_tokenizer(first.checkpoint.tokenizer, first.checkpoint.config)
    ids = {text: tokenizer.encode(read_text(text), add_special_tokens=True) for text in texts}
    if short := [text for text in texts if len(ids[text]) < (window if second_halves else 2)]:
        raise SetupError(f"{short[0]} has too little text to score")

    def load(engine: EngineSpec) -> JaxExecutor:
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
