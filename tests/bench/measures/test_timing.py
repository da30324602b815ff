import jax
import numpy as np
import pytest

from slipstream_bench.measures.steps.shapes import plan_of
from slipstream_bench.measures.steps.timing import _fill_cache
from slipstream_bench.results.records import StepShape
from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.contract import Sampling
from slipstream_engine.options import EngineOptions
from slipstream_engine.runtime.programs import WITH_PROCESSORS
from slipstream_server import worker
from tests.reference import FAMILIES


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen3.5"])
def test_a_timed_step_reads_only_cache_that_was_written(name):
    def unwritten(array):
        ones = np.full(array.nbytes, 255, np.uint8)  # That is NaN in each type.
        return jax.device_put(ones.view(array.dtype).reshape(array.shape), array.sharding)

    def largest(programs):
        return list({x.kind: x for x in programs if x.kind != WITH_PROCESSORS}.values())

    options = EngineOptions(block_size=16, max_num_seqs=4, max_num_batched_tokens=8)
    executor = worker.open_executor(find_model(str(FAMILIES / name)), options, largest)
    executor._cache = jax.tree.map(unwritten, executor._cache)
    plan = plan_of(StepShape(4, 1, 50), executor.limits, Sampling(logprobs=0))
    _fill_cache(executor, [plan])
    assert np.isfinite([x.chosen for x in executor.execute(plan).result().logprobs]).all()
