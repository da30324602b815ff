import json

import pytest

from slipstream_bench.commands.reproduce import _launch, can_measure
from slipstream_bench.recipes.files import all_recipes, read_recipe
from slipstream_bench.recipes.schema import as_arguments
from slipstream_bench.targets.engines import EngineSpec
from slipstream_engine.errors import SetupError
from slipstream_engine.planning.hardware import find_hardware
from slipstream_engine.platform import host

GOOD = 'model = "m"\n\n[serve]\nquantization = "int8"\n\n[workloads.a]\ninput_len = 5\n'
ON_TPU = {recipe.name: recipe for recipe in all_recipes() if recipe.on_tpu}


def test_a_recipe_from_notepad_over_another(tmp_path):
    (tmp_path / "base.toml").write_text(GOOD)
    text = '\nbased_on = "base.toml"\nworkloads.a.output_len = 7\nserve.compile_cache = false\n'
    (tmp_path / "mine.toml").write_text(text, "utf-8-sig", newline="\r\n")
    recipe = read_recipe(tmp_path / "mine.toml")
    assert (recipe.name, recipe.workloads["a"].input_len, recipe.workloads["a"].output_len) == (
        "mine",
        5,
        7,
    )
    assert as_arguments(recipe.serve) == ["--quantization=int8", "--no-compile-cache"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"int8"', '"int3"', "line 4: quantization: 'int3' is not one of"),
        ("quantization", "quantisation", "line 4: quantisation: this is no flag"),
        ("= 5", "= 0", "line 7: workloads.a.input_len: expected `int` >= 1"),
        ("input_len", "inputs", "line 7: .*unknown field `inputs`"),
        ("= 5", "= ", "line 7: this is not TOML"),
        ("input_len = 5", 'dataset = "gone.csv"', "line 7: there is no file"),
        ("\n\n[serve]", '\nhardware = "v9"\n[serve]', "line 2: hardware 'v9' is not one of"),
        ("\n\n[serve]", '\nbased_on = "a.toml"\n[serve]', "line 2: a.toml is no file, or is based"),
        ("input_len = 5", '[servers.a]\npeer = "vllm"\nflags = "\'"', "line 7: .*no closing quot"),
        ("= 5", '= 5\n[back_test]\nby = "a"\nwithin = [1, 2]', "line 8: a back-test needs TPU"),
        ("input_len = 5", '[servers.a]\nplain = "b"', "line 8: b is not one of the recipe's"),
        ("input_len = 5", '[servers.a]\nplain = "a"', "line 8: a is not .* without a drafter"),
        ("input_len = 5", '[servers.a]\ndraft_model = "d"', "line 7: .*is llama.cpp's"),
        ('model = "m"', "", "line 1: .*missing required field `model`"),
    ],
)
def test_a_bad_recipe_is_refused_with_its_line_and_cause(tmp_path, old, new, cause):
    (tmp_path / "a.toml").write_text(GOOD.replace(old, new))
    with pytest.raises(SetupError, match=rf"a\.toml, {cause}"):
        read_recipe(tmp_path / "a.toml")


def test_every_drafter_in_a_cpu_recipe_has_a_plain_twin_and_real_chats():
    drafting = [
        (recipe, server)
        for recipe in all_recipes()
        for server in recipe.servers.values()
        if "speculative_config" in recipe.flags_of(server) or "--spec-type" in server.flags
        if not recipe.on_tpu
    ]
    assert drafting
    for recipe, server in drafting:
        assert all(x.dataset and not x.ignore_eos for x in recipe.workloads.values())
        plain = recipe.servers[server.plain]
        assert (server.peer, server.flags.partition(" --spec-")[0]) == (plain.peer, plain.flags)
        if not server.peer:
            *same, config = as_arguments(recipe.flags_of(server))
            assert same == as_arguments(recipe.flags_of(plain))
            assert json.loads(config.removeprefix("--speculative-config="))["method"]


def test_a_peers_draft_model_is_found_beside_its_model_and_stored_without_a_path(tmp_path):
    (tmp_path / "llama.cpp").mkdir()
    for name in ("llama-server", "m-q8_0.gguf", "version"):
        (tmp_path / "llama.cpp" / name).touch()
    servers = 'a.peer = "llama.cpp"\nb = { peer = "llama.cpp", plain = "a", draft_model = "o/d" }'
    (tmp_path / "a.toml").write_text(f"{GOOD}[servers]\n{servers}")
    recipe = read_recipe(tmp_path / "a.toml")
    with pytest.raises(SetupError, match=r"no .*d-q8_0\.gguf; benchmarks/peers\.sh builds"):
        _launch(recipe, recipe.servers["b"], tmp_path)
    (draft := tmp_path / "llama.cpp/d-q8_0.gguf").touch()
    launch = _launch(recipe, recipe.servers["b"], tmp_path)
    assert launch.command[launch.command.index("--model-draft") + 1] == str(draft)
    assert (launch.facts["plain"], launch.facts["draft_model"]) == ("a", "o/d")


@pytest.mark.parametrize("name", ON_TPU)
def test_each_tpu_recipe_fits_and_uses_its_host(name):
    recipe = ON_TPU[name]
    hardware = find_hardware(recipe.hardware)
    for label, flags in recipe.engines.items():
        layout = EngineSpec(label, recipe.model, flags).layout_on(hardware)
        assert layout.replicas * layout.tensor_parallel_size == hardware.chips


def test_a_tpu_host_measures_the_recipes_that_it_has_the_chips_for(monkeypatch):
    monkeypatch.setattr(host, "tpu_generations", lambda pci=None: ["v5e"] * 4)
    recipes = [ON_TPU[f"v5e-table-gemma-2b-x{chips}-bf16"] for chips in (1, 4, 8)]
    assert list(map(can_measure, recipes)) == [True, True, False]
    one, four = (_launch(x, x.servers["Slipstream"], None) for x in recipes[:2])
    assert (one.environment, four.environment) == ({"TPU_VISIBLE_CHIPS": "0"}, {})
    assert "--device=tpu" in one.command
