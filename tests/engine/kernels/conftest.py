import numpy as np
import pytest

from slipstream_engine.kernels.cpu.build import VARIANTS, runnable_variants
from slipstream_engine.kernels.select import select_kernels
from slipstream_engine.options import EngineOptions

# Building a variant takes ten seconds, so the quick tests run only the one that serves here.
QUICK = ("reference", runnable_variants()[0])


@pytest.fixture(
    params=[
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in ("reference", *VARIANTS)
    ]
)
def kernels_for(request):
    """Gives each variant's kernels in turn, for a dtype."""
    if request.param not in ("reference", *runnable_variants()):
        pytest.skip("this processor cannot run it")
    # Three threads, so that work is shared unevenly whatever the machine.
    options = EngineOptions(cpu_kernels=request.param, cpu_threads=3)
    return lambda dtype: select_kernels("cpu", np.dtype(dtype), options)
