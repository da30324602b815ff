import csv
import io
import json

import msgspec
import pytest
from markdown_it import MarkdownIt

from slipstream_bench.reports.tables import flattened
from slipstream_bench.results.files import read_results
from slipstream_bench.results.records import (
    COST_MODEL,
    Check,
    Projection,
    StageResult,
    StepsResult,
    of_type,
)
from tests.bench.support import ROOT, call, write_results

SAMPLE = ROOT / "tests/samples/qualify-v3.json"
HOSTILE = "x</details><img src=a> | [a](b) *c* `d`\n# e www.a.example"
replace = msgspec.structs.replace


@pytest.fixture
def summary_of(tmp_path):
    for folder in ("recipes", "results/qualify"):
        (tmp_path / "benchmarks" / folder).mkdir(parents=True)
    (tmp_path / "benchmarks/recipes/one.toml").write_text('model = "gemma-2b"\n[steps]')

    def summary_of(results, fails=False):
        write_results(results, tmp_path / "benchmarks/results/qualify/[a](b).json")
        error = call("report", "--root", tmp_path, fails=fails)
        return error if fails else (tmp_path / "summary.md").read_text()

    return summary_of


def test_the_sample_opens_whole():
    opened = json.loads(msgspec.json.encode(read_results(SAMPLE)))
    for old, new in zip(json.loads(SAMPLE.read_text()), opened, strict=True):
        assert flattened(old).items() <= flattened(new).items()
    assert "Stages: 3 passed" in call("report", SAMPLE)
    rows = csv.DictReader(io.StringIO(call("report", "--csv", SAMPLE)))
    assert [row["check.subject"] for row in rows][:2] == ["opening", "the model's heads"]


def test_files_share_no_table():
    other = ROOT / "tests/samples/result-v2.json"
    apart = [call("report", file).strip() for file in (other, SAMPLE, SAMPLE)]
    assert call("report", SAMPLE, other, SAMPLE).strip() == "\n\n".join(apart)


def test_projections_stand_beside_measurements_and_are_marked(summary_of):
    check, stage, timed, *load = read_results(SAMPLE)
    timed = replace(timed, steps=[replace(x, median_ms=30) for x in timed.steps])
    prices = [replace(x, median_ms=ms) for x, ms in zip(timed.steps[::-1], (10, 20), strict=False)]
    projection = of_type(Projection, read_results(ROOT / "tests/samples/result-v2.json"))[0]
    priced = replace(timed, priced_by=COST_MODEL, steps=prices)
    lines = summary_of([check, stage, timed, priced, *load, projection]).splitlines()
    assert any("| ms, measured | ms, projected | Measured over projected |" in x for x in lines)
    steps = [x.split(" | ")[6:9] for x in lines if "| decode of" in x or "| prefill of" in x]
    assert steps == [["30.0", "", ""], ["30.0", "*20.0*", "1.50"], ["30.0", "*10.0*", "3.00"]]
    measured, projected = (x.split("|")[1:-1] for x in lines if " prompts, " in x)
    assert measured[0] == " measured " and not any("*" in cell for cell in measured)
    assert all(cell.startswith(" *") for cell in projected if cell.strip())


def test_a_stranger_s_text_stays_text(summary_of):
    def hostile(result):
        place = replace(result.environment, commit=HOSTILE, packages={"jax": HOSTILE})
        facts = dict.fromkeys(("device", "kernels", "quantization", "replicas"), HOSTILE)
        texts = {"label": HOSTILE, "model_id": HOSTILE, "date": HOSTILE}
        doubts = {HOSTILE: HOSTILE, "": ""}
        result = replace(result, **texts, environment=place, server=facts, doubts=doubts)
        if isinstance(result, StageResult):
            checks = [Check(HOSTILE, "failed", HOSTILE, {HOSTILE: 1})]
            return replace(result, cause=HOSTILE, checks=checks)
        if isinstance(result, StepsResult):
            return replace(result, steps=[replace(x, median_ms=0) for x in result.steps])
        return result

    section = summary_of(list(map(hostile, read_results(SAMPLE)))).partition(") found: ")[2]
    tokens = MarkdownIt().enable("table").parse(section)
    assert {x.type for token in tokens for x in token.children or ()} == {"text"}
    markup = [x.content.strip() for x in tokens if x.type in ("html_block", "heading_open")]
    assert markup == ["<details><summary>Checks</summary>", "</details>"]


def test_another_kind_of_result_is_refused_among_them(summary_of):
    others = read_results(ROOT / "tests/samples/result-v3.json")
    assert "is not a file of `slipstream-bench qualify`" in summary_of(others, fails=True)
