"""The part of `slipstream plan` that sets layouts side by side, by their projected speed."""

from collections.abc import Iterator, Sequence

from slipstream_engine.planning.hardware import needs_a_flag
from slipstream_engine.planning.lengths import CHAT
from slipstream_engine.planning.records import Layout, LayoutSpeed

_FASTER, _MUCH_FASTER = 1.05, 1.25
_FOUR_CHIPS = " Pinning four chips of eight may fail, so it is never the default."

WORKLOAD = (
    f"greedy chats of {CHAT.input_len} tokens in and {CHAT.output_len} out on average, "
    "as many at once as fit"
)


def speed_lines(speeds: Sequence[LayoutSpeed], chosen: Layout) -> list[str]:
    def row(*cells: object) -> str:
        return "  {:<2}{:>8}{:>7}{:>10}{:>11}{:>10}{:>10}{:>10}".format(*cells)

    own = _speed_of(chosen, speeds)
    return [
        f"Projected, and not measured, for {WORKLOAD}:",
        row("", "replicas", "chips", "context", "sequences", "tokens/s", "per chip", "ms/token"),
        *(
            row(
                "*" * (x is own),
                x.replicas,
                f"x {x.tensor_parallel_size}",
                f"{x.max_model_len:,}",
                f"{x.sequences:,}",
                f"{x.output_throughput:,.0f}",
                f"{x.output_throughput / (x.replicas * x.tensor_parallel_size):,.0f}",
                f"{x.step_ms:.1f}",
            )
            for x in speeds
        ),
        "  * is the layout above. Tokens are output tokens, and the host's time is left out.",
        *(f"  Doubt about {name}: {reason}." for name, reason in own.doubts.items()),
        *advice(speeds, chosen),
    ]


def advice(speeds: Sequence[LayoutSpeed], chosen: Layout) -> Iterator[str]:
    """The fastest layout with the same context, and any much faster one with a shorter."""
    own = best = _speed_of(chosen, speeds)

    def gain(other: LayoutSpeed) -> str:
        return f"{other.output_throughput / own.output_throughput:.1f} times as fast"

    def flags(other: LayoutSpeed) -> str:
        size = other.tensor_parallel_size
        return f"--tensor-parallel-size {size} --data-parallel-size {other.replicas}"

    def caveat(other: LayoutSpeed) -> str:
        return _FOUR_CHIPS * needs_a_flag(other.replicas, other.tensor_parallel_size)

    as_long = (x for x in speeds if x.max_model_len >= own.max_model_len)
    fastest = max(as_long, key=lambda x: x.output_throughput)
    if fastest.output_throughput >= _FASTER * own.output_throughput:
        best = fastest
        yield f"With the same context, {flags(best)} is projected {gain(best)}.{caveat(best)}"
    for other in sorted(speeds, key=lambda x: (-x.max_model_len, -x.output_throughput)):
        if other.output_throughput >= _MUCH_FASTER * best.output_throughput:
            best = other
            yield (
                f"With a shorter context, --max-model-len {_with_headroom(best.max_model_len)} "
                f"{flags(best)} is projected {gain(best)}.{caveat(best)}"
            )


def _with_headroom(context: int) -> int:
    """Start-up never shortens an explicit --max-model-len, so leave memory for its fallbacks."""
    return min(context, max(2048, int(0.85 * context) // 1024 * 1024))


def _speed_of(layout: Layout, speeds: Sequence[LayoutSpeed]) -> LayoutSpeed:
    sizes = layout.replicas, layout.tensor_parallel_size
    return next(x for x in speeds if (x.replicas, x.tensor_parallel_size) == sizes)
