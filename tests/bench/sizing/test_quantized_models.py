"""A checkpoint that is already quantized is sized as it is, and is given no measured loss."""

from slipstream_bench.sizing.candidates import precisions
from slipstream_bench.sizing.quality import is_measured, unmeasured_text
from slipstream_bench.targets.engines import EngineSpec
from tests.reference import FAMILIES, QUANTIZED


def test_only_its_own_quantization_is_searched():
    for name, stored in [("awq", "int4"), ("compressed-w8a8", "int8"), ("fp8-phi3", "int8")]:
        found = precisions(EngineSpec("", str(QUANTIZED / name), {}))
        assert [flags["quantization"] for flags in found] == [stored] * 2


def test_the_measured_loss_is_only_for_our_own_recipes():
    ours = (FAMILIES / "qwen2", "tests/samples/checkpoint-v1-int8")
    others = (QUANTIZED / "awq", QUANTIZED / "fp8-phi3", "tests/samples/checkpoint-v2-awq")
    found = [is_measured(EngineSpec("", str(model), {})) for model in (*ours, *others)]
    assert found == [True, True, False, False, False]


def test_what_is_quantized_beside_mxfp4_is_named():
    engines = (
        EngineSpec("", str(QUANTIZED / x), {"quantization": "int4"}) for x in ("mxfp4", "awq")
    )
    assert ["int4 for its other weights" in unmeasured_text(x) for x in engines] == [True, False]
