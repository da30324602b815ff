"""What LoRA adapters add to a step, with the loop of XLA's kernel."""

from collections.abc import Iterable

from slipstream_engine.kernels.reference_blocking import lora_tiling
from slipstream_engine.planning.prices import (
    ADAPTER_LOAD_RATE,
    LORA_ITERATION,
    LORA_LOOP,
    MATRIX_UNIT,
    Prices,
)
from slipstream_engine.planning.records import LoraWork, Matmul
from slipstream_engine.sizes import round_up


class LoraCost:
    """Every adapter is taken to change every matrix. Its own rank makes no difference."""

    def __init__(self, work: LoraWork, prices: Prices, bucket: int, activation_bytes: int) -> None:
        self._tile, self._block = lora_tiling(bucket, work.slots, work.rank)
        depth = self._block * work.rank

        def factor(width: int) -> float:
            size = width * depth * activation_bytes
            padded = Matmul(width, round_up(depth, MATRIX_UNIT), size, "none")
            return prices.matmul(padded, self._tile)

        self._loops = LORA_LOOP * sum(work.matrices.values())
        self._iteration = 0.0
        for (inputs, widths), count in work.matrices.items():
            factors = sum(factor(inputs) + factor(width) for width in widths)
            # Each part reads the tile's inputs, and the tile's product is read and written again.
            moved = self._tile * (len(widths) * inputs + 2 * sum(widths)) * activation_bytes
            self._iteration += count * (LORA_ITERATION + factors + prices.stream(moved))

    def of_spans(self, spans: Iterable[tuple[int, int]]) -> float:
        """Prices a step's spans, each a length and its adapter's slot."""
        pairs, end = set[tuple[int, int]](), 0
        for length, slot in spans:
            first, end = end, end + length
            if slot >= 0:
                tiles = range(first // self._tile, (end - 1) // self._tile + 1)
                pairs.update((tile, slot // self._block) for tile in tiles)
        return self._loops + len(pairs) * self._iteration


def load_seconds(work: LoraWork, layers: Iterable[int], chips: int) -> float:
    """The host lays out and uploads every chip's share of a layer, and no step overlaps that."""
    return chips * sum(work.layer_bytes[layer] for layer in layers) / ADAPTER_LOAD_RATE
