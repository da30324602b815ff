"""Requests with several choices, as a trainer's rollouts have."""

import msgspec
import numpy as np
import pytest

from slipstream_bench.load.client import ServedModel, TokenCounts
from slipstream_bench.load.generator import Answer, LoadRun, Target
from slipstream_bench.measures.load import measure
from slipstream_bench.projection.project import prompts_in_ids
from slipstream_bench.results.doubts import same_work
from slipstream_bench.results.figures import summarize
from slipstream_bench.results.files import read_results
from slipstream_engine.errors import SetupError
from tests.bench.support import call, jetstream, made_up, mock, workload
from tests.support import live
from tests.support.fake_executor import FakeExecutor, limits
from tests.support.tiny_model import EOS


@pytest.fixture(scope="module")
def executor():
    return FakeExecutor(limits(page_count=500, max_model_len=128))


@pytest.fixture(scope="module")
def server(tiny_folder, executor):
    with live.in_thread(tiny_folder, executor) as started:
        yield started


@pytest.mark.parametrize("route", ["completions", "chat", "grpc"])
def test_every_choice_is_counted_and_its_prompt_only_once(server, tmp_path, route):
    target = ["--base-url", server.url, "--api", route]
    if route == "grpc":
        target = ["--base-url", f"grpc://{server.grpc_address}"]
    shape = ["--num-prompts", 2, "--input-len", 8, "--output-len", 5, "--n", 3]
    assert "3 choices" in call("run", *target, *shape, "--out", tmp_path / "out.json")
    (result,) = read_results(tmp_path / "out.json")
    assert (result.completed, result.wrong_length, result.total_output_tokens) == (2, 0, 30)
    # A template adds to a chat's prompt, and a gRPC message may hold several tokens.
    assert route == "chat" or result.total_input_tokens == 16
    assert route != "completions" or result.total_events == 30


def test_choices_that_reach_the_limit_are_counted_one_by_one(server, executor, monkeypatch):
    # The trial's three choices end at once. Of the next three, only the first does.
    tokens = iter([EOS] * 4)
    monkeypatch.setattr(executor, "next_token", lambda x: 7 if x[-1] == EOS else next(tokens, 7))
    result = measure(Target(url=server.url), workload(n=3, output_len=5, ignore_eos=False))
    assert (result.total_output_tokens, result.cut_answers, result.wrong_length) == (11, 2, 0)


def test_the_time_for_a_token_is_that_within_a_choice():
    # One choice streams from 1 s to 2 s, and the other from 3 s to 4 s.
    answer = Answer(1, 4, np.full(4, 0.5), TokenCounts(8, 0, 6), 6, choices=2)
    run = LoadRun(served=ServedModel("m", "o", {}), chips=1, duration=4, answers=[answer])
    result = summarize(run, Target(url=""), workload(n=2, output_len=3))
    assert (result.mean_tpot_ms, result.mean_e2el_ms, result.total_events) == (500, 4000, 6)


@pytest.mark.parametrize("peer", [mock, jetstream])
def test_a_server_that_ignores_n_is_refused(peer):
    with peer() as url, pytest.raises(SetupError, match="has 1 of 2; the server may not know n"):
        measure(Target(url=url), workload(n=2))


def test_an_earlier_result_has_one_choice_and_nothing_takes_several_for_one():
    old = made_up()
    several = made_up(workload=msgspec.structs.replace(old.workload, n=4))
    assert old.workload.n == 1 and not same_work([old, several])
    with pytest.raises(SetupError, match="one choice in each request, and n is 4"):
        prompts_in_ids(several.workload, 1000, 4096)
