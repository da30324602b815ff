"""The audit of experts and of the cache, on HLO in the compiler's syntax. No compiler wrote it."""

from types import SimpleNamespace

import pytest

from slipstream_engine.models.cache_groups import cache_layout
from slipstream_engine.models.families import read_config
from slipstream_engine.models.folder import presets
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.audit import audit
from slipstream_engine.planning.memory import plan_memory
from slipstream_engine.runtime.programs import Program
from slipstream_engine.weights.model import abstract_model
from tests.reference import FAMILIES

# The small Mixtral's five `down` matrices are 24 x 20.
PROGRAM = """
%multiply (a: s8[5,24,20], b: s32[], c: bf16[16,20]) -> bf16[16,24] {
  %a = s8[5,24,20]{2,1,0} parameter(0)
  %own = s8[1,24,20]{2,1,0} dynamic-slice(%a, %b), dynamic_slice_sizes={1,24,20}
  %wide = bf16[1,24,20]{2,1,0} convert(%own)
  ROOT %product = bf16[16,24]{1,0} convolution(%c, %wide), dim_labels=bf_oi->bf
}
%body (state: (s32[], s8[5,24,20], bf16[16,20])) -> (s32[], s8[5,24,20], bf16[16,20]) {
  %state = (s32[], s8[5,24,20]{2,1,0}, bf16[16,20]{1,0}) parameter(0)
  %stack = s8[5,24,20]{2,1,0} get-tuple-element(%state), index=1
  %tile = bf16[16,24]{1,0} fusion(%stack, %index, %x), kind=kOutput, calls=%multiply
  INSIDE
  ROOT %next = (s32[], s8[5,24,20]{2,1,0}, bf16[16,20]{1,0}) tuple(%index, %stack, %x)
}
ENTRY %main (down: s8[5,24,20], zeros: s8[1,24]) -> bf16[16,20] {
  %down = s8[5,24,20]{2,1,0} parameter(0)
  %zeros = s8[1,24]{1,0} parameter(1)
  %offsets = f32[1,24]{1,0} convert(%zeros)
  BEFORE
  %first = (s32[], s8[5,24,20]{2,1,0}, bf16[16,20]{1,0}) tuple(%zero, %down, %x)
  %loop = (s32[], s8[5,24,20]{2,1,0}, bf16[16,20]{1,0}) while(%first), condition=%test, body=%body
  ROOT %out = bf16[16,20]{1,0} get-tuple-element(%loop), index=2
}
"""
SLICED = "%one = s8[1,24,20]{2,1,0} dynamic-slice(%stack, %index)\n"
COPIED, WIDENED = "all the experts of a layer are copied", "bad writes a widened copy"


@pytest.mark.parametrize(
    ("place", "lines", "expected"),
    [
        ("INSIDE", "", []),
        ("INSIDE", SLICED, []),
        ("INSIDE", SLICED + "  %bad = bf16[1,24,20]{2,1,0} convert(%one)", [WIDENED]),
        ("INSIDE", "%bad = s8[5,24,20]{2,1,0} copy(%stack)", [COPIED]),
        ("BEFORE", "%bad = s8[5,24,20]{1,2,0} copy(%down)", [COPIED]),
        ("BEFORE", "%bad = bf16[5,24,20]{2,1,0} convert(%down)", [WIDENED, COPIED]),
    ],
)
def test_only_a_copy_of_the_experts_is_a_fault(place, lines, expected):
    options = EngineOptions(quantization="int8", tpu_kernels="xla")
    model = abstract_model(read_config(FAMILIES / "mixtral"), 1, "tpu", options)
    plan = plan_memory(model, options, 2**33)
    faults = faults_of(PROGRAM.replace(place, lines), model, plan)
    assert [x.removesuffix(" of quantized weights") for x in faults] == expected


def faults_of(text, model, plan):
    sizes = dict.fromkeys(("argument", "generated_code", "temp"), 0)
    sizes |= dict.fromkeys(("output", "alias"), plan.cache_bytes)
    compiled = SimpleNamespace(
        as_text=lambda: text,
        memory_analysis=lambda: SimpleNamespace(**{f"{x}_size_in_bytes": sizes[x] for x in sizes}),
    )
    return list(audit(model, plan, Program("forward", 16), compiled).faults)


@pytest.mark.parametrize(
    ("preset", "copied", "expected"),
    [
        ("gemma-3-1b", None, []),  # Several layers have pages in one array.
        ("gemma-4-e4b", None, []),  # Several have the same pages.
        ("qwen3.5-9b", None, []),
        ("qwen3.5-9b", "recurrent", ["the recurrent states are copied"]),
        ("qwen3.5-9b", "entries", ["the cache is copied or read by a copy"]),
    ],
)
def test_only_a_copy_of_pages_or_states_is_a_fault(preset, copied, expected):
    options = EngineOptions(quantization="int8")
    model = abstract_model(read_config(presets()[preset]), 1, "tpu", options)
    plan = plan_memory(model, options, 2**34)
    cache, lines = model.cache_types(plan.limits), []
    kernel = 'custom-call({}), custom_call_target="tpu_custom_call"'
    for layer, place in enumerate(cache_layout(model.config, plan.limits.windows).places):
        for part, array in cache[place.array]._asdict().items():
            if array is not None:
                name, shape = f"%{part}{layer}", f"f32[{','.join(map(str, array.shape))}]"
                update = ("scatter({})" if part == "conv" else kernel).format(name)
                lines += [f"{name} = {shape} parameter(0)", f"{name}.new = {shape} {update}"]
                lines += [f"{name}.old = {shape} copy({name})"] * (part == copied)
    text = "\n  ".join(["ENTRY %main () -> f32[] {", *lines]) + "\n}\n"
    assert faults_of(text, model, plan) == expected
