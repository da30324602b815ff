import numpy as np
import pytest

from slipstream_engine.kernels.shapes import DeltaNet
from tests.support.delta_net import Layer

ODD = DeltaNet(key_heads=2, value_heads=6, key_size=6, value_size=10, taps=4)


@pytest.fixture
def layer_of(kernels_for):
    """Most tests share one shape, and so one compiled program."""
    return lambda *lengths: Layer(kernels_for(np.float32), ODD, lengths, bucket=320, spans=6)


def test_ragged_steps_mix_decodes_with_chunks_of_any_length(layer_of):
    layer = layer_of(300, 4, 9, 132, 3)
    layer.step((1, 0, 1, 3, 1), (0, 0, 2, 0, 0), (2, 0, 3, 9, 2), (3, 0, 129, 3, 4))
    layer.step((2, 3, 4, 2, 2), (0, 2, 299, 0, 5), (1, 1, 2, 1, 6), (3, 129, 131, 4, 4))
    layer.step()
    layer.step(
        (4, 0, 3, 0, 0), (1, 2, 4, 6, 6), (3, 131, 132, 4, 4), (2, 4, 9, 2, 1), (0, 299, 300, 5, 5)
    )
    layer.check()
