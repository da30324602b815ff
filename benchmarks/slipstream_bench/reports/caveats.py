"""A result's doubts as text: their names in its row, and their sentences below the table."""

import re
from collections.abc import Callable, Iterable

from slipstream_bench.reports.tables import escape
from slipstream_bench.results.doubts import doubts_of
from slipstream_bench.results.records import R, Record

_FIGURE = re.compile(r"\d[\d.,e+]*")


def doubt_names(results: Iterable[Record]) -> str:
    return ", ".join(dict.fromkeys(name for result in results for name in doubts_of(result)))


def doubt_notes(results: Iterable[R], whose: Callable[[R], str] | None = None) -> list[str]:
    """Returns one paragraph or none. `whose` names a result, by default by label and workload.
    Sentences that differ only in their figures are given once, with those of the last result."""
    alike: dict[tuple[str, str], list[tuple[str, str]]] = {}
    for result in results:
        for name, sentence in doubts_of(result).items():
            key = name, _FIGURE.sub("", sentence)
            alike.setdefault(key, []).append(((whose or _label)(result), sentence))
    lines = []
    for (name, _), found in alike.items():
        owners, (last, sentence) = dict.fromkeys(owner for owner, _ in found), found[-1]
        if len({each for _, each in found}) > 1:
            sentence = f"for example{f' {last}' * (len(owners) > 1)}, {sentence}"
        lines.append("- " + escape(f"{_as_heading(name)} ({'; '.join(owners)}): {sentence}."))
    return ["Doubts:\n\n" + "\n".join(lines)] if lines else []


def _as_heading(name: str) -> str:
    """Capitalises the name, unless it starts with a term such as int4."""
    return name[:1].upper() + name[1:] if name.partition(" ")[0].isalpha() else name


def _label(result: Record) -> str:
    return ", ".join(filter(None, (result.label, getattr(result, "workload_name", None))))
