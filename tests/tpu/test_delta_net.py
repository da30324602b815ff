"""Gated DeltaNet on a TPU: the Pallas kernel for decodes, its self-check, and what is lowered."""

import dataclasses
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from slipstream_engine.errors import KernelFault, SetupError
from slipstream_engine.kernels.shapes import DeltaNet
from slipstream_engine.kernels.tpu import ops
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.delta_net_cost import delta_net_seconds
from slipstream_engine.planning.hardware import CHIPS
from slipstream_engine.planning.prices import Prices
from slipstream_engine.platform import devices
from slipstream_engine.runtime import compilation
from slipstream_engine.startup import load
from slipstream_engine.startup.delta_net_check import check_delta_net
from slipstream_engine.weights.model import make_model
from tests.support import interpreted_tpu
from tests.support.delta_net import Layer, argument_types, program_of
from tests.support.folders import FAMILIES, copy_of
from tests.tpu.lowering import model_for_a_tpu, operations
from tests.tpu.test_compiler import job_for

pytestmark = pytest.mark.slow
SHAPE = DeltaNet(key_heads=2, value_heads=6, key_size=128, value_size=128, taps=4)
OPTIONS = {"max_num_seqs": 6, "max_num_batched_tokens": 16}


def test_decodes_agree_with_numpy(tpu_kernels):
    layer = Layer(tpu_kernels(np.float32), SHAPE, [8, 8, 3, 2, 2], bucket=16, spans=5, states=6)
    layer.qkvz[1][:6], layer.ba[1][:6] = layer.qkvz[0][:6], layer.ba[0][:6]
    layer.qkvz[4][:] = np.nan
    layer.step((0, 0, 6, 0, 0))  # It has no decode, and neither has the next.
    layer.step()
    layer.step((4, 0, 1, 5, 5), (2, 0, 2, 1, 1), (0, 6, 7, 0, 2), (1, 6, 7, 0, 3), (3, 0, 1, 4, 4))
    layer.step((1, 7, 8, 3, 0), (4, 1, 2, 5, 5), (3, 1, 2, 4, 4), (0, 7, 8, 2, 2), (2, 2, 3, 1, 1))
    layer.outputs[1][:6] = layer.outputs[0][:6]
    layer.check(0, 1, 2, 3)


@pytest.mark.parametrize(
    ("kernels", "shape", "kernel_calls"),
    [
        (ops.XlaKernels, SHAPE, 0),
        (ops.PallasKernels, SHAPE, 1),
        (ops.PallasKernels, dataclasses.replace(SHAPE, key_heads=16, value_heads=64), 1),
        (ops.PallasKernels, dataclasses.replace(SHAPE, key_size=6), 0),
    ],
)
@pytest.mark.parametrize(("bucket", "states"), [(16, 40), (2048, 600)])
def test_it_lowers_and_touches_the_states_only_to_index_them(
    kernels, shape, kernel_calls, bucket, states
):
    kernels = kernels(np.dtype(jnp.bfloat16))
    types = argument_types(kernels, shape, bucket=bucket, spans=min(bucket, 256), states=states)
    mesh = AbstractMesh((1,), ("x",), abstract_device=AbstractDevice("TPU v5 lite", 1, "tpu"))
    with jax.sharding.use_abstract_mesh(mesh):
        lowered = program_of(kernels).trace(*types).lower(lowering_platforms=("tpu",))
    found, whole = operations(lowered), [list(x.shape) for x in types[3]]
    calls = [x.attributes["call_target_name"].value for x in found if "custom_call" in x.name]
    assert calls == ["tpu_custom_call"] * kernel_calls
    users = {
        each.name.split(".")[1]
        for each in found
        if any(getattr(x.type, "shape", None) in whole for x in each.operands)
    }
    indexing = {"gather", "scatter", "dynamic_slice", "dynamic_update_slice", "custom_call"}
    assert users - {"call", "while", "return"} <= indexing


def test_the_cost_of_a_chunk_counts_the_matmuls_that_are_lowered():
    class Operations(Prices):
        def attention(self, moved_bytes, operations=0, iterations=0):
            return operations

    kernels = ops.XlaKernels(np.dtype(np.float32))
    types = argument_types(kernels, SHAPE, bucket=128, spans=4, states=4)
    lowered, counted = program_of(kernels).lower(*types), 0
    for each in operations(lowered):
        if each.name == "stablehlo.dot_general":  # Each sums over 128 tokens or 128 elements.
            counted += 2 * 128 * math.prod(each.result.type.shape)
    prices = Operations(CHIPS["v5e"], float32=True)
    # Four tokens take one turn of the inverse's loop, so that each matmul runs once.
    priced = delta_net_seconds(
        SHAPE, prices, [4], bucket=128, spans=4, activation_bytes=4, pallas=False
    )
    assert round(priced) == counted


@pytest.fixture
def folder(tmp_path):
    """One layer of each kind, with the heads that the kernel takes."""
    config = json.loads((FAMILIES / "qwen3.5" / "config.json").read_text())["text_config"]
    config |= {"num_hidden_layers": 2, "layer_types": config["layer_types"][:2]}
    config |= {"linear_key_head_dim": 128, "linear_num_key_heads": 2}
    config |= {"linear_value_head_dim": 128, "linear_num_value_heads": 4}
    return copy_of("qwen3.5", tmp_path, text_config=config)


@pytest.fixture
def check(folder, monkeypatch):
    interpreted_tpu.install(setattr=monkeypatch.setattr)
    job = job_for(folder, "v5e-1", OPTIONS)
    model = make_model(job.config, devices.mesh_of(jax.devices()[:1]), "tpu", job.options)
    return lambda: check_delta_net(model, job.layout.memory.limits)


def sabotage(monkeypatch, fault):
    def faulty(tokens, states, decodes):
        return kernel(tokens, states, fault(decodes))

    kernel = ops.PallasRecurrence(None)
    monkeypatch.setattr(ops, "PallasRecurrence", lambda _: faulty)


def test_the_self_check_passes_a_sound_kernel(check):
    check()


def test_the_self_check_lowers_for_several_chips(folder, monkeypatch):
    def lower_all(lowerings, *_):
        texts.extend(lower().as_text() for lower in lowerings)
        raise SetupError("there is no compiler")

    job = job_for(folder, "v5e-4", {"tensor_parallel_size": 2})
    model, texts = model_for_a_tpu(job, monkeypatch), []
    monkeypatch.setattr(compilation, "compile_all", lower_all)
    with pytest.raises(SetupError, match="no compiler"):
        check_delta_net(model, job.layout.memory.limits)
    assert ["tpu_custom_call" in text for text in texts] == [True, True]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: x._replace(read=x.write), "outputs disagree .* in what is finite"),
        (lambda x: x._replace(write=x.write.at[1].set(x.write[0])), "states disagree"),
        (lambda x: x._replace(is_new=x.live > 0 * x.read), "outputs disagree .* by up to"),
    ],
    ids=["reads the state to write", "writes another state", "reads zeros"],
)
def test_the_self_check_finds_a_fault(check, monkeypatch, fault, message):
    sabotage(monkeypatch, fault)
    with pytest.raises(KernelFault, match=message):
        check()


def test_a_faulty_kernel_gives_way_to_xla_at_start_up(folder, monkeypatch):
    interpreted_tpu.install(setattr=monkeypatch.setattr)
    monkeypatch.setattr(load, "check_attention", lambda *_: 0)  # It is slow in the interpreter.
    sabotage(monkeypatch, lambda x: x._replace(read=x.write))
    info = load.load_executor(str(folder), EngineOptions(**OPTIONS, load_format="dummy")).info
    assert info.kernels == "xla" and "Gated DeltaNet's outputs" in info.fallbacks["kernels"]
