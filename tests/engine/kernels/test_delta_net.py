import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from slipstream_engine.kernels.reference import ReferenceKernels
from slipstream_engine.kernels.shapes import DeltaNet
from slipstream_engine.planning.delta_net_cost import delta_net_scratch_bytes
from tests.support.delta_net import Layer, argument_types, program_of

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


def test_several_spans_go_on_from_one_state(layer_of):
    layer = layer_of(21, 21, 22, 60, 30)
    for fork in range(1, 5):
        layer.qkvz[fork][:20], layer.ba[fork][:20] = layer.qkvz[0][:20], layer.ba[0][:20]
    layer.step((0, 0, 20, 0, 7))
    layer.step((0, 20, 21, 7, 0), (3, 20, 60, 7, 3), (1, 20, 21, 7, 1), (2, 20, 22, 7, 2))
    layer.step((4, 20, 30, 7, 7))
    for output in layer.outputs:
        output[:20] = layer.outputs[0][:20]
    layer.check()


@pytest.mark.parametrize("length", [1, 5])
def test_nan_stays_in_its_own_sequence_and_a_new_one_can_take_its_state(layer_of, length):
    layer = layer_of(*[2 * length] * 3, length)
    layer.qkvz[1][:], layer.ba[1][:] = np.nan, np.nan
    for first in (0, length):
        layer.step(*[(each, first, first + length, each, each) for each in range(3)])
    layer.step((3, 0, length, 1, 1))
    layer.check(0, 2, 3)
    assert np.isnan(layer.outputs[1]).all()


def test_weak_decay_is_exact_after_decay_that_underflows(layer_of):
    layer = layer_of(200)
    decay_inputs = layer.ba[0][:, ODD.value_heads :]
    decay_inputs[:100], decay_inputs[100:], decay_inputs[150] = 1e4, -3, 3e38
    layer.step((0, 0, 200, 0, 0))
    layer.check()


def test_a_long_run_of_one_token_that_never_decays_is_stable(layer_of):
    """Its keys are all equal, and beta is 1, which is the worst case for a chunk's inverse."""
    layer = layer_of(960)
    layer.qkvz[0][50:900] = layer.qkvz[0][50]
    layer.ba[0][:] = np.repeat([20, -30], ODD.value_heads)
    for first in range(0, 960, 320):
        layer.step((0, first, first + 320, 0, 0))
    layer.check()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "bucket", "spans"),
    [
        (DeltaNet(key_heads=1, value_heads=1, key_size=1, value_size=1, taps=1), 1, 1),
        (DeltaNet(key_heads=3, value_heads=3, key_size=33, value_size=84, taps=2), 3, 2),
        # XLA takes these decodes in several iterations, of which the last is moved back to fit.
        (DeltaNet(key_heads=16, value_heads=48, key_size=128, value_size=128, taps=4), 14, 7),
    ],
    ids=["least", "odd", "qwen3.5-27b"],
)
def test_other_shapes(kernels_for, shape, bucket, spans):
    lengths = [2 + bucket] + [2] * (spans - 1)
    layer = Layer(kernels_for(np.float32), shape, lengths, bucket=bucket, spans=spans, states=spans)
    for first in range(2):
        layer.step(*[(each, first, first + 1, each, each) for each in range(spans)])
    layer.step((0, 2, 2 + bucket, 0, 0))
    layer.check()


def test_in_cpp_neither_chunks_nor_neighbours_change_a_bit(kernels_for):
    if (kernels := kernels_for(np.float32)).name == "reference":
        pytest.skip("XLA's two forms round differently")
    shape = DeltaNet(key_heads=2, value_heads=4, key_size=21, value_size=84, taps=4)
    layer = Layer(kernels, shape, [200, 200, 7], bucket=256, spans=2)
    layer.qkvz[1], layer.ba[1] = layer.qkvz[0], layer.ba[0]
    layer.step((0, 0, 200, 0, 0))
    for turn, (first, end) in enumerate(itertools.pairwise([0, 1, 3, 70, 71, 72, 199, 200])):
        layer.step((2, turn, turn + 1, 3, 3), (1, first, end, 2 - turn % 2, 1 + turn % 2))
    layer.check()
    np.testing.assert_array_equal(layer.outputs[0], layer.outputs[1])
    for states in map(np.asarray, layer.states):
        np.testing.assert_array_equal(states[0], states[1])


@pytest.mark.parametrize("pair", [(12, 0), (-1, 0), (0, 12), (0, -1)])
def test_cpp_refuses_a_state_that_does_not_exist(layer_of, pair):
    if (layer := layer_of(2)).kernels.name == "reference":
        pytest.skip("XLA clips a read and drops a write")
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="a state lies outside"):
        layer.step((0, 1, 2, *pair))


@pytest.mark.slow
def test_bfloat16_activations_leave_the_state_in_float32():
    kernels = ReferenceKernels(np.dtype(jnp.bfloat16))
    layer = Layer(kernels, ODD, [303, 3], bucket=320, spans=2, dtype=jnp.bfloat16)
    layer.step((0, 0, 300, 0, 0))
    for first in range(3):
        layer.step((1, first, first + 1, 1, 1), (0, 300 + first, 301 + first, 0, 0))
    layer.check(tolerance=2**-7)  # The output is rounded twice.


@pytest.mark.slow
def test_xla_updates_the_states_in_place_within_the_planned_scratch():
    shape = DeltaNet(key_heads=2, value_heads=6, key_size=128, value_size=128, taps=4)
    kernels = ReferenceKernels(np.dtype(jnp.bfloat16))
    types = argument_types(kernels, shape, bucket=512, spans=256, states=20_000)
    memory = program_of(kernels).lower(*types).compile().memory_analysis()
    planned = delta_net_scratch_bytes(shape, 512, 256)
    assert planned < 4 * types[3].conv.size  # So not even the smaller array can have been copied.
    assert planned / 4 < memory.temp_size_in_bytes <= planned
