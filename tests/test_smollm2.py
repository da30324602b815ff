"""A real model through the real command and the openai client, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from slipstream_bench.measures.quality import compare
from slipstream_engine.options import EngineOptions
from slipstream_engine.runtime.programs import Program
from slipstream_engine.startup.load import load_executor
from slipstream_protos import jetstream_pb2 as pb
from tests.reference import from_transformers
from tests.support import live, xla_flags

REFERENCE = from_transformers()
MODEL, PROSE = REFERENCE["model"], REFERENCE["prose"]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    small = ["--max-model-len", 1024, "--max-num-seqs", 4, "--max-num-batched-tokens", 16]
    with xla_flags.defaults(), live.as_process(MODEL, "--dtype", "float32", *small) as client:
        yield client


def test_greedy_chat_answers_are_those_of_transformers(server):
    def ask(chat):
        return server.openai.chat.completions.create(
            model=MODEL, messages=chat["messages"], temperature=0, max_tokens=48, logprobs=True
        )

    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(ask, REFERENCE["chats"]))
    for chat, reply in zip(REFERENCE["chats"], replies, strict=True):
        assert reply.usage.prompt_tokens == len(chat["prompt"])
        assert reply.choices[0].message.content == chat["answer"]
        logprobs = [entry.logprob for entry in reply.choices[0].logprobs.content]
        np.testing.assert_allclose(logprobs, chat["logprobs"], atol=1e-3)


def test_prompt_logprobs_are_those_of_transformers(server):
    reply = server.openai.completions.create(
        model=MODEL, prompt=PROSE["text"], echo=True, logprobs=3, max_tokens=0
    )
    found = reply.choices[0].logprobs
    np.testing.assert_allclose(found.token_logprobs[1:], PROSE["logprobs"], atol=1e-3)
    top = [list(entry.values())[:3] for entry in found.top_logprobs[1:]]
    np.testing.assert_allclose(top, PROSE["top"], atol=1e-3)


def test_grpc_gives_the_same_answer(server):
    chat = REFERENCE["chats"][0]
    text = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    text = f"<|im_start|>system\n{system}<|im_end|>\n{text}"
    replies = server.stub.Decode(pb.DecodeRequest(text_content={"text": text}, max_tokens=48))
    assert "".join(reply.stream_content.samples[0].text for reply in replies) == chat["answer"]


@pytest.mark.usefixtures("default_xla_flags")
def test_int8_stays_close_to_float32():
    """A guard on the small model. The stated bounds, on the larger one, are in summary.md."""

    def load(**options):
        small = {"max_model_len": 256, "max_num_seqs": 1, "max_num_batched_tokens": 2}
        only_forward = [Program("forward", 2)]
        options = EngineOptions(**small | options)
        return load_executor(MODEL, options, select_programs=lambda _: only_forward)

    exact, rounded = load(dtype="float32"), load(quantization="int8")
    found = compare(exact, rounded, PROSE["ids"][:257])
    expected = np.exp(-np.mean(PROSE["logprobs"][:256]))
    assert found.exact_perplexity == pytest.approx(expected, rel=1e-4)
    assert 1e-4 < found.mean_kl < 0.02
