"""A result's doubts as text: their names in its row, and their sentences below the table."""

from collections.abc import Callable, Iterable

from slipstream_bench.reports.tables import escape
from slipstream_bench.results.doubts import doubts_of
from slipstream_bench.results.records import R, Record


def doubt_names(results: Iterable[Record]) -> str:
    return ", ".join(dict.fromkeys(name for result in results for name in doubts_of(result)))


def doubt_notes(results: Iterable[R], whose: Callable[[R], str] | None = None) -> list[str]:
    """Returns one paragraph or none. `whose` names a result, by default by label and workload."""
    owners: dict[tuple[str, str], list[str]] = {}
    for result in results:
        for doubt in doubts_of(result).items():
            owners.setdefault(doubt, []).append((whose or _label)(result))
    lines = [
        "- " + escape(f"{_as_heading(name)} ({'; '.join(dict.fromkeys(names))}): {sentence}.")
        for (name, sentence), names in owners.items()
    ]
    return ["Doubts:\n\n" + "\n".join(lines)] if lines else []


def _as_heading(name: str) -> str:
    """Capitalises the name, unless it starts with a term such as int4."""
    return name[:1].upper() + name[1:] if name.partition(" ")[0].isalpha() else name


def _label(result: Record) -> str:
    return ", ".join(filter(None, (result.label, getattr(result, "workload_name", None))))
