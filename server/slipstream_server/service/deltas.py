"""The deltas of a generation, and a queue that keeps them small while they wait for a client."""

from collections import deque
from collections.abc import Sequence
from typing import Literal

import msgspec

from slipstream_engine.contract import Logprobs
from slipstream_server.orchestrator.messages import PromptReport

FinishReason = Literal["stop", "length"]

# An entry is a token, or one of its top logprobs. Packed, it takes about a tenth of these bytes.
ENTRY_BYTES = 128
_BATCH_ENTRIES = 256  # The event loop encodes this many without delaying other streams.


class TokenDelta(msgspec.Struct, array_like=True, gc=False):
    """What one step added to one choice. Each token makes one, and a struct is quick to build."""

    choice: int  # Counted across prompts: each prompt's choices come together.
    text: str
    tokens: tuple[int, ...]
    logprobs: tuple[Logprobs, ...]
    finish_reason: FinishReason | None
    prompt: PromptReport | None  # Only in a choice's first delta.


pack = msgspec.msgpack.encode
unpack = msgspec.msgpack.Decoder(list[TokenDelta]).decode


def join_deltas(deltas: Sequence[TokenDelta]) -> TokenDelta:
    """Consecutive deltas of one choice, as one."""
    return msgspec.structs.replace(
        deltas[0],
        text="".join(delta.text for delta in deltas),
        tokens=tuple(token for delta in deltas for token in delta.tokens),
        logprobs=tuple(entry for delta in deltas for entry in delta.logprobs),
        finish_reason=deltas[-1].finish_reason,
    )


class DeltaQueue:
    """Gives deltas back in order, in batches. Each batch is packed as soon as it is full."""

    def __init__(self, entries_per_token: int) -> None:
        self.count = 0
        self.packed_bytes = 0
        self._entries_per_token = entries_per_token
        self._packed: deque[tuple[bytes, int]] = deque()  # Each batch, with its entries.
        self._latest: list[TokenDelta] = []
        self._latest_entries = 0

    def put(self, delta: TokenDelta) -> bool:
        """Returns whether `packed_bytes` grew."""
        self.count += 1
        self._latest.append(delta)
        self._latest_entries += (1 if delta.prompt else len(delta.tokens)) * self._entries_per_token
        if report := delta.prompt:
            self._latest_entries += len(report.embedding) // ENTRY_BYTES
            if scored := report.logprobs:
                self._latest_entries += len(scored) * (1 + len(scored[0].top))
        if self._latest_entries <= _BATCH_ENTRIES:
            return False
        self._packed.append((batch := pack(self._latest), self._latest_entries))
        self.packed_bytes += len(batch)
        self._latest, self._latest_entries = [], 0
        return True

    def unpacked_bytes(self) -> int:
        """The memory that `take` is about to allocate, while there are `packed_bytes`."""
        return self._packed[0][1] * ENTRY_BYTES

    def take(self) -> list[TokenDelta]:
        if self._packed:
            batch, _ = self._packed.popleft()
            self.packed_bytes -= len(batch)
            self.count -= len(deltas := unpack(batch))
            return deltas
        deltas = self._latest
        self._latest, self._latest_entries, self.count = [], 0, 0
        return deltas
