"""Why a result's figures may mislead, and when two sets of runs are not comparable."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean

import msgspec

from slipstream_bench.results.records import LoadResult, Projection, R, Record, StepsResult

BEATEN_ROOFLINE = "beaten roofline"
BUSY_GENERATOR = "busy generator"
CACHED = "cached prompts"
CUT_PROMPTS = "cut prompts"
WRONG_LENGTHS = "wrong lengths"
UNVERIFIED = "unverified prompt tokens"
UNVERIFIED_TEXT = (
    "the prompts' tokens are those that were sent, since the server does not count them. JetStream "
    "cuts a prompt to its max_prefill_length in silence, so figures of all tokens may be too high"
)

_BUSY_SHARE = 0.85  # The generator is busy if it uses more than this share of a core,
_LAG_SHARE = 0.25  # or if its timers lag by more than this share of the time per token.
LEAST_LAG_MS = 5  # A smaller lag is ignored, since a timer is only good to a millisecond or two.
_CACHED_SHARE = 0.1
_TEMPLATE_TOKENS = 32  # A chat template's opening is the same in every prompt, and may be cached.
_OUTPUT_TOLERANCE = 0.01
# Servers that round differently give other answers, so those that the model ends differ more.
_FREE_OUTPUT_TOLERANCE = 0.1
# Servers differ in their templates, and in whether they add a first token.
_INPUT_TOLERANCE, _INPUT_TOKENS = 0.05, 2
# These do not change what a server is asked to do, or show in its counts of tokens.
_NOT_WORK = ("seed", "shape_seed", "goodput", "dataset", "tokenizer")


def doubts_of(result: Record) -> dict[str, str]:
    """Returns the stored doubts, and those that follow from the figures. A result that is older
    than a check is therefore checked too."""
    found = dict(_of_load(result) if isinstance(result, LoadResult) else ())
    if isinstance(result, StepsResult) and any(x.median_ms < x.roofline[0] for x in result.steps):
        found[BEATEN_ROOFLINE] = (
            "a step beat its roofline, so the shares are too high: the peaks are too low, as when "
            "the machine is busy during the probe, or the weights fit the processor's cache"
        )
    if isinstance(result, Projection) and not result.workload.ignore_eos:
        found["assumed lengths"] = "a projection runs no model, so every answer runs to its limit"
    if result.partial:
        found.setdefault("partial", "the command that made it did not reach its end")
    return found | result.doubts


def with_doubts(result: R, more: Mapping[str, str] = {}) -> R:
    """Stores all the doubts in the result, for other programs that read the file."""
    return msgspec.structs.replace(result, doubts={**doubts_of(result), **more})


def cache_doubt(result: LoadResult, cached_tokens: int) -> dict[str, str]:
    share = cached_tokens / max(1, result.total_input_tokens or 0)
    workload = result.workload
    is_template = workload.api == "chat" and cached_tokens <= _TEMPLATE_TOKENS * result.completed
    if share <= _CACHED_SHARE or is_template or workload.prefix_len or workload.turns > 1:
        return {}
    return {CACHED: f"{share:.0%} of the prompts' tokens came from the server's prefix cache"}


def _of_load(run: LoadResult) -> Iterator[tuple[str, str]]:
    load = run.workload
    if run.cut_short:
        yield "partial", "the run was interrupted, so its rates are too low"
    if run.failed:
        kinds = f" ({', '.join(run.failures)})" * bool(run.failures)
        sent = run.failed + run.completed
        yield "failed requests", f"{run.failed} of {sent} requests failed{kinds}"
    if run.wrong_length:
        cause = f"the server may not know {'ignore_eos' if load.ignore_eos else 'max_tokens'}"
        yield WRONG_LENGTHS, f"{run.wrong_length} answers were not as long as asked; {cause}"
    has_drafted = run.speculation and run.speculation.num_draft_tokens
    if has_drafted and (load.ignore_eos or not load.dataset):
        yield (
            "flattered drafter",
            "a model repeats itself after a random prompt or past its answer's end, which flatters "
            "a drafter. Give real text with --dataset, and --no-ignore-eos",
        )
    yield from cache_doubt(run, run.total_cached_tokens or 0).items()
    share, lag = run.generator_cpu_share or 0, run.generator_lag_ms or 0
    if share > _BUSY_SHARE or lag > max(LEAST_LAG_MS, _LAG_SHARE * (run.median_tpot_ms or 0)):
        yield (
            BUSY_GENERATOR,
            f"the generator may be the limit: it used {share:.0%} of a core, and ran {lag:.1f} ms "
            "late on average. Give it a core of its own, or split the load over several",
        )


def unfinished(runs: Sequence[LoadResult]) -> str | None:
    """Returns why the runs did not finish their work, if they did not."""
    if any(run.failed for run in runs):
        return "requests failed"
    if any(run.cut_short for run in runs):
        return "a run was interrupted"
    return None


def fell_short(runs: Sequence[LoadResult]) -> bool:
    """Tells whether the runs did less work than the workload asks for."""
    spoiling = {CACHED, CUT_PROMPTS, WRONG_LENGTHS}
    return bool(unfinished(runs)) or any(spoiling & doubts_of(run).keys() for run in runs)


def why_not_comparable(runs: Sequence[LoadResult], baseline: Sequence[LoadResult]) -> str | None:
    """Returns why a ratio of the runs' figures would be meaningless, if it would."""
    both = [*runs, *baseline]
    if cause := unfinished(both):
        return cause
    if not same_work(both):
        return "the workloads differ"

    def per_request(tokens: Callable[[LoadResult], int | None]) -> list[float]:
        return [fmean((tokens(x) or 0) / max(1, x.completed) for x in y) for y in (runs, baseline)]

    ours, theirs = per_request(lambda run: run.total_output_tokens)
    tolerance = _OUTPUT_TOLERANCE if both[0].workload.ignore_eos else _FREE_OUTPUT_TOLERANCE
    if not math.isclose(ours, theirs, rel_tol=tolerance):
        return f"answers had {ours:,.5g} tokens against {theirs:,.5g}"
    ours, theirs = per_request(lambda run: run.total_input_tokens)
    alike = math.isclose(ours, theirs, rel_tol=_INPUT_TOLERANCE, abs_tol=_INPUT_TOKENS)
    if not alike and all(run.total_input_tokens for run in both):
        return f"prompts had {ours:,.5g} tokens against {theirs:,.5g}"
    if len({run.skipped_prompts for run in both} - {None}) > 1:
        return "other prompts were skipped"
    if len({CACHED in doubts_of(run) for run in both}) > 1:
        return "only some runs had their prompts cached"
    return None


def same_work(runs: Sequence[LoadResult]) -> bool:
    """One data set may have been saved in two ways. An older result has only its file's digest."""
    digests = {run.prompts_sha256 for run in runs}
    same_data = len({run.dataset_sha256 for run in runs} if None in digests else digests) == 1
    return same_data and len(set(map(_work, runs))) == 1


def _work(run: LoadResult) -> bytes:
    fields = msgspec.structs.asdict(run.workload.with_default_limits())
    asked = {name: value for name, value in fields.items() if name not in _NOT_WORK}
    if not run.workload.dataset:  # Random prompts have no answers of their own.
        del asked["own_output_lens"]
    return msgspec.json.encode(asked)
