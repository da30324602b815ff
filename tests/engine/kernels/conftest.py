import numpy as np
import pytest

from slipstream_engine.kernels.cpu.build import VARIANTS, runnable_variants
from slipstream_engine.kernels.select import select_kernels


@pytest.fixture(params=["reference", *VARIANTS])
def kernels_for(request):
    """Gives each variant's kernels in turn, for a dtype."""
    if request.param not in ("reference", *runnable_variants()):
        pytest.skip("this processor cannot run it")
    # Three threads, so that work is shared unevenly whatever the machine.
    return lambda dtype: select_kernels("cpu", np.dtype(dtype), request.param, 3)
