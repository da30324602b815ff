"""Stands in for the host's tier of LoRA adapters, which a projection takes to hold them all."""

from collections.abc import Sequence
from concurrent.futures import Future

from slipstream_bench.load.workload import Workload
from slipstream_bench.measures.steps.fitted import FittedPrices
from slipstream_engine.contract import AdapterLayer, LoraMatrix
from slipstream_engine.errors import SetupError
from slipstream_engine.planning.cost_model import CostModel
from slipstream_server.orchestrator.lora_manager import Fetch


def fetch_for(workload: Workload, prices: CostModel | FittedPrices) -> Fetch | None:
    """Only the size of an adapter's layers is real, since that sets the pace of its load."""
    if not workload.lora_modules:
        return None
    if not isinstance(prices, CostModel):
        raise SetupError("no timed step has an adapter; leave out --lora-modules")
    if not (lora := prices.work.lora):
        raise SetupError("a workload with --lora-modules needs --enable-lora")
    filling = {size: bytes(size * prices.work.chips) for size in set(lora.layer_bytes)}
    found: Future[Sequence[AdapterLayer]] = Future()
    found.set_result([{"": LoraMatrix(lora.rank, filling[x], b"")} for x in lora.layer_bytes])
    return lambda _: found
