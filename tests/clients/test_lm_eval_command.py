"""The manual's command for lm-evaluation-harness, as far as it can be checked without it."""

import re
import shlex
from pathlib import Path
from urllib.parse import urlsplit

from tests.support import live
from tests.support.fake_executor import FakeExecutor, limits

MANUAL = Path(__file__).parents[2] / "docs/api.md"


def test_the_command_can_apply_a_chat_template_and_its_route_takes_the_result(tiny_folder):
    (command,) = re.findall(r"^lm_eval .*?(?<!\\)$", MANUAL.read_text(), re.MULTILINE | re.DOTALL)
    words = shlex.split(command.replace("\\\n", ""))
    given = dict(pair.split("=") for pair in words[words.index("--model_args") + 1].split(","))
    # Otherwise the harness picks our remote tokenizer, with which it applies no template.
    assert given.get("tokenizer_backend") == "huggingface"
    route, prompt = urlsplit(given["base_url"]).path, [list(b"[user]Hi[assistant]")]
    with live.in_thread(tiny_folder, FakeExecutor(limits())) as server:
        scoring = {"max_tokens": 1, "logprobs": 1, "echo": True, "temperature": 0, "seed": 1234}
        status, reply = server.post(route, prompt=prompt, **scoring)
    assert status == 200
    assert len(reply["choices"][0]["logprobs"]["token_logprobs"]) == len(prompt[0]) + 1
