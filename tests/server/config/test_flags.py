"""An option is declared once, on its field, and the rest follows."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import slipstream_engine
from slipstream_engine import options
from slipstream_server.config.flags import flags_by_name

NEW_OPTION = '''\
    draft_tokens: Annotated[int, Flag(min=1, max=8)] = 3
    """Tokens to draft."""
'''
CHECKS = """
import os
import click
import pytest
from slipstream_bench.recipes.schema import options_from
from slipstream_engine.options import EngineOptions
from slipstream_server.cli.plan import plan
from slipstream_server.cli.reference import reference_page
from slipstream_server.cli.serve import serve
from slipstream_server.config.flags import build_options
from slipstream_server.offline.arguments import check_options

def parsed(command, *words):
    flags = command.make_context(command.name, ["model", *words]).params
    return build_options(EngineOptions, flags).draft_tokens

for command in (serve, plan):
    assert parsed(command) == 3 and parsed(command, "--draft-tokens", "5") == 5
    with pytest.raises(click.BadParameter, match="1<=x<=8"):
        parsed(command, "--draft-tokens", "9")
os.environ["SLIPSTREAM_DRAFT_TOKENS"] = "6"
assert parsed(serve) == 6
assert check_options({"draft_tokens": 4}) == {"draft_tokens": 4}
with pytest.raises(ValueError, match="draft_tokens: 9 is not in the range"):
    check_options({"draft_tokens": 9})
assert options_from(EngineOptions, {"draft_tokens": 2}).draft_tokens == 2
assert "`--draft-tokens` (3): Tokens to draft." in reference_page()
"""


def test_a_new_engine_option_needs_only_its_field(tmp_path):
    engine = shutil.copytree(
        Path(slipstream_engine.__file__).parent, tmp_path / "slipstream_engine"
    )
    source = (engine / "options.py").read_text()
    (engine / "options.py").write_text(source.replace("    dtype: ", NEW_OPTION + "    dtype: ", 1))
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", CHECKS], env=env, check=True)


@dataclass
class Options:
    depth: int = 1


def test_a_field_without_help_is_named():
    with pytest.raises(TypeError, match=r"Options\.depth needs a docstring"):
        flags_by_name(Options)


def test_the_help_gives_each_platforms_default(monkeypatch):
    larger = options.PLATFORM_DEFAULTS["cpu"]._replace(max_num_seqs=96)
    monkeypatch.setitem(options.PLATFORM_DEFAULTS, "cpu", larger)
    flag = flags_by_name(options.PlanOptions)["max_num_seqs"]
    assert flag.help.endswith("By default, 96 on CPU, 256 on GPU and TPU.")


def test_the_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "slipstream_server", "serve", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "click" in imported and "--max-num-seqs" in run.stdout
    assert not imported & {"jax", "fastapi", "grpc", "huggingface_hub", "aiohttp"}
