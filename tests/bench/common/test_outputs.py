"""No command destroys what it did not write, and finished work survives an error."""

import asyncio
import hashlib
import itertools
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from slipstream_bench import quality, start_up
from slipstream_bench.commands import summary
from slipstream_bench.probes import probes
from slipstream_bench.results.files import read_results
from slipstream_engine.errors import SetupError
from tests.bench.support import (
    COMMAND,
    END,
    ROOT,
    TOKEN,
    at_once,
    call,
    made_up,
    mock,
    scripted,
    usage,
    write_results,
)

SMALL = ("--num-prompts", 2, "--output-len", 5)
RUN, SWEEP = ("run", *SMALL), ("sweep", "--concurrency", 1, *SMALL)
PROMPTS = '{"prompt": "hello"}\n'
RECIPE = 'title = "{}"\nmodel = "m"\nworkloads.a = {{}}\n'
SAMPLE = ROOT / "tests/samples/result-v2.json"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def url():
    with mock() as address:
        yield address


def files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refusal(*arguments):
    """The cause, of a command that sent nothing and changed nothing."""
    before, requests = files(), []
    with mock(gate=requests.append) as url:
        shown = call(*(url if x == "URL" else x for x in arguments), fails=True)
    assert not requests and files() == before
    return shown


async def broken(body):
    yield {"error": "on fire"}


@pytest.mark.parametrize("name", ["d.jsonl", "sub/../d.jsonl", "symbolic", "hard"])
@pytest.mark.parametrize(
    "command", [("run", "--base-url"), ("sweep", "--base-url"), ("compare", "URL")]
)
def test_a_data_set_is_never_the_output(command, name):
    Path("d.jsonl").write_text(PROMPTS)
    os.mkdir("sub"), os.symlink("d.jsonl", "symbolic"), os.link("d.jsonl", "hard")
    shown = refusal(*command, "URL", *SMALL[2:], "--dataset", "d.jsonl", "--out", name)
    assert "it is the input d.jsonl" in shown


def test_timed_steps_are_not_replaced_by_their_projection():
    shutil.copy(SAMPLE, "steps.json")
    assert "it is the input" in refusal("project", "--steps", "steps.json", "--out", "steps.json")


def test_a_models_config_is_not_replaced_by_its_steps():
    Path("config.json").write_text("{}")
    assert "it is the input" in refusal("step", "config.json", "--out", "config.json")


def test_a_data_set_that_goes_during_the_run_does_not_lose_the_result():
    Path("d.jsonl").write_text(PROMPTS)
    with mock(lambda body: Path("d.jsonl").unlink(missing_ok=True) or at_once(body)) as url:
        call(*RUN, "--base-url", url, "--dataset", "d.jsonl", "--out", "a.json")
    (result,) = read_results(Path("a.json"))
    assert result.dataset_sha256 == hashlib.sha256(PROMPTS.encode()).hexdigest()


@pytest.mark.parametrize("other", ["x", "link"])
def test_two_outputs_are_never_one_file(other):
    os.symlink("x", "link")
    assert "also the output" in refusal(*SWEEP, "--base-url", "URL", "--out", "x", "--csv", other)


@pytest.mark.parametrize(
    ("flag", "name", "content"),
    [
        ("--out", "tokenizer.json", '{"version": "1.0"}'),
        ("--out", "a.json", '{"format_version": 1, "weights": []}'),
        ("--out", "a.toml", RECIPE),
        ("--out", "a.csv", "kind,format_version,date,recipe\n"),
        ("--csv", "a.csv", "prompt\nhello\n"),
        ("--csv", "a.json", SAMPLE.read_text()),
        ("--plot", "a.svg", "<svg/>"),
    ],
    ids=lambda x: x[:16],
)
def test_an_output_replaces_only_its_own_kind(flag, name, content):
    Path(name).write_text(content)
    assert "what is there is not a" in refusal(*SWEEP, "--base-url", "URL", flag, name)


@pytest.mark.parametrize("name", ["gone/a.json", "link", "loop", "/proc/a.json"])
def test_a_place_that_cannot_be_written_is_found_before_the_work(name):
    os.symlink("gone/a.json", "link"), os.symlink("loop", "loop")
    assert f"cannot write {name}" in refusal(*RUN, "--base-url", "URL", "--out", name)


@pytest.mark.parametrize("plot", ["a.svg", "a.png", "a.pdf"])
def test_our_own_files_are_replaced_and_keep_their_modes_and_links(url, plot):
    os.symlink("real.json", "a.json")
    Path("a.csv").touch()  # As mktemp leaves it.
    command = *SWEEP, "--base-url", url, "--out", "a.json", "--csv", "a.csv", "--plot", plot
    call(*command)
    for name in (before := files()):
        os.chmod(name, 0o640)
    call(*command)
    assert files().keys() == before.keys() and os.path.islink("a.json")
    for name, content in files().items():
        assert content != before[name] and os.stat(name).st_mode & 0o777 == 0o640


@pytest.mark.parametrize("command", [RUN, (*SWEEP, "--csv", "a.csv")])
def test_a_failed_run_goes_beside_a_good_result(url, command):
    call(*command, "--base-url", url, "--out", "a.json")
    Path("a.partial.json").write_text("mine")
    before = files()
    with mock(broken) as failing:
        for _ in range(2):
            call(*command, "--base-url", failing, "--out", "a.json", fails=True)
    assert before.items() < files().items()
    assert [read_results(Path(f"a.partial-{n}.json"))[0].failed for n in (2, 3)] == [2, 2]


def test_so_does_a_run_of_short_answers_and_a_folders_figures_leave_it_out(url):
    command = ("run", "--num-prompts", 2, "--input-len", 8, "--out", "a.json")
    call(*command, "--base-url", url)
    good = Path("a.json").read_bytes()
    with mock(scripted(TOKEN, END, usage(output=2))) as short:
        call(*command, "--base-url", short)
    assert Path("a.json").read_bytes() == good and Path("a.partial.json").exists()
    assert read_results(Path()) == read_results(Path("a.json"))


def test_an_interrupted_run_goes_beside_a_good_result():
    count = itertools.count()

    async def answer(body):
        if next(count) == 1:
            os.kill(os.getpid(), signal.SIGINT)
            await asyncio.sleep(60)
        async for event in at_once(body):
            yield event

    shutil.copy(SAMPLE, "a.json")
    with mock(answer) as url:
        call(*RUN, "--base-url", url, "--max-concurrency", 1, "--out", "a.json", fails=True)
    (result,) = read_results(Path("a.partial.json"))
    assert (result.partial, result.completed) == (True, 1)
    assert Path("a.json").read_bytes() == SAMPLE.read_bytes()


def test_a_file_that_appears_during_the_run_stays():
    with mock(gate=lambda _: Path("a.json").write_text("mine") and None) as url:
        call(*RUN, "--base-url", url, "--out", "a.json")
    assert Path("a.json").read_text() == "mine" and read_results(Path("a.partial.json"))


@pytest.mark.parametrize("full", ["a.json", "a.csv"])
def test_a_full_disk_under_one_output_does_not_lose_the_others(url, full):
    os.symlink("/dev/full", full)
    flags = "--out", "a.json", "--csv", "a.csv", "--plot", "a.svg"
    shown = call(*SWEEP, "--base-url", url, *flags, fails=True)
    assert f"cannot write {full}: No space left" in shown and "Output tokens/s" in shown
    assert files().keys() == {"a.json", "a.csv", "a.svg"} - {full}


@pytest.mark.slow
def test_standard_output_that_goes_to_a_log_is_added_to(url):
    Path("log").write_text("earlier\n")
    with open("log", "a") as log:
        words = [*COMMAND, *map(str, RUN), "--base-url", url, "--out", "/dev/stdout"]
        subprocess.run(words, stdout=log, check=True)
    table, brace, rest = Path("log").read_text().partition("{")
    assert table.startswith("earlier\nServer") and json.loads(brace + rest)["completed"] == 2


def checkout(**titles):
    for folder in ("recipes", "results", "plots"):
        os.makedirs(f"benchmarks/{folder}")
    for name, title in titles.items():
        Path(f"benchmarks/recipes/{name}.toml").write_text(RECIPE.format(title))
        runs = [made_up(label=name + x, recipe=name) for x in "12"]
        write_results(runs, Path(f"benchmarks/results/{name}.json"))


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *itertools.product(["report", "reproduce"], ["summary.md", "benchmarks/plots/mine.svg"]),
        ("reproduce", "benchmarks/results/a.json"),
    ],
)
def test_the_summary_and_its_results_replace_no_foreign_file(monkeypatch, command, name):
    monkeypatch.setattr(summary, "measured", lambda *_: pytest.fail("the work began"))
    checkout(a="Mine")
    Path(name).write_text("# My notes\n")
    assert f"cannot write {name}" in refusal(command, "--root", ".")


def test_titles_with_the_same_letters_get_plots_of_their_own():
    checkout(a="C", b="C++")
    call("report", "--root", ".")
    call("report", "--root", ".", "--check")
    assert len(os.listdir("benchmarks/plots")) == 2


@pytest.mark.parametrize("fails", [False, True])
def test_a_recipe_leaves_a_foreign_file_of_the_partial_name(monkeypatch, fails):
    def measured(*_):
        yield made_up(7.0)
        if fails:
            raise SetupError("on fire")

    monkeypatch.setattr(summary, "measured", measured)
    checkout(a="")
    Path("benchmarks/results/a.partial.json").write_text("mine")
    call("reproduce", "--root", ".", fails=fails)
    assert Path("benchmarks/results/a.partial.json").read_text() == "mine"
    (result,) = read_results(Path(f"benchmarks/results/a{'.partial-2' * fails}.json"))
    assert result.output_throughput == 7


def failing_after(*values):
    remaining = list(values)

    def take(*_):
        if not remaining:
            raise SetupError("on fire")
        return remaining.pop(0)

    return take


def test_a_probe_keeps_the_rounds_that_ended(monkeypatch):
    monkeypatch.setitem(probes._PROBES, "loop_ms", ("A figure", failing_after(1.5)))
    Path("a.toml").write_text('model = "m"\nrounds = 3\nprobes.loop_ms = 2')
    call("reproduce", "a.toml", "--root", ".", fails=True)
    (result,) = read_results(Path("a.result.partial.json"))
    assert (result.values, result.partial) == ((1.5,), True)


def test_start_up_and_quality_show_what_they_had_before_an_error(monkeypatch, capsys):
    def scored(*_, **__):
        yield read_results(SAMPLE)[-1]
        raise SetupError("on fire")

    monkeypatch.setattr(start_up, "measure", failing_after(*[start_up.StartCost(12.5, 1, 1)] * 2))
    monkeypatch.setattr(quality, "measure_quality", scored)
    for command, words in ((start_up._start_up, ["m"]), (quality._quality, ["m", __file__])):
        with pytest.raises(SetupError, match="on fire"):
            command.main(words, standalone_mode=False)
        assert "partial" in capsys.readouterr().out


def test_the_peers_are_not_built_in_a_folder_of_other_files():
    os.mkdir("source")
    script, nothing = ROOT / "benchmarks/peers.sh", os.environ | {"PYTHON": "false"}
    done = subprocess.run(["bash", script, "."], capture_output=True, text=True, env=nothing)
    assert done.returncode and "did not make" in done.stderr and os.listdir() == ["source"]


def test_an_unknown_peer_is_refused():
    script, given = ROOT / "benchmarks/peers.sh", os.environ | {"PYTHON": "false", "PEERS": "ov"}
    done = subprocess.run(["bash", script, "."], capture_output=True, text=True, env=given)
    assert done.returncode and "there is no peer ov" in done.stderr
