"""Speculation as a client sees it."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import live
from tests.support.fake_executor import FakeExecutor, limits, speculation
from tests.support.tiny_model import EOS

HI = [{"role": "user", "content": "Hi"}]
ANSWER = "one, two; six: ten. why?"
SPECULATING = {"speculation": speculation(), "max_step_rows": 16}


def chat(server, predicted, **settings):
    server.script(*ANSWER.encode(), EOS)
    prediction = {"type": "content", "content": predicted}
    return server.openai.chat.completions.create(
        model="org/tiny", messages=HI, prediction=prediction, **settings
    )


def test_a_prediction_saves_steps_and_its_tokens_are_counted(start):
    server = start(shape=SPECULATING)
    parts = [{"type": "text", "text": text} for text in ("one, two; ", "sIX: ten. why?")]
    reply = chat(server, parts)
    details = reply.usage.completion_tokens_details
    assert reply.choices[0].message.content == ANSWER
    assert details.rejected_prediction_tokens > 0 and details.accepted_prediction_tokens > 10
    accepted = details.accepted_prediction_tokens
    assert len(server.executor.plans) <= reply.usage.completion_tokens - accepted + 2
    samples = [
        sample
        for family in text_string_to_metric_families(server.fetch("/metrics")[1])
        for sample in family.samples
        if sample.name.startswith("vllm:spec_decode_num_")
    ]
    totals = {x.name.removeprefix("vllm:spec_decode_num_"): x.value for x in samples}
    by_position = {x.labels["position"]: x.value for x in samples if "position" in x.labels}
    assert totals["accepted_tokens_total"] == sum(by_position.values()) == accepted
    assert totals["draft_tokens_total"] >= accepted + details.rejected_prediction_tokens
    assert list(by_position) == list("0123") and totals["drafts_total"] >= by_position["0"] > 0


@pytest.mark.parametrize("stop", ["e", "two", "; s"])
def test_a_stop_string_inside_an_accepted_run_ends_the_answer_as_it_does_without(start, stop):
    def seen(server):
        options = {"stream_options": {"include_usage": True}, "logprobs": True}
        *chunks, last = chat(server, ANSWER, stop=stop, stream=True, **options)
        choices = [chunk.choices[0] for chunk in chunks]
        entries = [entry for x in choices if x.logprobs for entry in x.logprobs.content]
        text = "".join(x.delta.content or "" for x in choices)
        return (text, entries, choices[-1].finish_reason, last.usage.completion_tokens), last.usage

    (plain, unused), (drafted, usage) = seen(start()), seen(start(shape=SPECULATING))
    assert drafted == plain and plain[0] == ANSWER.partition(stop)[0]
    assert unused.completion_tokens_details.accepted_prediction_tokens == 0
    assert 0 < usage.completion_tokens_details.accepted_prediction_tokens < usage.completion_tokens


def test_a_prediction_may_be_empty_or_longer_than_the_context_but_must_be_text(start):
    server = start(shape=SPECULATING)
    for predicted in ("", [], ANSWER * 10_000):
        assert chat(server, predicted).choices[0].message.content == ANSWER
    status, reply = server.post("/v1/chat/completions", messages=HI, prediction={"content": 5})
    assert (status, reply["error"]["param"]) == (400, "prediction.content")


def test_without_a_tokenizer_a_prediction_is_ignored_and_the_log_says_so(
    tiny_folder, tmp_path, caplog
):
    (tmp_path / "config.json").write_bytes((tiny_folder / "config.json").read_bytes())
    with live.in_thread(tmp_path, FakeExecutor(limits(**SPECULATING), lambda _: 7)) as server:
        body = {"prompt": [1, 2], "max_tokens": 2, "prediction": {"content": "7 7"}}
        status, reply = server.post("/v1/completions", **body)
    assert status == 200 and reply["choices"][0]["text"].split() == ["7", "7"]
    assert "prediction, since that needs a tokenizer" in caplog.text
