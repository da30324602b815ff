"""What a trainer waits for, and the memory that it gives up. Each runs in a process of its own."""

import functools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
from safetensors.numpy import load_file

from slipstream_bench.targets.engines import EngineSpec
from slipstream_bench.targets.subprocess_runner import in_subprocess
from slipstream_engine.checkpoints.fetching import weight_locations
from slipstream_server import LLM

Figure = tuple[float, dict[str, float]]

UPDATES, CHOICES, CONTEXT = 50, 4, 1000
_CHOICE_TOKENS, _TURNS = 16, 5
_BATCH, _CLIENTS, _LENGTH = 32, 16, 128  # As in the batch workload.


def alone(probe: Callable[[EngineSpec], Figure]) -> Callable[[EngineSpec], Figure]:
    def run(engine: EngineSpec) -> Figure:
        (figure,) = in_subprocess(functools.partial(_only, probe, engine))
        return figure

    return run


def _only(probe: Callable[[EngineSpec], Figure], engine: EngineSpec) -> Iterator[Figure]:
    yield probe(engine)


def update_time(engine: EngineSpec) -> Figure:
    """Against the quicker kind of new `LLM`, on its second start."""
    starts = {}
    for name, start in (("a new LLM", _in_processes), ("a new LLM in process", _in_process)):
        start(engine).close()
        began = time.perf_counter()
        with start(engine):
            starts[name] = time.perf_counter() - began
    with _in_process(engine) as llm:
        weights = _trainers_weights(engine)
        update = statistics.median(_seconds(llm.update_weights, weights) for _ in range(_TURNS))
        from_path = _seconds(llm.update_weights, engine.checkpoint.weights)
    seconds = {"an update": update, "one from a path": from_path} | starts
    return update / min(starts.values()), {f"{x}, ms": 1e3 * seconds[x] for x in seconds}


def update_peak(engine: EngineSpec) -> Figure:
    with _in_process(engine) as llm:
        weights = _trainers_weights(engine)
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
        before = _resident_mb()
        llm.update_weights(weights)
        peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    extra, largest = int(peak) * 1024 / 1e6 - before, max(x.nbytes for x in weights.values()) / 1e6
    return extra / largest, {"peak, MB": extra, "largest tensor, MB": largest}


def update_growth(engine: EngineSpec) -> Figure:
    with _in_process(engine) as llm:
        weights, resident = _trainers_weights(engine), []
        for _ in range(1 + UPDATES):
            llm.sleep()
            llm.update_weights(weights)
            llm.wake_up()
            llm.generate(_tokens(engine, _CHOICE_TOKENS), max_tokens=1)
            resident.append(_resident_mb())
    return resident[-1] - resident[0], {"at first, MB": resident[0], "at most, MB": max(resident)}


def scoring_ratio(engine: EngineSpec) -> Figure:
    def score(choices: int) -> None:
        context = _tokens(engine, CONTEXT)  # A new one, so that no cache has it.
        prompts = [context + _tokens(engine, _CHOICE_TOKENS) for _ in range(choices)]
        llm.generate(prompts, max_tokens=0, prompt_logprobs=0, prompt_logprobs_start=CONTEXT)

    with _in_process(engine) as llm:
        one, several = _in_turns(lambda: score(1), lambda: score(CHOICES))
    return several / one, {"one, ms": 1e3 * one, f"{CHOICES}, ms": 1e3 * several}


def in_process_loss(engine: EngineSpec) -> Figure:
    """Both are loaded at once, which only a CPU allows."""

    def batch(llm: LLM) -> None:
        prompts = [_tokens(engine, _LENGTH) for _ in range(_BATCH)]
        llm.generate(prompts, max_tokens=_LENGTH, ignore_eos=True, temperature=0)

    engine = engine.with_flags(max_num_seqs=_CLIENTS)
    with _in_processes(engine) as apart, _in_process(engine) as within:
        usual, own = _in_turns(lambda: batch(apart), lambda: batch(within))
    tokens = _BATCH * _LENGTH
    rates = {"in processes, tokens/s": tokens / usual, "in process, tokens/s": tokens / own}
    return 100 * (1 - usual / own), rates


def _in_processes(engine: EngineSpec) -> LLM:
    return LLM(engine.model, **engine.flags)


def _in_process(engine: EngineSpec) -> LLM:
    import jax  # Late, since it is slow to import.

    from slipstream_engine.platform import compile_cache

    compile_cache.configure(enabled=True)
    flags = dict(engine.flags)
    return LLM(engine.model, devices=jax.devices(flags.pop("device", None)), **flags)


def _trainers_weights(engine: EngineSpec) -> dict[str, Any]:
    """On the device, and in float32 as an optimizer keeps them."""
    import jax

    stored = (x for path in weight_locations(engine.checkpoint) for x in load_file(path).items())
    return {name: jax.device_put(x.astype("float32")).block_until_ready() for name, x in stored}


def _tokens(engine: EngineSpec, count: int) -> list[int]:
    return random.choices(range(engine.config.vocab_size), k=count)


def _in_turns(first: Callable[[], None], second: Callable[[], None]) -> tuple[float, float]:
    """The mean seconds of each, in an order that cancels a steady drift."""
    times = [_seconds(work) for work in (first, second, second, first)]
    return (times[0] + times[3]) / 2, (times[1] + times[2]) / 2


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def _resident_mb() -> float:
    return psutil.Process().memory_info().rss / 1e6
