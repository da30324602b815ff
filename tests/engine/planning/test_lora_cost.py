import pytest

from slipstream_engine.planning.hardware import CHIPS
from slipstream_engine.planning.lora_cost import LoraCost
from slipstream_engine.planning.prices import Prices
from slipstream_engine.planning.records import LoraWork


@pytest.mark.parametrize(
    ("rank", "spans", "iterations"),
    [
        (16, [(2048, -1)], 0),
        (16, [(1, slot) for slot in range(8)], 1),
        (16, [(1, 7), (1, 8), (1, 63)], 3),
        (16, [(256, -1), (256, 0)], 1),
        (16, [(255, -1), (258, 0)], 3),
        (128, [(1, slot % 5) for slot in range(200)], 5),
    ],
)
def test_the_price_follows_the_tiles_and_blocks_in_use_and_not_the_slots(rank, spans, iterations):
    work = LoraWork(slots=64, rank=rank, matrices={(4096, (4096, 1024)): 32}, layer_bytes=())
    cost = LoraCost(work, Prices(CHIPS["v5e"]), bucket=2048, activation_bytes=2)
    idle, once = cost.of_spans([]), cost.of_spans([(1, 0)])
    assert cost.of_spans(spans) - idle == pytest.approx(iterations * (once - idle))
    # An iteration multiplies 256 rows by 128 ranks, which a v5e cannot do above its peak.
    assert 1 < (once - idle) * 197e12 / (32 * 2 * 256 * 128 * (2 * 4096 + 5120)) < 10
