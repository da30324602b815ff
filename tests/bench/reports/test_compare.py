import subprocess

import msgspec
import numpy as np
import pytest
from scipy import stats

from slipstream_bench.reports.comparison import comparable, comparison
from slipstream_bench.results.files import read_results
from slipstream_bench.results.ratios import ratio
from slipstream_bench.targets import commits
from slipstream_engine.errors import SetupError
from tests.bench.support import at_once, call, made_up, mock, workload, write_results
from tests.support import live
from tests.support.fake_executor import FakeExecutor, limits


@pytest.mark.parametrize("paired", [True, False])
def test_the_interval_is_scipys(paired):
    ours, theirs = np.random.default_rng(0).lognormal(0, [[0.1], [0.3]], (2, 6))
    logs = np.log(ours), np.log(theirs)
    test = stats.ttest_rel(*logs) if paired else stats.ttest_ind(*logs, equal_var=False)
    assert ratio(ours, theirs, paired=paired).interval == pytest.approx(
        np.exp(test.confidence_interval())
    )


def test_noise_is_seldom_a_difference_and_ten_percent_nearly_always_is():
    rng = np.random.default_rng(0)

    def found(factor):
        drift = rng.lognormal(0, 0.2, 6)
        ours, theirs = drift * rng.lognormal(0, 0.02, (2, 6))
        return ratio(ours * factor, theirs, paired=True, among=3).differs

    assert sum(found(1) for _ in range(300)) < 12 and sum(found(0.9) for _ in range(300)) > 285


def test_stored_results_with_what_differed(tmp_path):
    speeds = [100, 101, 99]
    write_results([made_up(x, server={"kernels": "avx2"}) for x in speeds], tmp_path / "a.json")
    write_results(
        [made_up(x * 0.9, server={"kernels": "other"}) for x in speeds], tmp_path / "b.json"
    )
    shown = call("compare", tmp_path / "a.json", tmp_path / "b.json")
    assert "0.90 (0.87-0.93), slower" in shown and "1.00 (1.00-1.00), no difference shown" in shown
    assert shown.startswith("The sides differ in server.kernels.")
    assert shown.splitlines()[-1].replace(" ", "") == "|server.kernels|avx2|other|"


def test_a_setting_that_one_side_lacks_has_one_row():
    plain, drafting = ([made_up(server={"speculation": x})] for x in (None, {"draft_tokens": 8}))
    shown = comparison({"a": plain, "b": drafting}, paired=False).replace(" ", "")
    assert shown.endswith("-|\n|server.speculation.draft_tokens|notgiven|8|")


def test_one_run_each_shows_no_difference_however_far_apart():
    shown = comparison({"a": [made_up(100)], "b": [made_up(50)]}, paired=False)
    assert "0.50 (one run)" in shown and "slower" not in shown


@pytest.mark.parametrize("lengths", [(1,), (1, 2)])
def test_two_results_of_a_recipe_hold_each_server_against_its_earlier_self(lengths):
    runs = [made_up(label=x, workload=workload(input_len=n)) for x in "ab" for n in lengths]
    found = comparable({"old": runs, "new": runs})
    assert sorted(map(list, found)) == [[f"old: {x}", f"new: {x}"] for x in "ab" for _ in lengths]
    assert list(map(list, comparable({"only": runs}))) == [["a", "b"]] * len(lengths)
    with pytest.raises(SetupError, match="nothing can be compared"):
        comparable({"only": runs[:1]})


def test_live_servers_take_turns_with_fresh_prompts(tmp_path):
    seen = []

    def recorder(name):
        async def answer(body):
            seen.append((name, tuple(body["prompt"])))
            async for event in at_once(body):
                yield event

        return answer

    with mock(recorder("a")) as a, mock(recorder("b")) as b:
        call("compare", a, b, "--rounds", 3, "--num-prompts", 1, "--out", tmp_path / "out.json")
    assert "".join(name for name, _ in seen) == "ab" + "abbaab"  # After a warm-up of each.
    assert len({prompt for _, prompt in seen}) == len(seen)
    assert b"127.0.0.1" not in msgspec.json.encode(read_results(tmp_path / "out.json"))


def test_a_commit_is_served_from_its_own_code(tmp_path, monkeypatch):
    main = tmp_path / "server/slipstream_server/__main__.py"
    main.parent.mkdir(parents=True)
    main.write_text("old")
    who = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
    for words in (["init", "-q"], ["add", "."], [*who, "commit", "-qm", "a"]):
        subprocess.run(["git", *words], cwd=tmp_path, check=True)
    main.write_text("new")
    monkeypatch.chdir(tmp_path)
    for name, content in (("HEAD", "old"), (".", "new")):
        with commits.checked_out(name) as variables:
            folder = variables["PYTHONPATH"].split(":")[-1]
            assert (tmp_path / folder / "slipstream_server/__main__.py").read_text() == content
    assert commits.is_commit("HEAD") and not commits.is_commit("--help")


@pytest.mark.parametrize(
    ("changes", "aspect", "said"),
    [
        ({"workload": workload(input_len=999)}, "workload", "999/100"),
        ({"model_id": "larger"}, "model", "larger"),
        ({"server": {"dtype": "float32"}}, "dtype", "float32"),
        ({"server": {"platform": "tpu", "device": "v5e", "chips": 8}}, "device", "8 x v5e"),
    ],
)
def test_a_difference_is_said_before_any_figure(changes, aspect, said):
    sides = {"a": [made_up(server={})], "b": [made_up(**{"server": {}} | changes)]}
    above = comparison(sides, paired=False).partition("|")[0]
    assert above.startswith(f"The sides differ in {aspect}:") and said in above


def test_http_and_grpc_are_told_apart(tmp_path, tiny_folder):
    with live.in_thread(tiny_folder, FakeExecutor(limits())) as server:
        for name, url in (("a", server.url), ("b", f"grpc://{server.grpc_address}")):
            load = "--input-len", 4, "--output-len", 2, "--num-prompts", 1
            call("run", "--base-url", url, *load, "--out", tmp_path / f"{name}.json")
    for sides in ([tmp_path / "a.json", tmp_path / "b.json"], [tmp_path]):
        shown = call("compare", *sides)
        assert shown.startswith("The sides differ in protocol:") and "Nothing differed" not in shown
    assert "(over gRPC)" in call("report", tmp_path)


def test_runs_that_have_no_counterpart_are_named(caplog):
    runs = [made_up(workload=workload(input_len=n)) for n in (1, 777)]
    assert len(comparable({"old": runs, "new": runs[:1]})) == 1
    assert "left out: old (1 prompt, all at once, 777/100)" in caplog.text
