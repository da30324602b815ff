"""A figure is right, or carries its doubts into every table that is made from it."""

import csv
import io
import itertools
import json
import os
from pathlib import Path

import msgspec
import pytest
from aiohttp import web

from slipstream_bench.measures import load
from slipstream_bench.projection import project
from slipstream_bench.results.files import read_results
from slipstream_bench.results.records import HostCosts
from tests.bench.support import (
    END,
    ROOT,
    TOKEN,
    at_once,
    call,
    jetstream,
    made_up,
    mock,
    scripted,
    usage,
    workload,
    write_results,
)

SMALL = ("--num-prompts", 2, "--input-len", 8, "--output-len", 32)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(url, *flags, out="a.json"):
    """What it printed, and its file as any other program would read it."""
    shown = call("run", "--base-url", url, *flags, "--out", out)
    return shown, json.loads(Path(out).read_text())


def long_prompts(*flags, context):
    """Nine prompts of 1,000 words, and "hi". Gives the words of each prompt that was sent too."""
    prompts, sent = ["word " * 1000] * 9 + ["hi"], []
    Path("d.jsonl").write_text("\n".join(json.dumps({"prompt": x}) for x in prompts))

    def answer(body):
        sent.append(len(body["prompt"].split()))
        return at_once(body)

    with mock(answer, entry=context) as url:
        return *run(url, "--dataset", "d.jsonl", "--num-prompts", 10, *flags), sent


@pytest.mark.parametrize(
    "context", [{}, {"max_model_len": 4096}, {"slipstream": {"max_model_len": 4096}}]
)
def test_long_prompts_that_the_server_can_take_are_sent(context):
    _, result, sent = long_prompts(context=context)
    assert sum(words > 1000 for words in sent) == 9 and result["skipped_prompts"] == 0


@pytest.mark.parametrize(
    ("context", "flags"),
    [(512, ()), (2048, ("--output-len", 1500)), (4096, ("--max-input-len", 100))],
)
def test_skipped_prompts_are_in_the_result_and_its_tables(context, flags):
    shown, result, sent = long_prompts(*flags, context={"max_model_len": context})
    tables = call("report", "a.json"), call("report", "--csv", "a.json")
    for text in (shown, json.dumps(result), *tables, call("compare", "a.json", "a.json")):
        assert "9 of the 10 prompts" in text and "repeat the data set's 1 usable" in text
    assert max(sent) < 10 and result["skipped_prompts"] == 9


def test_an_answer_is_cut_only_to_fit_the_context_and_that_is_said():
    Path("d.csv").write_text("prompt,output_len\na,3000\nb,5000")
    asked = []
    context = {"max_model_len": 4096}
    with mock(lambda x: asked.append(x["max_tokens"]) or at_once(x), entry=context) as url:
        shown, _ = run(url, "--dataset", "d.csv", "--num-prompts", 2)
    assert min(asked) == 3000 and 4000 < max(asked) < 4096 - 5
    assert "1 answers were asked to be shorter" in shown


def test_short_answers_get_no_ratio():
    with mock() as whole, mock(scripted(TOKEN, END, usage(output=2))) as short:
        run(whole, *SMALL), run(short, *SMALL, out="b.json")
        live = call("compare", whole, short, "--rounds", 2, *SMALL)
    for shown in (live, call("compare", "a.json", "b.json")):
        assert "Nothing differed" not in shown and "not as long as asked" in shown
        rows = [line for line in shown.splitlines() if "wrong lengths" in line]
        assert len(rows) == 3 and all("no ratio" in row for row in rows)
        assert "answers had 2 tokens against 32" in shown


@pytest.mark.parametrize(
    "changes",
    [
        {"failed": 1},
        {"workload": workload(input_len=9)},
        {"dataset_sha256": "of other prompts"},
        {"total_input_tokens": 100},
        {"total_cached_tokens": 300},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_other_unlike_work_gets_no_ratio(changes):
    write_results([made_up(100.0)], Path("a.json"))
    write_results([made_up(200.0, **changes)], Path("b.json"))
    shown = call("compare", "a.json", "b.json")
    assert "There is no ratio" in shown and "2.00" not in shown


def test_doubts_reach_the_summary_and_its_plot():
    for folder in ("recipes", "results"):
        os.makedirs(f"benchmarks/{folder}")
    Path("benchmarks/recipes/a.toml").write_text('title = "A"\nmodel = "m"\nworkloads.a = {}')
    short = made_up(200.0, label="short", wrong_length=3, total_output_tokens=6)
    write_results([made_up(100.0), short], Path("benchmarks/results/a.json"))
    call("report", "--root", ".")
    page = Path("summary.md").read_text()
    assert "no ratio" in page and "2.00 (" not in page and "3 answers were not as long" in page
    assert "Doubts: wrong lengths" in Path("benchmarks/plots/a.svg").read_text()


def test_doubts_reach_a_sweeps_verdict_plot_and_spreadsheet():
    flags = "--concurrency", 1, "--goodput", "ttft:1e9", "--csv", "a.csv", "--plot", "a.svg"
    with mock(scripted(TOKEN, END, usage(output=2))) as url:
        shown = call("sweep", "--base-url", url, *SMALL, *flags)
    for text in (shown.splitlines()[-1], Path("a.csv").read_text(), Path("a.svg").read_text()):
        assert "wrong lengths" in text
    assert "There is no verdict" in shown and "The highest" not in shown


def test_a_projection_has_the_doubts_of_its_steps(monkeypatch):
    costs = HostCosts(step=0, step_per_sequence=0, front_end_per_token=0)
    monkeypatch.setattr(project, "host_costs", lambda *_: costs)
    steps = read_results(ROOT / "tests/samples/result-v2.json")[0]
    write_results([msgspec.structs.replace(steps, partial=True)], Path("a.json"))
    shown = call("project", "--steps", "a.json", "--input-len", 4, "--output-len", 2)
    assert "of the steps that it is fitted to, the command" in shown


def test_a_busy_neighbour_is_in_the_results(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(load, "cpu_seconds", lambda _: next(clock))
    monkeypatch.setattr(load, "_IDLE_TRIES", 1)
    with mock() as a, mock() as b:
        assert "keeps a core busy" in call("compare", a, b, "--rounds", 2, *SMALL)


@pytest.mark.parametrize("serving", [mock, jetstream])
def test_per_chip_and_cost_figures_need_the_number_of_chips(serving):
    with serving() as url:
        for command in (["run"], ["sweep", "--concurrency", 1]):
            refusal = call(*command, "--base-url", url, *SMALL, "--price", 1.2, fails=True)
            assert "give --chips" in refusal
        shown, result = run(url, *SMALL)
        assert (result["chips"], result["output_throughput_per_chip"]) == (None, None)
        assert "per chip" not in (shown + call("report", "a.json")).lower()
        _, result = run(url, *SMALL, "--price", 1.2, "--chips", 4)
    per_hour = result["output_throughput"] * 3600
    assert result["cost_per_million_output_tokens"] == pytest.approx(4 * 1.2 / per_hour * 1e6)


def chat(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


EMPTY = {"choices": [{"text": ""}]}
ROLE = chat(role="assistant", content="")


@pytest.mark.parametrize(
    ("api", "opening", "token", "end"),
    [
        ("completions", [], EMPTY, [END]),
        ("completions", [EMPTY], EMPTY, [EMPTY, END]),
        ("chat", [ROLE], chat(content=""), [chat("length"), chat()]),
        ("chat", [ROLE], ROLE, [chat("length")]),
    ],
)
def test_tokens_without_text_are_timed(api, opening, token, end):
    answer = scripted(*opening, 0.03, *[token, 0.03] * 4, *end, usage(output=5))
    with mock(answer) as url:
        _, result = run(url, "--api", api, "--num-prompts", 1, "--output-len", 5)
    assert result["total_events"] == 5 and result["mean_ttft_ms"] >= 29
    assert result["mean_tpot_ms"] > 0 and result["mean_itl_ms"] > 0


def test_an_answer_in_one_chunk_has_no_time_per_token():
    whole = {"choices": [{"text": "a b c", "finish_reason": "length"}]}
    with mock(scripted(0.05, whole, usage(output=32))) as url:
        shown, result = run(url, *SMALL, "--goodput", "tpot:1")
    assert (result["mean_tpot_ms"], result["good_requests"]) == (None, 0) and "one chunk" in shown


@pytest.mark.parametrize("details", [None, {}, {"cached_tokens": None}, "JetStream"])
def test_cached_tokens_that_are_not_reported_are_not_known(details):
    counts = {"prompt_tokens": 8, "completion_tokens": 32, "prompt_tokens_details": details}
    serving = jetstream() if details == "JetStream" else mock(scripted(END, {"usage": counts}))
    with serving as url:
        _, result = run(url, *SMALL)
    (row,) = csv.DictReader(io.StringIO(call("report", "--csv", "a.json")))
    assert (result["total_cached_tokens"], row["total_cached_tokens"]) == (None, "")
    assert "not known" in call("report", "a.json")


def test_jetstreams_prompt_tokens_are_unverified():
    with jetstream() as url:
        shown, result = run(url, *SMALL)
        for text in (shown, json.dumps(result), call("report", "a.json")):
            assert "max_prefill_length" in text
        _, result = run(url, *SMALL, "--turns", 2)  # These prompts are text.
    assert (result["total_input_tokens"], result["total_token_throughput"]) == (None, None)


def test_a_prompt_that_the_server_cut_is_pointed_out():
    with mock() as url:  # It counts 8 tokens in any prompt.
        shown, _ = run(url, *SMALL, "--input-len", 100)
        as_text, _ = run(url, *SMALL, "--input-len", 100, "--api", "chat")
    assert all("fewer tokens than were sent in 2 prompts" in text for text in (shown, as_text))


@pytest.mark.parametrize(
    ("status", "first", "verdict"),
    [
        (503, 4, "There is no verdict from 2 on"),
        (503, 3, "no verdict on higher loads"),
        (503, 1, "There is no verdict from 1 on"),
        (429, 4, "The highest concurrency within the limits is 1,"),
    ],
)
def test_a_server_that_dies_in_a_sweep_gives_no_verdict(status, first, verdict):
    """Each point is a trial request and two more, and so is the warm-up before them."""
    posts = itertools.count(-3)

    def gate(request):
        number = next(posts) if request.method == "POST" else -1
        if number >= first and (status == 503 or number % 3):
            return web.Response(status=status)

    with mock(gate=gate) as url:
        flags = "--concurrency", "1,2", "--goodput", "ttft:1e9"
        shown = call("sweep", "--base-url", url, *SMALL, *flags, fails=True)
    assert verdict in shown and ("2 is not" in shown) == (status == 429)
    assert ("The highest" in shown) == (status == 429) and "beyond the limits" not in shown
