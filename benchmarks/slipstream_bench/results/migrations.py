"""Upgrades a result of an earlier format version to the current one."""

import re
from typing import Any

from slipstream_bench.results.doubts import UNVERIFIED, UNVERIFIED_TEXT
from slipstream_bench.results.records import FORMAT_VERSION

Json = dict[str, Any]


def upgraded(result: Json) -> Json:
    for step in (_from_first, _from_second)[int(result["format_version"]) - 1 :]:
        result = step(result)
    return result | {"format_version": FORMAT_VERSION}


def _from_first(old: Json) -> Json:
    machine = re.fullmatch(r"(\d+) cores of (.*)", old["client_machine"])
    cores, processor = machine.groups() if machine else (0, old["client_machine"])
    return old | {
        "kind": "load",
        "date": old["date"],
        "environment": {"machine": {"processor": processor, "cores": int(cores)}},
        "request_throughput": old["completed"] / old["duration"],
        "output_throughput_per_chip": old["output_throughput"] / old["chips"],
        "total_token_throughput_per_chip": old["total_token_throughput"] / old["chips"],
    }


def _from_second(old: Json) -> Json:
    """Format 2 wrote 0 cached tokens and 1 chip where a server gave no count."""
    new, doubts = {"chips": 1} | old, {}
    if "compiler" in old:
        new["priced_by"] = old["compiler"]
    if "workload" in old and "dataset" in old["workload"] and old["workload"]["dataset"]:
        doubts["skipped prompts"] = "its format does not say how many long prompts were skipped"
    if old["kind"] == "load" and "chips" not in old.get("server", {}):  # Another maker's server.
        new["total_cached_tokens"] = old["total_cached_tokens"] or None
        if new["chips"] == 1 and not old.get("recipe"):  # A recipe's peer has one CPU.
            doubts["assumed chips"] = "its per-chip and cost figures may assume a single chip"
        if old["label"] == "jetstream":
            doubts[UNVERIFIED] = UNVERIFIED_TEXT
    return {"doubts": doubts} | new
