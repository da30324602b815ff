"""Answers that the model ends, and what is recorded and shown of a server's drafter."""

import msgspec
import pytest
from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, generate_latest

from slipstream_bench.load.draft_counts import DraftCounts, draft_counts_in
from slipstream_bench.load.generator import Target
from slipstream_bench.measures.load import interleaved, measure
from slipstream_bench.reports.load_tables import load_table
from slipstream_bench.results.files import read_results
from tests.bench.support import ROOT, call, made_up, mock, usage, workload

CHATS = {"dataset": str(ROOT / "benchmarks/data/chat.jsonl"), "api": "chat", "ignore_eos": False}


class Drafting:
    """Each answer has 20 tokens, or its limit. It takes 4 drafts of 4 tokens, and keeps 12."""

    def __init__(self, maker="vllm", text="a"):
        self.bodies, self._text, self._registry = [], text, CollectorRegistry()
        self._counters = [
            (Counter(f"{maker}:spec_decode_num_{x}", "", ["replica"], registry=self._registry), y)
            for x, y in {"drafts": 4, "draft_tokens": 16, "accepted_tokens": 12}.items()
        ]
        self._count(replica=0)  # This is of an earlier client.

    def _count(self, replica):
        for counter, amount in self._counters:
            counter.labels(replica).inc(amount)

    async def answer(self, body):
        self.bodies.append(body)
        self._count(replica=len(self.bodies) % 2)
        yield {"choices": [{"text": self._text}]}
        yield {"choices": [{"text": ".", "finish_reason": "stop"}]}
        yield usage(prompt=100, output=min(20, body["max_tokens"]))

    def gate(self, request):
        if request.path == "/metrics":
            return web.Response(body=generate_latest(self._registry))

    def served(self):
        return mock(self.answer, gate=self.gate)


@pytest.mark.parametrize("maker", ["vllm", "llamacpp"])
def test_a_run_records_what_the_counters_gained_in_it(maker, tmp_path):
    flags = "--dataset", CHATS["dataset"], "--api", "chat", "--no-ignore-eos", "--num-prompts", 3
    with (server := Drafting(maker)).served() as url:
        shown = call("run", "--base-url", f"{url}/v1", *flags, "--out", tmp_path / "a.json")
    (result,) = read_results(tmp_path / "a.json")
    assert [body["ignore_eos"] for body in server.bodies] == [False] * 3
    assert result.speculation == DraftCounts(12, 48, 36) and "75% of 48" in shown
    assert (result.wrong_length, result.cut_answers) == (0, 0)
    assert not result.doubts.keys() & {"flattered drafter", "wrong lengths"}


@pytest.mark.parametrize("work", [{"ignore_eos": False}, CHATS | {"ignore_eos": True}])
def test_random_prompts_and_forced_lengths_are_said_to_flatter_a_drafter(work):
    with Drafting().served() as url:
        result = measure(Target(url=url), workload(output_len=20, **work))
    assert "flattered drafter" in result.doubts


def test_counters_that_are_missing_or_broken_or_have_fallen_are_not_known():
    names = ("drafts", "draft_tokens", "accepted_tokens")
    page = "".join(f"vllm:spec_decode_num_{name}_total 5\n" for name in names)
    assert draft_counts_in(page) == DraftCounts(5, 5, 5)
    for broken in ("<html>", page[:40], page.replace("5", "NaN"), page.replace("5", "five")):
        assert draft_counts_in(broken) is None
    assert DraftCounts(6, 4, 5).since(DraftCounts(5, 5, 5)) is None


def test_servers_get_the_same_chats_and_seed_in_a_round_and_their_answers_are_compared():
    first, second, other = Drafting(), Drafting(), Drafting(text="b")
    work = workload(num_prompts=2, output_len=20, temperature=0.8, **CHATS)
    with first.served() as a, second.served() as b, other.served() as c:
        targets = [Target(url=a, label="a")]
        targets += [Target(url=x, label=x, facts={"plain": "a"}) for x in (b, c)]
        rows = load_table(list(interleaved(targets, work, rounds=2))).rows
    timed = [
        sorted((x["seed"], repr(x["messages"])) for x in server.bodies[-4:])
        for server in (first, second)
    ]
    assert timed[0] == timed[1] and len({*timed[0]}) == 4 and len(dict(timed[0])) == 2
    assert len({body["messages"][1]["content"] for body in first.bodies[-4:]}) > 2
    assert [row["Same answers as plain"] for row in rows] == [
        "",
        "in 2 of 2 runs",
        "in 0 of 2 runs",
    ]
    assert {row["Cut at the limit"] for row in rows} == {"4 of 4"}


def runs_of(label, speeds, counts=None, **server):
    speculation = counts and DraftCounts(*counts)
    return [
        made_up(x, label=label, server=server, speculation=speculation, total_output_tokens=100)
        for x in speeds
    ]


def test_each_drafter_is_set_against_its_own_plain_server():
    results = [
        *runs_of("ours", [10, 20], (0, 0, 0)),
        *runs_of("ours, ngram", [20, 40], (20, 80, 60), plain="ours"),
        *runs_of("ours, idle", [10, 20], (0, 0, 0), plain="ours"),
        *runs_of("peer", [5, 10]),
        *runs_of("peer, ngram", [7.5, 15], plain="peer"),
    ]
    columns = "Against the first (95%)", "Gain over plain (95%)", "Drafted tokens accepted"
    rows = load_table(results, interleaved=True).rows
    assert [[row[x].partition(" (")[0] for x in columns] for row in rows] == [
        ["", "", ""],
        ["", "2.00", "75% of 160"],
        ["", "1.00", "none drafted"],
        ["0.50", "", ""],
        ["0.75", "1.50", "not known"],
    ]
    assert rows[1]["Output from drafts"] == "60%"


def test_runs_with_a_drafter_share_no_row_with_plain_ones_of_the_same_label():
    rows = load_table([*runs_of("a", [10]), *runs_of("a", [30], (1, 4, 3))]).rows
    assert [(row["Server"], row["Runs"]) for row in rows] == [
        ("a", "1"),
        ("a, with a drafter", "1"),
    ]


@pytest.mark.parametrize(("tokens", "has_ratio"), [(105, True), (120, False)])
def test_answers_that_the_model_ends_may_differ_a_little_in_length(tokens, has_ratio):
    results = [
        msgspec.structs.replace(x, workload=workload(ignore_eos=False), total_output_tokens=count)
        for label, count in (("a", 100), ("b", tokens))
        for x in runs_of(label, [10, 11])
    ]
    against = load_table(results, interleaved=True).rows[1]["Against the first (95%)"]
    assert against.startswith("1.00" if has_ratio else "no ratio: answers had")
