"""What the experts of all layers cost for a step's tokens, with XLA's grouped matmul."""

from typing import NamedTuple

from slipstream_engine.kernels.reference_blocking import expert_tiling
from slipstream_engine.planning.expert_load import busiest_tiles
from slipstream_engine.planning.prices import EXPERT_ITERATION, Prices, routing_overhead
from slipstream_engine.planning.records import ExpertWork


class ExpertSeconds(NamedTuple):
    matmuls: float
    quantization: float
    routing: float  # Choosing the experts, the loops' own time, and moving rows to and from tiles.


def expert_seconds(
    work: ExpertWork, prices: Prices, tokens: int, bucket: int, activation_bytes: int
) -> ExpertSeconds:
    """Padding is not routed, so the number of tiles follows `tokens`. Their size, and the arrays
    around the loop, follow the bucket."""
    share, matmuls, quantization = work.share, 0.0, 0.0
    routing = sum(work.down.values()) * routing_overhead(share.per_token)
    pairs = bucket * share.per_token
    for of_layers, is_down in ((work.gate_up, False), (work.down, True)):
        for matmul, layers in of_layers.items():
            tile, most_tiles = expert_tiling(bucket, share.per_token, share.per_chip, matmul.recipe)
            tiles = busiest_tiles(share, tokens, tile)
            matmuls += layers * tiles * prices.matmul(matmul, tile)
            quantization += layers * tiles * prices.beside_matmul(matmul, tile)

            outputs = matmul.outputs if is_down else matmul.outputs // 2  # The gate halves them.
            # A bucket of one tile goes into the first matmul as it is.
            gathered = pairs * outputs + tiles * tile * matmul.inputs * (is_down or tile < bucket)
            # The array for the tiles is filled first, and the weighted sum reads every pair.
            streamed = (most_tiles * tile + pairs * is_down) * outputs
            routing += layers * (
                tiles * EXPERT_ITERATION
                + prices.gather(gathered * activation_bytes)
                + prices.stream(streamed * activation_bytes)
            )
    return ExpertSeconds(matmuls, quantization, routing)
