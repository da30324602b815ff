"""The real hub client against a stand-in that refuses, and with a cache that lacks files."""

import json

import pytest
from huggingface_hub import constants

from slipstream_engine.checkpoints.locate import find_model
from tests.support.folders import copy_of, refused, tensors_of
from tests.support.hub import NAME, TOKEN, serve_hub, use_hub

FINE_GRAINED = "Please enable access to public gated repositories in your fine-grained token"
EXPIRED = 'User Access Token "mine" is expired'


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Gives the model's folder, and the refusals to fill in."""
    folder, refusals = copy_of("qwen3", tmp_path / "model"), {}
    for name in ("tokenizer.json", "special_tokens_map.json"):
        (folder / name).write_text(json.dumps({"name": name}))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "login"))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("huggingface_hub.utils._http.time", NoSleep())
    with serve_hub({"main": folder}, refusals=refusals) as (address, _):
        use_hub(address, monkeypatch)
        yield folder, refusals


class NoSleep:
    def sleep(self, seconds):
        pass


@pytest.mark.parametrize("path", ["/api/", "/resolve/", "model.safetensors"])
@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (403, {"X-Error-Message": FINE_GRAINED}, f"403*{FINE_GRAINED}*set HF_TOKEN to a token"),
        (401, {"X-Error-Message": EXPIRED}, f"401*{EXPIRED}*put a new one in HF_TOKEN"),
        (429, {"Retry-After": 7}, "429*limits the rate*try again in 7 s"),
        (503, {}, "503*try again later"),
    ],
)
def test_a_refusal_gives_its_cause_and_what_to_do(hub, path, status, headers, message):
    hub[1][path] = status, headers
    refused(NAME, message)


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "cache").write_text("No folder can be made here, even by root.")
    refused(NAME, "cannot be stored in*set HF_HUB_CACHE")


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("how", ["offline", "refused"])
def test_a_cache_without_an_optional_file_is_enough(hub, monkeypatch, caplog, how, pinned):
    expected, snapshot = tensors_of(NAME).keys(), find_model(NAME).config
    source = {"revision": snapshot.name} if pinned else {}
    (snapshot / "special_tokens_map.json").resolve().unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", how == "offline")
    hub[1]["/"] = 429, {}
    assert tensors_of(NAME, source).keys() == expected
    assert "Using the cached copy, without special_tokens_map.json" in caplog.text
    for needed in ("model.safetensors", "config.json"):
        (snapshot / needed).resolve().unlink()
        refused(NAME, "HF_HUB_OFFLINE is set" if how == "offline" else "429", source)


def test_a_first_download_that_fails_halfway_is_not_served(hub):
    hub[1]["generation_config.json"] = 503, {}
    refused(NAME, "503")


def test_an_adapter_that_the_cache_lacks_is_still_refused(hub, monkeypatch, tmp_path):
    (hub[0] / "adapter_config.json").write_text('{"r": 8}')
    refused(NAME, "has an adapter_config.json")
    next(tmp_path.glob("cache/*/snapshots/*/adapter_config.json")).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    refused(NAME, "has an adapter_config.json")


def test_a_stale_index_on_the_hub_is_passed_over(hub):
    index = {"weight_map": {"model.norm.weight": "model-00001-of-00002.safetensors"}}
    (hub[0] / "model.safetensors.index.json").write_text(json.dumps(index))
    assert tensors_of(NAME).keys() == tensors_of(hub[0]).keys()
