"""The real hub client against a stand-in, in processes: it reads its settings on import."""

import os
import subprocess
import sys

import pytest

from tests.reference import EMBEDDINGS
from tests.support.folders import copy_of
from tests.support.hub import NAME, TOKEN, serve_hub

FETCH = """
import sys
from slipstream_engine.checkpoints.fetching import fetch_weights
from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.errors import SetupError
from slipstream_engine.options import SourceOptions
try:
    fetch_weights(found := find_model(sys.argv[1], SourceOptions(revision=sys.argv[2] or None)))
    from slipstream_engine.models.families import read_config  # It imports JAX, which is slow.
    print(read_config(found.config).family)
except SetupError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize("lags", [False, True])
def test_a_gated_model_by_revision_with_only_the_files_needed_and_offline(tmp_path, lags):
    main, old = copy_of("llama2", tmp_path / "main"), copy_of("mistral", tmp_path / "old")
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py", "tokenizer.model"):
        (main / name).write_text(name)
        (old / name).write_text(f"the old {name}")
    (main / "tokenizer.json").write_text("{}")

    with serve_hub({"main": main, "old": old}, lags) as (address, sent):

        def fetch(revision="", name=NAME, **variables):
            sent.clear()
            env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
            env |= {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "cache"), **variables}
            env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
            command = [sys.executable, "-c", FETCH, name, revision]
            return subprocess.check_output(command, env=env, text=True).strip()

        assert "is gated: accept its licence on huggingface.co, and set HF_TOKEN" in fetch()
        assert "could not be downloaded" in fetch("old", HF_HUB_OFFLINE="1")
        assert "has no branch, tag or commit 'new'" in fetch("new", HF_TOKEN=TOKEN)
        assert "is neither a folder nor a model" in fetch(name="org/other")

        configs = {"config.json", "generation_config.json"}
        assert fetch(HF_TOKEN=TOKEN) == "llama"
        assert set(sent) == configs | {"tokenizer.json"} | {x.name for x in main.glob("model[.-]*")}
        assert fetch("old", HF_TOKEN=TOKEN) == "mistral"
        assert {"tokenizer.model", "model.safetensors"} <= set(sent)
        assert set(sent) <= configs | {"tokenizer.model", "model.safetensors"}
    assert [fetch(x, HF_HUB_OFFLINE="1") for x in ("", "old")] == ["llama", "mistral"]


@pytest.mark.slow
def test_an_embedding_model_comes_with_its_modules_and_then_works_offline(tmp_path):
    def fetch(**variables):
        env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        env |= {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "HF_TOKEN": TOKEN, **variables}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-c", FETCH.replace(".family)", ".pooling.mode)"), NAME, ""]
        return subprocess.check_output(command, env=env, text=True).strip()

    with serve_hub({"main": EMBEDDINGS}) as (address, sent):
        assert fetch() == "lasttoken"
    assert {"config_sentence_transformers.json", "2_Normalize/config.json"} < set(sent)
    assert fetch(HF_HUB_OFFLINE="1") == "lasttoken"
