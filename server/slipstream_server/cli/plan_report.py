"""What `slipstream plan` prints, for people and for programs."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from slipstream_engine.planning.hardware import Hardware
from slipstream_engine.planning.records import Layout, LayoutSpeed, Proof
from slipstream_engine.sizes import format_bytes, format_count
from slipstream_server.cli.plan_speeds import WORKLOAD, advice, speed_lines

_FORMAT_VERSION = 1
_SHORTER_SEQUENCES = (32_768, 1024)
_NO_SPEEDS = "No speed is projected for an embedding model."


@dataclass(frozen=True)
class PlanReport:
    model: str
    hardware: Hardware
    layout: Layout
    proof: Proof | None
    speeds: tuple[LayoutSpeed, ...]

    def as_json(self) -> dict[str, Any]:
        memory, cache = self.layout.memory, self.layout.cache
        sizes = {k: v for k, v in dataclasses.asdict(memory).items() if k.endswith("_bytes")}
        return {
            "format_version": _FORMAT_VERSION,
            "model": self.model,
            "hardware": self.hardware.name,
            "hosts": self.hardware.hosts,
            "replicas": self.layout.replicas,
            "tensor_parallel_size": self.layout.tensor_parallel_size,
            "reason": self.layout.reason,
            "experts": self.layout.experts and self.layout.experts._asdict(),
            "kv_head_copies": self.layout.kv_head_copies,
            "cache": cache._asdict() | {"pool_bytes": cache.pool_bytes._asdict()},
            "per_chip": sizes
            | {"total_bytes": memory.total_bytes, "memory_bytes": self.hardware.memory_bytes},
            "per_replica": dataclasses.asdict(memory.limits)
            | {"sequences_that_fit": self._sequences_that_fit()},
            "notice": memory.notice,
            "projected": self._projected() if self.speeds else None,
            "compiled": self.proof and dataclasses.asdict(self.proof),
        }

    def _projected(self) -> dict[str, Any]:
        return {
            "workload": WORKLOAD,
            "layouts": list(map(dataclasses.asdict, self.speeds)),
            "advice": list(advice(self.speeds, self.layout)),
        }

    def as_text(self) -> str:
        layout, memory, limits = self.layout, self.layout.memory, self.layout.memory.limits
        sizes = {
            "weights": memory.weight_bytes,
            "cache": memory.cache_bytes,
            "counts": memory.counts_bytes,
            "scratch": memory.scratch_bytes,
            "code": memory.code_bytes,
            "outputs": memory.output_bytes,
        }
        optional = {"draft": memory.draft_bytes, "adapters": memory.adapter_bytes}
        sizes |= {name: size for name, size in optional.items() if size}
        fits = self._sequences_that_fit()
        longer = " (more in sequences beyond the window)" * bool(limits.windows)
        lines = [
            f"{self.model} on {self.hardware.name}",
            "",
            f"Layout: {layout}",
            *self._sharing_lines(),
            f"Each chip: {self._of_the_chip(memory.total_bytes)}",
            *(f"  {name:<8}{format_bytes(size):>11}" for name, size in sizes.items()),
            f"Each replica: {limits.cache_tokens:,} tokens of cache{longer}, "
            f"and up to {format_count(limits.max_sequences, 'sequence')} at once (--max-num-seqs)",
            *self._cache_lines(),
            *self._adapter_lines(),
            *(
                f"  room for {format_count(count, 'sequence')} of {size:,} tokens"
                for size, count in fits.items()
            ),
            *([f"  {memory.notice}"] if memory.notice else []),
            "",
            *(speed_lines(self.speeds, layout) if self.speeds else [_NO_SPEEDS]),
            "",
        ]
        if self.proof is None:
            lines.append("Scratch and code are estimates. --compile checks them with the compiler.")
        return "\n".join(lines + (self._proof_lines(self.proof) if self.proof else []))

    def _sharing_lines(self) -> Iterator[str]:
        layout = self.layout
        if experts := layout.experts:
            line = f"  A token takes {experts.per_token} of a layer's {experts.total} experts."
            if experts.per_chip < experts.total:
                line += f" Each chip holds {experts.per_chip} of them."
            elif layout.tensor_parallel_size > 1:
                line += f" Each chip holds 1/{layout.tensor_parallel_size} of every one."
            yield line
        if (copies := layout.kv_head_copies) > 1:
            # Windowed layers beside full ones have a pool of their own if their heads differ.
            most = "up to " * all(layout.cache.pool_bytes[:2])
            yield f"  Chips outnumber KV heads, so {most}{copies} of them hold each head's cache."

    def _cache_lines(self) -> Iterator[str]:
        cache, limits = self.layout.cache, self.layout.memory.limits
        if windows := limits.windows:
            line = f"  Layers with a window ({cache.window_layers}) keep {windows.size:,} tokens"
            if not cache.full_layers:
                yield f"{line} of each sequence."
            elif size := cache.pool_bytes.window_pages:
                yield f"{line} of each sequence, in {format_bytes(size)} a chip of their own."
            else:
                yield f"{line} of each sequence, and share the others' pages."
        if states := limits.state_count:
            yield (
                f"  Recurrent layers ({cache.state_layers}) keep {format_count(states, 'state')} "
                f"in {format_bytes(cache.pool_bytes.states)} a chip, "
                "one for each sequence or cached prefix."
            )
        if sum(map(bool, cache.pool_bytes)) > 1:
            yield "  A lower --typical-seq-len gives those layers more of the cache."

    def _adapter_lines(self) -> Iterator[str]:
        if lora := self.layout.memory.limits.lora:
            yield (
                f"  {format_count(lora.slots, 'LoRA adapter')} of up to rank {lora.rank} at once "
                "(--max-loras, --max-lora-rank)"
            )

    def _proof_lines(self, proof: Proof) -> list[str]:
        def row(*cells: object) -> str:
            return "  {:<12}{:>7}{:>12}{:>12}{:>13}".format(*cells)

        return [
            f"Compiled by {proof.compiler}, and not run:",
            row("program", "bucket", "code", "scratch", "all-reduces"),
            *(
                row(
                    each.kind,
                    each.size,
                    format_bytes(each.code_bytes),
                    format_bytes(each.scratch_bytes),
                    each.all_reduces,
                )
                for each in proof.programs
            ),
            f"By the compiler's account, each chip holds {self._of_the_chip(proof.total_bytes)}.",
            *([f"Fault: {fault}" for fault in proof.faults] or ["The plan holds."]),
        ]

    def _sequences_that_fit(self) -> dict[int, int]:
        """How many sequences of each length fit in one replica's cache."""
        limits = self.layout.memory.limits
        lengths = (
            limits.max_model_len,
            *(x for x in _SHORTER_SEQUENCES if x < limits.max_model_len),
        )
        return {size: limits.sequences_that_fit(size) for size in lengths}

    def _of_the_chip(self, size: int) -> str:
        return f"{size / 2**30:.2f} of {self.hardware.memory_bytes / 2**30:.2f} GiB"
