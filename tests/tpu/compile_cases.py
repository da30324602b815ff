"""The compiler's process, for the kernel's test cases in place of a model's programs."""

import jax
import numpy as np

from slipstream_engine.kernels.tpu.ops import PallasKernels
from slipstream_engine.planning import proof
from tests.support.ragged import Batches
from tests.tpu.test_attention import CASES


def compile_case(model, case):
    batches, kernels = Batches(case), PallasKernels(np.dtype(case.dtype))
    arguments = (batches.pages(kernels), *batches.inputs(batches.steps[0]))
    types = jax.tree.map(lambda x: model.replicated(x.shape, x.dtype), arguments)
    with jax.sharding.use_abstract_mesh(model.mesh.abstract_mesh):
        assert "tpu_custom_call" in batches.program(kernels).lower(*types).compile().as_text()
    return str(case)


if __name__ == "__main__":
    proof.compile_and_audit = lambda job: [
        compile_case(proof.describe_model(job), x) for x in CASES
    ]
    proof.main()
