"""What a drafter gained over plain decoding, and how much of its work was accepted."""

from collections.abc import Sequence

from slipstream_bench.results.records import LoadResult


def acceptance_cells(runs: Sequence[LoadResult]) -> dict[str, str]:
    """Pools the runs. The cells of plain decoding are empty."""
    accepted = share = ""
    counts = [run.speculation for run in runs if run.speculation]
    if drafted := sum(each.num_draft_tokens for each in counts):
        kept = sum(each.num_accepted_tokens for each in counts)
        tokens = sum(run.total_output_tokens for run in runs if run.speculation)
        accepted, share = f"{kept / drafted:.0%} of {drafted:,}", f"{kept / max(1, tokens):.0%}"
    elif any(run.has_drafter for run in runs):
        accepted = "none drafted" if counts else "not known"
    return {"Drafted tokens accepted": accepted, "Output from drafts": share}


def same_answers(runs: Sequence[LoadResult], plain: Sequence[LoadResult]) -> str:
    """Compares the rounds in which both servers had the same prompts and seed."""
    theirs = {run.workload.seed: run.answers_sha256 for run in plain if run.answers_sha256}
    same = [x.answers_sha256 == theirs[x.workload.seed] for x in runs if x.workload.seed in theirs]
    return f"in {sum(same)} of {len(same)} runs" if same else ""


def decoding_text(run: LoadResult) -> str:
    return "with a drafter" if run.has_drafter else "plain decoding"
