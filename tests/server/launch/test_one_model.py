"""Every process of a server has the model that the first one loaded."""

import os
import pickle
import re
import shutil
import subprocess
import sys

import pytest

from slipstream_engine.errors import SetupError
from slipstream_engine.options import SourceOptions
from slipstream_server.config.options import ServerOptions
from slipstream_server.service.model_text import read_model, read_text_of
from tests.server.multihost.test_hosts import host
from tests.support import live, tiny_model
from tests.support.bucket import serve_bucket
from tests.support.folders import tune_in_place
from tests.support.hub import NAME, TOKEN, serve_hub
from tests.support.orbax_trees import write_maxtext

SMALL = ("--dtype", "float32", "--max-num-batched-tokens", 1, "--max-num-seqs", 1)


def answer(server):
    messages = [{"role": "user", "content": "Hello"}]
    status, reply = server.post(
        "/v1/chat/completions", messages=messages, temperature=0, max_tokens=8
    )
    assert status == 200, reply
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]


@pytest.mark.parametrize("name", ["mine.jinja", "text/tokenizer_config.json", "model/config.json"])
def test_a_front_end_refuses_other_text(tmp_path, name):
    model, text = tiny_model.write(tmp_path / "model"), tiny_model.write(tmp_path / "text")
    (template := tmp_path / "mine.jinja").write_text(tiny_model.TEMPLATE)
    found = read_model(str(model), SourceOptions(tokenizer=str(text)), str(template)).checkpoint
    found, content = pickle.loads(pickle.dumps(found)), (tmp_path / name).read_text()
    (tmp_path / name).write_text(content)
    assert read_text_of(found, str(template), ServerOptions())
    (tmp_path / name).write_text(content.replace("bos_", "BOS_"))
    with pytest.raises(SetupError, match=f"{name} has changed"):
        read_text_of(found, str(template), ServerOptions())


@pytest.mark.slow
def test_restarts_refuse_other_files_while_the_rest_serves_on(tmp_path):
    model = tiny_model.write(tmp_path / "model")
    flags = ("--data-parallel-size", 2, "--api-server-count", 2, "--max-restarts", 3)
    with live.as_process(model, *SMALL, *flags) as server:

        def logged(text):
            live.wait_until(lambda: text in server.log() or "serving again" in server.log(), 120)
            assert text in server.log()

        first = answer(server)
        tiny_model.write(model, {name: -x for name, x in tiny_model.tensors().items()})
        live.children(server, "replica")[0].kill()
        logged(f"replica 0 failed: the weights in {model}/model.safetensors have changed")
        assert answer(server) == first
        (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
        live.children(server, "api")[0].kill()
        logged(f"Front end 0 failed: {model}/chat_template.jinja has appeared")
        assert answer(server) == first
        assert server.process.wait(120) == 1
        assert "chat_template.jinja has appeared" in server.log().splitlines()[-1]


@pytest.mark.slow
def test_replicas_that_start_together_have_the_same_weights(tmp_path):
    """The second to reach the weights waits until the first has loaded, and finds others."""
    model = tiny_model.write(tmp_path / "model")
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        "if 'slipstream_server.replica.process' in sys.orig_argv:\n"
        "    from slipstream_engine.startup import load as start_up\n"
        "    def load_weights(*arguments, load=start_up.load_weights):\n"
        "        try:\n"
        "            os.mkdir('first')\n"
        "        except FileExistsError:\n"
        "            while not os.path.exists('changed'):\n"
        "                time.sleep(0.05)\n"
        "        weights = load(*arguments)\n"
        "        open('loaded', 'w').close()\n"
        "        return weights\n"
        "    start_up.load_weights = load_weights\n"
    )
    words = ["serve", model, *SMALL, "--data-parallel-size", 2, "--grpc-port", 0]
    words = [sys.executable, "-m", "slipstream_server", *map(str, words)]
    paths = filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])
    with live.running(words, {"PYTHONPATH": os.pathsep.join(paths)}, tmp_path) as process:
        live.wait_until((tmp_path / "loaded").exists, 120)
        tune_in_place(model / "model.safetensors")
        (tmp_path / "changed").touch()
        live.wait_until(lambda: process.poll() is not None or "Ready in" in process.log(), 120)
        assert process.poll() == 1 and "model.safetensors have changed" in process.log()


@pytest.mark.slow
def test_a_slice_that_restarts_refuses_weights_that_changed_on_all_hosts(tmp_path):
    model, port = tiny_model.write(tmp_path), live.free_port_pair()
    with live.running(host(model, port, 1)), live.started(host(model, port, 0)) as server:
        tune_in_place(model / "model.safetensors")
        live.children(server, "replica")[0].kill()
        live.wait_until(lambda: re.search("have changed|serving again", server.log()), 120)
        assert "model.safetensors have changed" in server.log()


# Loads a model, lets the test change its source, and loads it again as a restart would.
TWICE = """
import sys
from slipstream_engine.checkpoints.reading import read_checkpoint
from slipstream_engine.errors import SetupError
from slipstream_engine.models.families import read_config
from slipstream_engine.options import EngineOptions, SourceOptions
from slipstream_server.service.model_text import read_model
def find():
    return read_model(sys.argv[1], SourceOptions(hf_config_path=sys.argv[2]), None).checkpoint
def load(model):
    try:
        tensors = dict(read_checkpoint(model, read_config(model.config), EngineOptions()))
        print(tensors["head"].values.sum(), flush=True)
    except SetupError as error:
        print(error, flush=True)
load(first := find())
input()
load(find())
load(first)
"""


def loads(model, config, change, env):
    """Of the model, of what then has its name, and of the model again."""
    words = [sys.executable, "-c", TWICE, model, config]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, env=os.environ | env, **pipes) as process:
        first = process.stdout.readline().strip()
        change()
        return first, *process.communicate("\n")[0].splitlines()


@pytest.mark.slow
def test_a_tree_in_a_bucket_is_held_to_the_same(tiny_folder, tmp_path):
    config = tiny_model.write(tmp_path / "config", rope_scaling=None)
    other = tiny_model.write(tmp_path / "other", {k: -x for k, x in tiny_model.tensors().items()})
    write_maxtext(tiny_folder, run := tmp_path / "models/run", scanned=True)

    def change():
        shutil.rmtree(run)
        write_maxtext(other, run, scanned=True)

    with serve_bucket(tmp_path) as env:
        first, new, again = loads("gs://models/run/0", config, change, env)
    assert float(new) == -float(first)
    assert "the weights in gs://models/run/0/items have changed" in again


@pytest.mark.slow
def test_a_hub_model_stays_at_its_commit(tiny_folder, tmp_path):
    other = tiny_model.write(tmp_path / "other", {k: -x for k, x in tiny_model.tensors().items()})
    (other / "chat_template.jinja").write_text("{{ messages[0].content }}")
    branches = {"main": tiny_folder, "next": other}
    with serve_hub(branches) as (address, _):
        env = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "cache"), "HF_TOKEN": TOKEN}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
        first, new, again = loads(NAME, NAME, lambda: branches.update(main=other), env)
    assert float(first) == -float(new) == float(again)
