"""What a trainer passes to `LLM`, and what it gets back, mostly over a fake executor."""

import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from slipstream_server import LLM
from tests.server.offline.test_llm import HI, TEMPLATE, TOOLS, fake, open_over, service_of
from tests.support.fake_executor import hashed_logprob
from tests.support.tiny_model import BOS

TOP = {65: 0, 66: -0.5}  # The fake executor's first two alternatives.


@pytest.fixture(scope="module")
def llm(tiny_folder):
    with open_over(tiny_folder, fake(), chat_template=TEMPLATE) as llm:
        yield llm


def test_each_prompt_may_have_its_own_settings(llm):
    each = [{"n": 2}, {"max_tokens": 1, "logprobs": 2}, {"n": 3, "guided_choice": ["no"]}]
    results = llm.generate(["a", "b", "c"], each, max_tokens=3)
    assert [x.text for x in results] == ["aaa", "aaa", "b", "no", "no", "no"]
    assert [x.prompt_token_ids[1] for x in results] == [*b"aabccc"]
    assert [x.top_logprobs for x in results] == [[], [], [TOP], [], [], []]
    assert [x.text for x in llm.generate(["a", "b"], {"max_tokens": 2}, max_tokens=3)] == [
        "aa",
        "bb",
    ]

    asked = [{"role": "user", "content": "Go!"}]
    each = [{"tools": TOOLS}, {"chat_template_kwargs": {"extra": "E"}, "n": 2, "max_tokens": 1}]
    called, *plain = llm.chat([asked, HI], each, max_tokens=100)
    assert called.finish_reason == "tool_calls"
    assert [(x.text, bytes(x.prompt_token_ids)) for x in plain] == [
        ("]", b"E[user]Hi[assistant]")
    ] * 2


def test_prompts_and_settings_may_be_jax_arrays_which_are_never_iterated(llm, monkeypatch):
    ids = np.array([[5, 6, 7], [8, 9, 10]], np.int32)
    by_row = NamedSharding(Mesh(np.array(jax.devices()[:2]), ("x",)), PartitionSpec("x"))
    rows = [jax.device_put(row) for row in ids]
    settings = {"max_tokens": jax.device_put(2), "temperature": jax.device_put(jnp.bfloat16(0.5))}
    for name in ("__iter__", "__getitem__"):
        monkeypatch.setattr(type(rows[0]), name, lambda *_: pytest.fail("it was read in parts"))
    for prompts in (
        jax.device_put(ids),
        jax.device_put(ids, by_row),
        rows,
        iter(rows),
        [{"prompt_token_ids": rows[0]}, {"prompt_token_ids": [8, 9, 10]}],
    ):
        results = llm.generate(prompts, [{"seed": jax.device_put(3)}, {}], **settings)
        assert [x.prompt_token_ids for x in results] == ids.tolist()
        assert [x.token_ids for x in results] == [[7, 7], [10, 10]]
    for prompt, expected in (
        (rows[0], [5, 6, 7]),
        ({"prompt_token_ids": rows[1]}, [8, 9, 10]),
        ({"prompt": "a"}, [BOS, 97]),
    ):
        assert [x.prompt_token_ids for x in llm.generate(prompt, **settings)] == [expected]


def scores(prompt, start=1):
    return [hashed_logprob(prompt[:at], prompt[at]) for at in range(start, len(prompt))]


def test_a_prompt_is_scored_with_an_answer_or_without(llm):
    prompt = list(range(40, 70))
    for result in llm.generate(prompt, prompt_logprobs=2, max_tokens=0, n=2):
        assert (result.prompt_logprobs, result.token_ids) == (scores(prompt), [])
        assert result.prompt_top_logprobs == [TOP] * 29
    (result,) = llm.generate(prompt, prompt_logprobs=0, logprobs=2, max_tokens=1)
    assert (result.prompt_top_logprobs, result.top_logprobs) == ([{}] * 29, [TOP])
    (result,) = llm.chat(HI, prompt_logprobs=0, max_tokens=1)
    assert (result.prompt_logprobs, result.logprobs) == (scores(b"[user]Hi[assistant]"), [])
    assert llm.generate(prompt, logprobs=2, max_tokens=1)[0].prompt_logprobs == []
    assert llm.generate([5], prompt_logprobs=0, max_tokens=0)[0].prompt_logprobs == []


def test_choices_in_one_call_share_their_context(llm):
    prompts = [[*range(300, 901), *[choice] * 5] for choice in range(4)]
    results = llm.generate(prompts, prompt_logprobs=0, prompt_logprobs_start=601, max_tokens=0)
    assert [x.prompt_logprobs for x in results] == [scores(x, 601) for x in prompts]
    assert [x.usage.cached_tokens for x in results] == [0, 600, 600, 600]


def test_without_detokenize_there_is_no_text_and_stop_strings_still_stop(llm):
    each = [{}, {"stop": "ab"}, {"stop": "aa", "include_stop_str_in_output": True}]
    results = llm.generate(["a"] * 3, each, max_tokens=3, detokenize=False)
    assert [(x.text, len(x.token_ids)) for x in results] == [("", 3), ("", 3), ("", 2)]
    (result,) = llm.chat(HI, max_tokens=2, detokenize=False)
    assert (result.text, result.token_ids) == ("", [*b"]]"])


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize("use_tqdm", [None, False, True])
def test_a_bar_is_drawn_on_a_terminal_or_when_asked(llm, monkeypatch, is_terminal, use_tqdm):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    screen.isatty = lambda: is_terminal
    llm.generate(["a", "b", "c"], max_tokens=1, n=2, use_tqdm=use_tqdm)
    is_drawn = is_terminal if use_tqdm is None else use_tqdm
    assert "3/3" in screen.getvalue() if is_drawn else not screen.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("most", [0, 25])
def test_the_flags_for_logprobs_are_options_of_a_real_engine(tiny_folder, most):
    small = {"dtype": "float32", "max_num_seqs": 2, "max_num_batched_tokens": 8}
    options = {"logprobs_mode": "processed_logprobs", "max_logprobs": most}
    with LLM(tiny_folder, devices=jax.devices()[:1], **small, **options) as real:
        each = [{"top_k": 1}, {"top_k": 3}, {}]
        results = real.generate(["Hi"] * 3, each, temperature=0.7, logprobs=most, max_tokens=1)
        with pytest.raises(ValueError, match=f"limit of {most} "):
            real.generate("Hi", logprobs=most + 1)
    assert results[0].logprobs == [0] and results[2].logprobs[0] < 0
    assert [len(x.top_logprobs[0]) for x in results] == [min(most, x) for x in (1, 3, 25)]


LAST = [{}] * 99


@pytest.mark.parametrize(
    ("prompts", "each", "keywords", "kind", "cause"),
    [
        (["a", "b"], [{}], {}, ValueError, "has 1 item for 2 prompts"),
        ("a", 5, {}, TypeError, "must be a mapping or a list of them, not int"),
        (["a", "b"], [{}, None], {}, TypeError, "^prompt 1: .*must be a mapping"),
        (["a", "b"], [{}, {"top_pp": 1}], {}, TypeError, "^prompt 1: .*did you mean top_p"),
        (["a"] * 100, [*LAST, {"top_p": 2}], {}, ValueError, "^prompt 99: top_p"),
        (["a"] * 100, [*LAST, {"logit_bias": {5000: 1}}], {}, ValueError, "^prompt 99: logit_bias"),
        (["a"] * 100, [*LAST, {"guided_regex": "("}], {}, ValueError, "^prompt 99: .*regex"),
        ("a", None, {"prompt_logprobs": 21}, ValueError, "^prompt_logprobs: .*--max-logprobs"),
        ("a", None, {"prompt_logprobs_start": 1}, ValueError, "needs prompt_logprobs"),
        ("a", {"prompt_logprobs": 0}, {"prompt_logprobs_start": 0}, ValueError, "equal to 1"),
        ("a", {"prompt_logprobs": 0}, {"prompt_logprobs_start": 3}, ValueError, "has 2 tokens"),
        ("a", None, {"use_tqdm": print}, TypeError, "use_tqdm must be True, False or None"),
        ({"prompt": "a", "prompt_token_ids": [1]}, None, {}, TypeError, "must have one key"),
        ({"input_ids": [1]}, None, {}, TypeError, "not \\['input_ids'\\]"),
        ({"prompt": [1]}, None, {}, TypeError, "prompt must be a text"),
        ({"prompt_token_ids": "a"}, None, {}, TypeError, "must be a list of token ids"),
        (np.ones((2, 2)), None, {}, TypeError, "^prompt 0 must be a text or a list of token ids"),
        (np.ones((1, 2, 2), int), None, {}, TypeError, "^prompt 0 must be a text or a list"),
    ],
)
def test_a_mistake_is_named_before_any_work(llm, prompts, each, keywords, kind, cause):
    before = service_of(llm)._next_id
    with pytest.raises(kind, match=cause):
        llm.generate(prompts, each, max_tokens=1, **keywords)
    assert service_of(llm)._next_id == before
