"""A user's own log reaches the server as it is, or the result names what was left out."""

import bz2
import csv
import gzip
import io
import json
import lzma
from pathlib import Path

import pytest

from slipstream_bench.load.datasets import digest_of, read_dataset
from slipstream_bench.load.workload import Workload
from slipstream_bench.projection.project import prompts_in_ids
from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.errors import SetupError
from tests.bench.support import END, TOKEN, call, mock, usage
from tests.support import live
from tests.support.fake_executor import FakeExecutor, limits

FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
AGENT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Yes?"},
    {"role": "user", "content": "Is it cold?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "3 degrees", "tool_call_id": "c1"},
]
ITEMS = [
    *AGENT[1:3],
    {"role": "user", "content": [{"type": "input_text", "text": "Is it cold?"}]},
    {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c1", "output": "3 degrees"},
]
REQUEST = {"model": "m", "messages": AGENT, "tools": TOOLS, "max_completion_tokens": 7}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(*records, spell=json.dumps):
    writer = csv.DictWriter(text := io.StringIO(), records[0])
    writer.writeheader()
    for record in records:
        writer.writerow({x: y if isinstance(y, str) else spell(y) for x, y in record.items()})
    return text.getvalue()


def replay(content, *flags, name="log.jsonl", count=1):
    """Gives the bodies that the server got, and the result."""
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    bodies = []

    async def answer(body):
        bodies.append(body)
        for event in (TOKEN, END, usage(1000, body["max_tokens"])):
            yield event

    with mock(answer) as url:
        load = "--dataset", name, "--num-prompts", count, "--max-concurrency", 1, "--seed", 1
        call("run", "--base-url", url, *load, *flags, "--out", f"{name}.result")
    return bodies, json.loads(Path(f"{name}.result").read_text())


def untagged(text):
    return text.partition("\n")[2]


@pytest.mark.parametrize(
    "record",
    [
        REQUEST,
        {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": REQUEST},
        {"request": json.dumps(REQUEST), "response": {"id": "a"}},
        {
            "request": REQUEST | {"max_completion_tokens": 99},
            "response": {"usage": {"completion_tokens": 7}},
        },
        {
            "instructions": "Be brief.",
            "input": ITEMS,
            "tools": [{"type": "function", **FUNCTION}],
            "max_output_tokens": 7,
        },
        {"system": "Be brief.", "messages": AGENT[1:], "functions": [FUNCTION], "max_tokens": 7},
    ],
    ids=["plain", "batch", "body as text", "with its reply", "responses", "system beside"],
)
def test_a_logged_request_is_sent_whole(record):
    (body,), result = replay(lines(record), "--api", "chat")
    body["messages"][0]["content"] = untagged(body["messages"][0]["content"])
    assert (body["messages"], body["tools"], body["max_tokens"]) == (AGENT, TOOLS, 7)
    assert not result["doubts"].keys() & {"later turns", "skipped messages", "unsent fields"}


def test_without_the_chat_route_a_request_keeps_its_text_and_that_is_said():
    (body,), result = replay(lines(REQUEST))
    assert all(x["content"] in body["prompt"] for x in AGENT) and "parameters" in body["prompt"]
    assert "--api chat" in result["doubts"]["chats as text"]


def test_our_server_answers_a_logged_request_at_its_length(tiny_folder):
    Path("log.jsonl").write_text(lines({"messages": AGENT[:4], "max_new_tokens": 7}))
    with live.in_thread(tiny_folder, FakeExecutor(limits(max_model_len=256))) as server:
        flags = "--dataset", "log.jsonl", "--api", "chat", "--num-prompts", 1
        call("run", "--base-url", server.url, *flags, "--out", "a.json")
    result = json.loads(Path("a.json").read_text())
    history = "Be brief.[user]Hello[assistant]Yes?[user]Is it cold?[assistant]"  # A token a byte.
    assert result["total_output_tokens"] == 7 and result["total_input_tokens"] > len(history)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Hello", "system_prompt": "Be brief.", "max_new_tokens": 7},
        {"inputs": "Hello", "system": "Be brief.", "parameters": {"max_new_tokens": 7}},
        {"input": "Hello", "instructions": "Be brief.", "max_tokens": -1, "n_predict": 7},
    ],
)
def test_other_names_for_a_system_prompt_and_a_length(record):
    (body,), _ = replay(lines(record))
    assert (untagged(body["prompt"]), body["max_tokens"]) == ("Be brief.\nHello", 7)


def test_whatever_is_not_sent_is_named(caplog):
    parts = [{"type": "text", "text": "What is it?"}, {"type": "image_url", "image_url": {}}]
    record = {
        "messages": [{"role": "user", "content": parts}],
        "tools": [{"type": "web_search"}],
        "n": 3,
        "response_format": {"type": "json_object"},
        "passage\nx": "Some text",
        "request_id": "a",
    }
    _, result = replay(lines(record), "--api", "chat")
    named = "image_url parts, n, response_format, web_search tools"
    assert result["doubts"]["unsent fields"].endswith(named)
    assert "log.jsonl: these fields are not used: passage_x" in caplog.messages


def test_a_transcript_is_played_in_turns_and_the_rest_is_named():
    transcript = lines({"messages": [*AGENT, {"role": "assistant", "content": "It is."}]})
    bodies, result = replay(transcript, "--api", "chat")
    assert [x["content"] for x in bodies[0]["messages"][1:]] == ["Hello"]
    assert "--turns 2" in result["doubts"]["later turns"] and "skipped messages" in result["doubts"]


def test_calls_in_sharegpt_s_form_are_no_answers():
    turns = {"human": "a", "function_call": "{}", "observation": "b", "gpt": "c"}
    chat = [{"from": speaker, "value": text} for speaker, text in turns.items()]
    Path("a.jsonl").write_text(lines({"conversations": chat}))
    (dialogue,) = read_dataset(Path("a.jsonl"))
    assert (dialogue.exchanges, dialogue.strays) == ((("a", "c"),), 2)


def test_the_turns_of_mt_bench():
    question = lines({"question_id": 81, "category": "writing", "turns": ["Write.", "Again."]})
    assert "later turns" in replay(question)[1]["doubts"]
    bodies, result = replay(question, "--turns", 2, "--api", "chat")
    assert [x["role"] for x in bodies[1]["messages"]] == ["user", "assistant", "user"]
    assert bodies[1]["messages"][2]["content"] == "Again." and "later turns" not in result["doubts"]


@pytest.mark.parametrize(
    "record", [[5, 6, 7], {"prompt": [5, 6, 7]}, {"prompt": [[5, 6, 7]]}, {"input_ids": [5, 6, 7]}]
)
def test_token_ids_are_sent_as_ids(record):
    (body,), _ = replay(lines(record), "--prefix-len", 2)
    assert body["prompt"][4 + 2 :] == [5, 6, 7]
    (chat,) = prompts_in_ids(Workload(dataset="log.jsonl", num_prompts=1), 100, 1000).chats
    assert chat.turns[0].content == [5, 6, 7] and max(chat.system) < 100


def test_a_model_without_a_tokenizer_can_be_projected_over_token_ids():
    Path("a.jsonl").write_text("[5, 6]")
    load = Workload(dataset="a.jsonl")
    assert EngineSpec("a", "gemma-2b", {}).with_own_tokenizer(load) == load


def test_token_ids_cannot_be_chats():
    Path("a.jsonl").write_text("[5, 6]")
    with mock() as url:
        refusal = call(
            "run", "--base-url", url, "--dataset", "a.jsonl", "--api", "chat", fails=True
        )
    assert "holds token ids" in refusal


@pytest.mark.parametrize(
    "skipped",
    [
        {"prompt": " "},
        {"prompt": None},
        {"url": "/v1/embeddings", "body": {"input": "a"}},
        {"url": "/v1/models", "method": "GET"},
    ],
)
def test_a_record_without_a_prompt_is_skipped_and_counted(skipped):
    bodies, result = replay(lines({"prompt": "a"}, skipped, {"prompt": ["b", "c"]}), count=3)
    assert sorted(untagged(x["prompt"]) for x in bodies) == ["a", "b", "c"]
    assert result["skipped_prompts"] == 1 and "record 2" in result["doubts"]["skipped records"]


PROMPTS = ["[INST] Why, then?", 'Say "é"', "Text, please"]
RECORDS = [{"prompt": prompt} for prompt in PROMPTS]
REPLIED = {
    "system": [{"type": "text", "text": "Be brief."}],
    "input": ITEMS,
    "response": {"usage": {"completion_tokens": 7}},
}
ANSWERED = {"prompt": AGENT[1:2], "completion": AGENT[2:3]}
SAVED = {
    "prompts": {
        "a.jsonl": lines(*RECORDS),
        "lines.txt": "\ufeff" + "\r\n\r\n".join(PROMPTS),
        "table.txt": table(*RECORDS),
        "titled.txt": "My prompts\n" + table(*(x | {"answer": ""} for x in RECORDS)),
        "columns.txt": table(*(x | {"topic name": "a"} for x in RECORDS)),
        "pages.jsonl": lines(*(x | {"url": "https://a.example/v1/images/b"} for x in RECORDS)),
        "tokens.jsonl": lines(*(x | {"completion_tokens": ["a"]} for x in RECORDS)),
        "records.txt": lines(*RECORDS),
        "records.log": lines(*RECORDS),
        "strings.json": json.dumps(PROMPTS),
        "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
        "columns.json": json.dumps({"prompt": dict(enumerate(PROMPTS))}),
        "array.jsonl": json.dumps(RECORDS, indent=1),
        "a.jsonl.gz": gzip.compress(lines(*RECORDS).encode()),
        "A.CSV.BZ2": bz2.compress(table(*RECORDS).encode()),
        "a.txt.xz": lzma.compress("\n".join(PROMPTS).encode()),
    },
    "requests": {
        "a.jsonl": lines(REQUEST),
        "a.json": json.dumps([REQUEST], indent=1),
        "sorted.jsonl": json.dumps(REQUEST, sort_keys=True),
        "a.csv": table(REQUEST),
        "batch.csv": table({"custom_id": "1", "body": REQUEST}),
    },
    "replies": {
        "a.jsonl": lines(REPLIED),
        "a.csv": table(REPLIED),
        "pandas.csv": table(REPLIED, spell=repr),
    },
    "answers": {
        "a.jsonl": lines({"messages": AGENT[1:2], "completion": "Yes?"}),
        "messages.jsonl": lines(ANSWERED),
        "a.csv": table(ANSWERED),
    },
    "texts like lists": {
        "a.jsonl": lines({"input": "[2, 1]", "output": '[{"type": "a"}]'}),
        "a.csv": table({"input": [2, 1], "output": [{"type": "a"}]}),
    },
    "chats": {
        "a.jsonl": lines({"messages": AGENT}),
        "bare.jsonl": lines(AGENT),
        "bare.json": json.dumps(AGENT),
        "pandas.csv": table({"messages": AGENT}, spell=repr),
    },
    "parts": {
        "a.jsonl": lines([{"role": "user", "content": [{"text": "a"}, {"type": "image"}]}]),
        "nulls.jsonl": lines(
            [{"role": "user", "content": [{"text": "a"}, {"type": "image", "text": None}]}]
        ),
    },
    "gaps": {
        "a.jsonl": lines({"prompt": "a"}, {"prompt": None, "max_tokens": 5}),
        "pandas.jsonl": '{"prompt": "a", "max_tokens": NaN}\n{"prompt": NaN, "max_tokens": 5.0}',
        "absent.jsonl": lines({"prompt": "a"}, {"max_tokens": 5}),
        "a.csv": "prompt,max_tokens\na,N/A\n,5",
    },
    "turns": {
        "a.jsonl": lines({"turns": PROMPTS}),
        "a.csv": table({"turns": PROMPTS, "tools": None}),
    },
    "ids": {
        **dict.fromkeys(("a.jsonl", "a.json", "a.txt"), "[1, 2]\n[3]"),
        "a.csv": table({"input_ids": [1, 2]}, {"input_ids": [3]}),
        "prompts.csv": table({"prompt": [1, 2]}, {"prompt": [3]}),
    },
}


@pytest.mark.parametrize("kind", SAVED)
def test_a_data_set_is_the_same_however_it_was_saved(kind):
    for name, content in SAVED[kind].items():
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        ours, first = read_dataset(Path(name)), read_dataset(Path("a.jsonl"))
        assert ours == first and digest_of(ours) == digest_of(first), name


def test_two_savings_of_a_data_set_can_be_compared():
    names = "a.jsonl", "lines.txt"
    first, second = (replay(SAVED["prompts"][x], name=x, count=3)[0] for x in names)
    assert first == second and sorted(untagged(x["prompt"]) for x in first) == sorted(PROMPTS)
    assert "(one run)" in call("compare", *(f"{x}.result" for x in names))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl.gz", gzip.compress(b'"a"\n' * 99)[:-9], "cannot decompress a.jsonl.gz: .* ended"),
        ("a.jsonl.gz", b'"a"', "Not a gzipped file"),
        ("a.parquet", b"PAR1\xff", ".parquet files are not read; save it as .json"),
        ("a.jsonl", b"Why?", "line 1: this is not JSON"),
        ("a.jsonl", b"[1]\n[-100]", "line 2: .* no token id"),
        ("a.csv", b"turns\n['NumPy has' 'no commas']", "line 2: turns must be a list"),
    ],
    ids=range(6),
)
def test_a_refusal_names_the_real_cause(name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(SetupError, match=cause):
        read_dataset(Path(name))
