"""Reads how much a server has drafted from its metrics, under vLLM's or llama.cpp's names."""

import math
from collections import defaultdict
from typing import Self

import msgspec
from prometheus_client.parser import text_string_to_metric_families

_PREFIXES = ("vllm:spec_decode_num_", "llamacpp:spec_decode_num_")


class DraftCounts(msgspec.Struct, frozen=True):
    num_drafts: int
    num_draft_tokens: int
    num_accepted_tokens: int

    def since(self, before: Self) -> Self | None:
        """Returns None if a counter fell, as it does when a replica restarts."""
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(before), strict=True)
        added = [now - then for now, then in pairs]
        return type(self)(*added) if min(added) >= 0 else None


def draft_counts_in(metrics: str) -> DraftCounts | None:
    """Sums each counter over its labels. Returns None unless the page has all three."""
    lines = (line for line in metrics.splitlines() if line.startswith(_PREFIXES))
    totals = defaultdict[str, float](float)
    try:
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                totals[sample.name.partition("spec_decode_")[2]] += sample.value
    except ValueError:
        return None
    counts = [totals.get(f"{name}_total", math.nan) for name in DraftCounts.__struct_fields__]
    return DraftCounts(*map(int, counts)) if all(map(math.isfinite, counts)) else None
