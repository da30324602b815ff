"""Result files, and what is written from them."""

import csv
import io
import json

import msgspec
import pytest
from markdown_it import MarkdownIt

from slipstream_bench.recipes.files import read_recipe
from slipstream_bench.reports.listing import listing, spreadsheet
from slipstream_bench.reports.summary import Folders, Summary
from slipstream_bench.reports.tables import Table, flattened
from slipstream_bench.results.files import read_results
from slipstream_bench.results.records import (
    LoadResult,
    Projection,
    QualityResult,
    StepsResult,
    of_type,
    public_flags,
    public_settings,
)
from slipstream_engine.errors import SetupError
from tests.bench.support import ROOT, call, made_up, write_results

SAMPLES = ROOT / "tests/samples"
HOSTILE = ["a|b", "<img src=x>", "[a](b)", "*a* _b_ `c` ~~d~~", "a\\", "&lt;", "Q8_0"]


def test_the_summary_is_what_report_writes():
    call("report", "--check")


def test_the_first_format_opens_whole():
    old, (result,) = (
        json.loads((SAMPLES / "result-v1.json").read_text()),
        read_results(SAMPLES / "result-v1.json"),
    )
    new, machine = msgspec.to_builtins(result), result.environment.machine
    assert old.pop("client_machine") == f"{machine.cores} cores of {machine.processor}"
    assert old.pop("workload").items() <= new["workload"].items()
    assert all(new[key] == value for key, value in old.items() if key != "format_version")


def opened_whole(name):
    stored, results = json.loads((SAMPLES / name).read_text()), read_results(SAMPLES / name)
    for old, new in zip(stored, json.loads(msgspec.json.encode(results)), strict=True):
        if "compiler" in old:
            old["priced_by"] = old.pop("compiler")
        old["format_version"] = new["format_version"]
        assert flattened(old).items() <= flattened(new).items()
    return results


def test_the_third_format_opens_whole():
    shown = listing(opened_whole("result-v3.json"))
    assert "not known" in shown and "skipped prompts" in shown and "unverified" in shown


def test_what_the_second_format_assumed_is_not_taken_as_known(tmp_path):
    old = json.loads((SAMPLES / "result-v2.json").read_text())[1]
    old |= {"server": {}, "recipe": None, "label": "jetstream"}
    old["workload"]["dataset"] = "a.jsonl"
    (tmp_path / "a.json").write_text(json.dumps(old))
    (result,) = read_results(tmp_path / "a.json")
    assert result.total_cached_tokens is None
    assert result.output_throughput_per_chip == old["output_throughput_per_chip"]
    assert {*result.doubts} == {"assumed chips", "skipped prompts", "unverified prompt tokens"}


def test_the_second_format_opens_whole():
    results = opened_whole("result-v2.json")
    assert set(map(type, results)) == {LoadResult, StepsResult, Projection, QualityResult}
    assert "Mean KL" in listing(results)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"format_version": 99}', "format_version 99"),
        ('{"format_version": 2, "kind": "load"}', "is not a whole result"),
        ('{"duration": 1}', "has no format_version"),
        ("{\n,", "line 2: this is not JSON"),
    ],
)
def test_a_bad_result_is_refused(tmp_path, content, cause):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(SetupError, match=cause):
        read_results(tmp_path / "a.json")


def test_users_text_stays_text_in_markdown():
    table = Table({"Name": text} for text in [*HOSTILE, "two\nlines"]).markdown()
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(table)
    cells = [token.children for token in tokens if token.type == "inline"][1:]
    assert {child.type for cell in cells for child in cell} == {"text"}
    assert ["".join(child.content for child in cell) for cell in cells] == [*HOSTILE, "two lines"]


@pytest.mark.parametrize(("roofline_ms", "is_beaten"), [(9, False), (11, True)])
def test_a_step_that_beats_its_roofline_is_pointed_out(roofline_ms, is_beaten):
    (result,) = of_type(StepsResult, read_results(SAMPLES / "result-v2.json"))
    times = {"median_ms": 10, "memory_ms": 1, "compute_ms": roofline_ms}
    steps = (msgspec.structs.replace(result.steps[0], **times),)
    text = listing([msgspec.structs.replace(result, steps=steps)])
    assert ("beat its roofline" in text) == is_beaten


def test_users_text_is_no_formula_in_a_spreadsheet():
    labels = ["=1+1", "@SUM(A1)", " -2", 'a,"b"\nc']
    rows = csv.DictReader(io.StringIO(spreadsheet([made_up(label=x) for x in labels])))
    assert [row["label"] for row in rows] == ["'=1+1", "'@SUM(A1)", "' -2", 'a,"b"\nc']


def test_published_projected_and_measured_rows(tmp_path):
    sample, folders = read_results(SAMPLES / "result-v2.json"), Folders(tmp_path)
    for folder in ("recipes", "results"):
        (tmp_path / "benchmarks" / folder).mkdir(parents=True)
    facts = {
        "quantization": "none",
        "kv_cache_dtype": "bfloat16",
        "max_sequences": 256,
        "max_model_len": 2048,
    }

    def store(chips, kind, speed, ending="", **more):
        (folders.recipes / f"x{chips}.toml").write_text(
            f'based_on = "{ROOT}/benchmarks/recipes/v5e-table-gemma-2b-x{chips}-bf16.toml"'
        )
        result = of_type(kind, sample)[0]
        figures = {"output_throughput": speed}
        if kind is Projection:
            figures = {
                "projected": msgspec.structs.replace(
                    result.projected, **figures, replicas_output_throughput=2600 * chips
                )
            }
        server = facts | {"replicas": chips}
        result = msgspec.structs.replace(
            result,
            model_id="gemma-2b",
            chips=chips,
            server=server,
            workload_name="greedy",
            **figures,
            **more,
        )
        write_results([result], tmp_path / f"benchmarks/results/x{chips}{ending}.json")

    def rows(*wanted):
        """Of the table that has these columns."""
        tables = [x.splitlines() for x in Summary(folders).text.split("\n\n")]
        cells = [[line[2:-2].split(" | ") for line in table] for table in tables]
        header, _, *body = next((x for x in cells if {*wanted} <= {*x[0]}), [[], []])
        return [[row[header.index(name)] for name in wanted] for row in body]

    speeds = ("Kind", "Batch size", "Tokens/s", "Per chip", "Against published")
    store(1, Projection, 2500, ".projected")
    store(8, Projection, 17_400, ".projected")
    assert rows(*speeds)[2:] == [
        ["published", "512", "8,700", "1,088", ""],
        ["*projected*", "*2048*", "*17,400 (capped)*", "*2,175*", "*2.00*"],
    ]
    assert rows("On v5e-8 (scaling)") == [["*17,400 (capped) (6.96)*"]]
    assert "*20,800*" in Summary(folders).text and "x8 has changed" in Summary(folders).text
    store(8, LoadResult, 8700)
    assert rows(*speeds)[3] == ["measured", "2048", "8,700", "1,088", "1.00"]
    assert not rows("On v5e-8 (scaling)")  # It is not held against a projection for one chip.
    store(8, LoadResult, 8700, wrong_length=3)
    assert rows("Against published", "Doubts")[3] == ["", "wrong lengths"]


def test_the_summary_names_what_a_recipe_has_no_result_for(tmp_path):
    for folder in ("recipes", "results"):
        (tmp_path / "benchmarks" / folder).mkdir(parents=True)
    recipe = 'title = "T"\nmodel = "m"\nworkloads.a = {}\nservers = { old = {}, new = {} }'
    (tmp_path / "benchmarks/recipes/a.toml").write_text(recipe)
    assert "no result for this section" in Summary(Folders(tmp_path)).text
    stored = made_up(label="old", recipe_digest="earlier")
    write_results([stored], tmp_path / "benchmarks/results/a.json")
    assert "was made. That has no row for new.**" in Summary(Folders(tmp_path)).text


def test_servers_of_one_label_and_other_settings_get_rows_of_their_own():
    shown = listing([made_up(label="a", server={"quantization": x}) for x in ("int8", "int4")])
    assert "a (quantization int8)" in shown and "a (quantization int4)" in shown


def test_a_peers_keys_and_paths_are_not_stored():
    flags = public_flags("-np 4 --api-key=k --template /home/a/t --max-tokens 9")
    assert flags == "-np 4 --api-key (hidden) --template (a path or address) --max-tokens 9"
    assert public_settings({"HF_TOKEN": "k", "N": "2"}) == {"HF_TOKEN": "(hidden)", "N": "2"}


def test_a_recipe_from_elsewhere_keeps_its_results_beside_it(tmp_path):
    recipe = read_recipe(ROOT / "benchmarks/recipes/cpu-steps.toml")
    assert Folders(ROOT).results(recipe) == ROOT / "benchmarks/results/cpu-steps.json"
    assert Folders(tmp_path).results(recipe) == ROOT / "benchmarks/recipes/cpu-steps.result.json"
