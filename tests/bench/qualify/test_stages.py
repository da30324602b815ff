import math
import os
from pathlib import Path

import pytest

from slipstream_bench.measures.steps.timing import price_steps
from slipstream_bench.qualify import transformers_peer
from slipstream_bench.qualify.logprobs import agreement, stored_reference
from slipstream_bench.qualify.plan import Host, stages_for
from slipstream_bench.qualify.sizes import sizes_for
from slipstream_bench.qualify.stage import StageContext, start_checks
from slipstream_bench.results.files import read_results
from slipstream_bench.results.records import StageResult
from slipstream_bench.targets.engines import EngineSpec
from tests.bench.support import bench
from tests.reference import from_transformers
from tests.support import interpreted_tpu

V5E_8 = Host("tpu", 8, "v5e")
# It gives each query back, which is finite and of the right size.
WRONG_KERNEL = """
from slipstream_engine.kernels.tpu import ops
def attend(qkv, rotation, pages, *others):
    head_size = 2 * rotation.cos.shape[1]
    return qkv[:, : qkv.shape[1] - 2 * pages.entries.shape[2] * head_size], pages
ops.attention.attend = attend
"""


def test_the_package_has_the_logprobs_of_transformers():
    shipped, made = stored_reference(), from_transformers()
    assert (shipped.model, shipped.made_with) == (made["model"], made["made_with"])
    assert [list(shipped.ids), list(shipped.logprobs)] == [
        made["prose"][key] for key in ("ids", "logprobs")
    ]


@pytest.mark.parametrize(
    ("errors", "verdict"),
    [
        ([0.03] * 99 + [0.3], "passed"),
        ([0.2] * 100, "failed"),
        ([0] * 99 + [-2], "failed"),
        ([0] * 99 + [math.nan], "failed"),
    ],
)
def test_logprobs_may_differ_only_by_rounding(errors, verdict):
    assert agreement("", errors, [0] * 100, "").verdict == verdict


@pytest.mark.parametrize(
    ("host", "layouts"),
    [
        (V5E_8, [(8, 1), (1, 8), (4, 2), (2, 4)]),
        (Host("tpu", 4, "v6e"), [(4, 1), (1, 4), (2, 2)]),
        (Host("tpu", 1, "v5e"), [(1, 1)]),
        (Host("tpu", 4, "v4"), [(1, 1), (1, 4), (1, 2)]),
        (Host("gpu", 2), [(2, 1), (1, 2)]),
    ],
)
def test_every_layout_is_started(host, layouts):
    stages = stages_for(host, sizes_for(host.platform, quick=False))
    assert [x.run.args[1:] for x in stages if x.kind == "layouts"] == layouts


@pytest.mark.parametrize("quick", [False, True])
def test_every_step_fits_a_v5e_and_has_a_price(quick):
    stages = [x for x in stages_for(V5E_8, sizes_for("tpu", quick=quick)) if x.kind == "steps"]
    for engine, grid, hardware in (stage.run.args for stage in stages):
        assert [x.shape.sizes for x in price_steps(engine, grid, hardware).steps] == grid.sizes
    assert len(stages) == 3


@pytest.mark.parametrize(("second", "kernels"), [("failed", "xla"), ("passed", "auto")])
def test_later_stages_leave_a_kernel_that_failed_twice(second, kernels):
    earlier = [
        StageResult(label=stage.label, model_id="", verdict=verdict)
        for stage, verdict in zip(
            stages_for(V5E_8, sizes_for("tpu", quick=True)),
            ["passed", "failed", second],
            strict=False,
        )
    ]
    engine = StageContext(earlier, 0, Path()).on_working_kernels(EngineSpec("", "gemma-2b", {}))
    assert engine.options.tpu_kernels == kernels


def test_a_faulty_program_is_no_clean_start():
    assert list(start_checks({"fallbacks": {}, "program_faults": ()})) == []
    (check,) = start_checks({"fallbacks": {}, "program_faults": ("a copy", "another")})
    assert (check.verdict, check.detail) == ("degraded", "a copy; another")


@pytest.mark.skipif(not transformers_peer.is_installed(), reason="it needs torch and transformers")
def test_transformers_decodes_the_same_shapes(tiny_folder):
    engine, grid = (
        EngineSpec("", str(tiny_folder), {"device": "cpu"}),
        sizes_for("cpu", quick=True).grid,
    )
    *_, timed, check = transformers_peer.decodes(engine, grid, StageContext([], 0, Path()))
    assert [x.shape.sizes for x in timed.steps] == [(1, 1, 128), (8, 1, 128)]
    assert timed.server["kernels"].startswith("transformers ") and check.verdict == "passed"


@pytest.mark.slow
def test_a_wrong_kernel_fails_its_check_and_the_run_goes_on(tiny_folder, tmp_path):
    variables = interpreted_tpu.environment(tmp_path / "site", then=WRONG_KERNEL)
    flags = ["--stage", "self-check", "--stage", "layouts", "--model", tiny_folder]
    done = bench(
        "qualify", *flags, "--output", tmp_path / "a.json", status=1, env=os.environ | variables
    )
    check, layout = read_results(tmp_path / "a.json")
    assert check.verdict == "failed" and "disagrees with dense" in check.checks[-1].detail
    verdicts = {x.subject: x.verdict for x in layout.checks}
    assert (layout.verdict, verdicts["answers"]) == ("degraded", "passed")
    assert verdicts["fallback: kernels"] == "degraded"
    assert "did not pass: self-check; layout 1 x 1" in done.stderr
    assert "| layout 1 x 1 | degraded |" in bench("report", tmp_path / "a.json").stdout
