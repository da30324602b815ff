import fcntl
import json
import os
import signal
from pathlib import Path

import pytest

from slipstream_bench.commands import qualify as command
from slipstream_bench.qualify import runner
from slipstream_bench.qualify.runner import StageRunner
from slipstream_bench.results.files import read_results
from tests.bench.qualify import scripted
from tests.bench.qualify.scripted import stage
from tests.bench.support import call

TOKEN = "a-token-of-no-known-form"


@pytest.fixture
def chip(tmp_path, monkeypatch):
    """A file that one process at a time can lock."""
    monkeypatch.setenv("CHIP", str(tmp_path / "chip"))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    return tmp_path / "chip"


def qualify(monkeypatch, stages, file, *flags, fails):
    monkeypatch.setattr(command, "stages_for", lambda *_: stages)
    return call("qualify", "--device", "cpu", "--output", file, *flags, fails=fails)


@pytest.mark.slow
def test_it_goes_on_after_a_crash_with_the_chip_free(chip, tmp_path, monkeypatch):
    saved, file = [], tmp_path / "a.json"

    def on_each_check(check):
        chip.with_suffix(".seen").touch()
        saved.append([x.verdict for x in read_results(file)])
        return ""

    monkeypatch.setattr(runner, "check_text", on_each_check)
    stages = [stage(scripted.crashes), stage(scripted.raises)]
    assert "did not pass: crashes; raises" in qualify(monkeypatch, stages, file, fails=True)
    assert saved == [["interrupted"] * 2, ["failed", "interrupted"]]
    crashed, raised = read_results(file)
    assert "was killed" in crashed.cause
    assert crashed.checks[0].detail == "found (path)/scripted.py"
    assert crashed.log == ("F0000 tpu.cc:12] no chip for (hidden)",)
    assert raised.checks[0].detail == "crashes"
    assert raised.cause == "ValueError: cannot read (path)" and raised.log[-1] == "its second line"
    for private in (TOKEN, "alice", str(Path(__file__).parent), "slipstream-qualify-"):
        assert private not in file.read_text()


def test_a_stage_fails_at_its_own_limit_and_is_cut_at_the_budget():
    (run := StageRunner([stage(scripted.hangs, limit=0.1)], 100)).run()
    assert [(x.verdict, x.cause[:21]) for x in run.results] == [("failed", "it did not end within")]
    (run := StageRunner([stage(scripted.hangs, least=1), stage(scripted.hangs)], 0.3)).run()
    assert [x.verdict for x in run.results] == ["cut", "cut"]
    assert "not begun" in run.results[0].cause


@pytest.mark.slow
@pytest.mark.parametrize(("first", "essential"), [(0, False), (0, True), (61, False)])
def test_what_is_cut_fails_the_run_only_if_too_little_is_left(
    tmp_path, monkeypatch, first, essential
):
    stages = [stage(scripted.passes, least=first), stage(scripted.hangs, least=61)]
    stages[1] = stages[1]._replace(essential=essential)
    fails = bool(first or essential)
    shown = qualify(monkeypatch, stages, tmp_path / "a.json", "--minutes", 1, fails=fails)
    assert ("raise --minutes" if fails else "Stages: 1 passed, 1 cut") in shown


def test_ctrl_c_keeps_what_was_found_and_frees_the_chip(chip, tmp_path, monkeypatch):
    def interrupt_twice(check):
        try:
            os.kill(os.getpid(), signal.SIGINT)
        finally:
            monkeypatch.setattr(runner, "_last_lines", again)

    def again(*_):
        os.kill(os.getpid(), signal.SIGINT)
        return ()

    monkeypatch.setattr(runner, "check_text", interrupt_twice)
    stages = [stage(scripted.is_interrupted), stage(scripted.hangs)]
    qualify(monkeypatch, stages, tmp_path / "a.json", fails=True)
    first, second = json.loads((tmp_path / "a.json").read_text())
    assert first["checks"] == [{"subject": "before Ctrl-C", "verdict": "passed"}]
    assert [(x["verdict"], x["partial"]) for x in (first, second)] == [("interrupted", True)] * 2
    with chip.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--output", "earlier.json"], "earlier.json exists already"),
        (["--output", "no/folder.json"], "cannot write no/folder.json"),
        (["--model", "."], "has no config.json"),
        (["--stage", "sweep"], "--stage sweep is not for a CPU"),
    ],
)
def test_bad_input_is_refused_before_any_stage(tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "StageRunner", None)
    earlier = (Path(__file__).parents[2] / "samples/result-v3.json").read_text()
    Path("earlier.json").write_text(earlier)
    assert cause in call("qualify", "--device", "cpu", *flags, fails=True)
    assert os.listdir() == ["earlier.json"] and Path("earlier.json").read_text() == earlier
