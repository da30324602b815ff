"""The package serves when installed outside the checkout. `make test-install` runs this."""

import subprocess
import sys
from pathlib import Path

import pytest

from slipstream_protos import jetstream_pb2 as pb
from tests.support import live

ROOT = Path(__file__).parents[1]
UV = Path(sys.executable).with_name("uv")


@pytest.mark.usefixtures("default_xla_flags")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves(source, tiny_folder, tmp_path):
    def run(*command):
        subprocess.run(list(map(str, command)), check=True, cwd=tmp_path)

    package = f"git+{ROOT.as_uri()}"  # What is committed.
    if source == "wheel":
        run(UV, "build", "--quiet", "--out-dir", tmp_path, ROOT)  # By way of the sdist.
        (package,) = tmp_path.glob("*.whl")
    scripts = tmp_path / "env/bin"
    run(UV, "venv", "--quiet", "--python", sys.executable, "env")
    pins = ["--constraint", ROOT / "constraints.txt"]
    run(UV, "pip", "install", "--quiet", "--python", scripts / "python", *pins, package)
    if source == "wheel":  # Users have both, and transformers has bounds of its own.
        run(UV, "pip", "install", "--quiet", "--python", scripts / "python", *pins, "transformers")
        run(scripts / "python", "-c", "from transformers import AutoTokenizer")

    flags = ["--quantization", "int8", "--max-num-batched-tokens", 4]
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    command = [scripts / "slipstream"]
    with live.as_process(tiny_folder, *flags, command=command, env=env, cwd=tmp_path) as server:
        assert "reference" not in server.log()  # The C++ sources came along.
        assert (
            server.post("/v1/chat/completions", messages=[{"role": "user", "content": "a"}])[0]
            == 200
        )
        assert list(server.stub.Decode(pb.DecodeRequest(text_content={"text": "a"}, max_tokens=2)))
        run(scripts / "slipstream-bench", "run", "--base-url", server.url, "--num-prompts", 2)
