"""LoRA's flags, the places that may be read, and the supervisor's list."""

import json
import shutil

import click
import pytest
from huggingface_hub import constants

from slipstream_engine.checkpoints.draft import find_draft
from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.errors import SetupError
from slipstream_engine.options import EngineOptions, SourceOptions
from slipstream_engine.speculative_config import parse_speculative_config
from slipstream_server.cli.serve import serve
from slipstream_server.config.flags import build_options
from slipstream_server.config.options import ServerOptions
from slipstream_server.errors import InvalidRequest
from slipstream_server.launch import server
from slipstream_server.launch.adapters import check_run_time_loading, first_adapters
from slipstream_server.processes import control
from slipstream_server.processes.adapter_registry import AdapterRegistry
from slipstream_server.service.adapter_places import allowed_source
from tests.support import hub
from tests.support.adapters import write_adapter

SWITCH = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


def parsed(*words):
    return serve.make_context("serve", list(map(str, words))).params


@pytest.mark.parametrize(
    "words",
    [
        ["m", "--lora-modules", "a=/x y", "b=o/n"],
        ["--lora-modules", "a=/x y", "b=o/n", "m"],
        ["--lora-modules=a=/x y", '{"name": "b", "path": "o/n"}', "--port", "1", "m"],
        ["--lora-modules", "a=/x y", "m", "--lora-modules", "b=o/n"],
        ["m", "--lora-modules", '["a=/x y", {"name": "b", "path": "o/n"}]'],
        ["m"],
    ],
)
def test_the_ways_to_give_modules(words, monkeypatch):
    if words == ["m"]:
        monkeypatch.setenv("SLIPSTREAM_LORA_MODULES", 'a=/x y\n{"name": "b", "path": "o/n"}')
    flags = parsed(*words)
    assert flags["model"] == "m"
    assert [(x.name, x.path) for x in flags["lora_modules"]] == [("a", "/x y"), ("b", "o/n")]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--lora-modules /a/path", "neither NAME=PATH nor"),
        ("--lora-modules a,b=x", "'a,b': an adapter's name must"),
        ('--lora-modules {"name":"a"}', "missing required field `path`"),
        ('--lora-modules {"name":"a","path":"x","rank":1}', "unknown field `rank`"),
        ('--lora-modules {"name"', "not valid JSON"),
        ("--allowed-lora-paths org", "hf://OWNER"),
        ("--lora-modules a=ALL/1", "--lora-modules needs --enable-lora"),
        ("--api-key k --allowed-lora-paths ALL", "--allowed-lora-paths needs --enable-lora"),
        ("--enable-lora --allowed-lora-paths ALL", "needs an API key"),
        ("--enable-lora --api-key k --allowed-lora-paths ALL/absent", "there is no folder"),
        ("--enable-lora --max-cpu-loras 3", "--max-cpu-loras 3 is below --max-loras 4"),
        ("--enable-lora --lora-modules a=ALL/1 a=ALL/2", "2 adapters named a"),
        ("--enable-lora --max-lora-modules 1 --lora-modules a=ALL/1 b=ALL/2", "has 2 adapters"),
        ("--enable-lora --served-model-name a --lora-modules a=ALL/1", "the base model's name"),
        ("--enable-lora --lora-modules a=ALL/1 b=ALL/absent", "modules b: .*no such folder"),
        ("--enable-lora --max-lora-rank 8 --lora-modules a=ALL/9", "modules a: .*its rank is 9"),
    ],
)
def test_a_mistake_shows_before_any_replica_is_planned(
    words, cause, tiny_folder, adapters, monkeypatch
):
    monkeypatch.setattr(server, "relay_stderr", lambda: None)
    words = f"--port 0 --grpc-port 0 {words}".replace("ALL", str(adapters)).split()
    with pytest.raises((SetupError, click.BadParameter), match=cause):
        flags = parsed(tiny_folder, *words)
        options, engine = (build_options(kind, flags) for kind in (ServerOptions, EngineOptions))
        server.serve(str(tiny_folder), options, lambda _: pytest.fail("it went on"), engine=engine)


def test_vllms_switch_can_forbid_loading_and_never_allows_it(monkeypatch, caplog):
    allowed = ServerOptions(api_key="k", allowed_lora_paths=("hf://org",))
    monkeypatch.setenv(SWITCH, "True")
    check_run_time_loading(allowed)
    check_run_time_loading(ServerOptions())
    assert "stays off without --allowed-lora-paths" in caplog.text
    monkeypatch.setenv(SWITCH, "0")
    with pytest.raises(SetupError, match=f"{SWITCH} forbids"):
        check_run_time_loading(allowed)


def test_buckets_go_by_whole_parts_of_a_prefix_and_the_hub_by_owner(tmp_path, monkeypatch):
    places = ("gs://b/team", "gs://all/", "hf://Org")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "org" / "local").mkdir(parents=True)
    for source in ("gs://b/team", "gs://b/team/a/", "gs://all/a", "org/a"):
        assert allowed_source(source, places) == source
    assert allowed_source("hf://Org/a", places) == "Org/a"
    in_buckets = ("gs://b/team2", "gs://b", "gs://all2/a", "gs://b/team/../a", "gs://b/team/%2e%2e")
    for source in (*in_buckets, "other/a", "org/..", "org/a/b", "org/local", "hf://other/a", "."):
        with pytest.raises(InvalidRequest, match="outside the places"):
            allowed_source(source, places)


def test_a_model_with_an_adapter_makes_room_for_it_or_is_refused(tiny_folder, tmp_path):
    both = shutil.copytree(tiny_folder, tmp_path / "both")
    write_adapter(both, tiny_folder, rank=20, base_model_name_or_path="org/base")
    found = find_model(str(both), with_adapter=True)
    alone, shared = (found.resolve(EngineOptions(enable_lora=x)) for x in (False, True))
    assert (alone.enable_lora, alone.max_loras, alone.max_lora_rank) == (True, 1, 20)
    assert (shared.max_loras, shared.max_lora_rank) == (4, 20) and found.resolve(alone) == alone
    draft = parse_speculative_config(json.dumps({"model": str(both)}))
    with pytest.raises(SetupError, match=r"the draft model.*has an adapter_config\.json"):
        find_draft(EngineOptions(speculative_config=draft))
    (both / "model.safetensors").unlink()
    with pytest.raises(SetupError, match="serve org/base --enable-lora --lora-modules adapter=/"):
        find_model(str(both), with_adapter=True)


def test_a_hub_models_adapter_is_that_of_its_revision(tiny_folder, tmp_path, monkeypatch):
    branches = {name: shutil.copytree(tiny_folder, tmp_path / name) for name in ("main", "old")}
    for rank, folder in enumerate(branches.values(), 1):
        write_adapter(folder, tiny_folder, rank=rank)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
    with hub.serve_hub(branches) as (address, sent):
        hub.use_hub(address, monkeypatch)
        base = find_model(hub.NAME, SourceOptions(revision="old"), with_adapter=True)
        (own,), read = first_adapters(base, EngineOptions(), ServerOptions())
    assert own.name == hub.NAME and "model.safetensors" not in sent
    assert read(own.location, own.digest, dtype="float32")[0]["query"].rank == 2


class FrontEnd:
    def __init__(self, registry):
        self.got, self.tell = [], lambda message: registry.receive(self, message)
        self.send = self.got.append
        self.tell(control.WatchAdapters())

    def answers(self):
        return [x.refusal for x in self.got if isinstance(x, control.AdapterAnswer)]


def test_a_change_is_answered_once_every_front_end_has_it_or_has_gone():
    registry = AdapterRegistry([], limit=2)
    first, second, frozen = (FrontEnd(registry) for _ in range(3))
    winner, loser = (control.ServedAdapter("a", "", digest, 0, 0) for digest in "12")
    first.tell(control.ChangeAdapter("a", winner))
    second.tell(control.ChangeAdapter("a", loser))
    for each in (first, second):
        assert each.got[-1].changes == {"a": winner}
        each.tell(control.AdaptersSeen(each.got[-1].version))
    assert FrontEnd(registry).got[0].changes == {"a": winner}
    assert not first.answers() and not second.answers()
    frozen.tell(None)
    assert (first.answers(), second.answers()) == ([None], ["taken"])
