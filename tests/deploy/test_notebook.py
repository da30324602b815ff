"""The Kaggle notebook's own cells, with a CPU for the TPU. This is also `qualify`'s whole run."""

import json
import os
import sys
import tempfile
from pathlib import Path

import pytest

from slipstream_bench.results.files import read_results
from slipstream_bench.results.records import LoadResult, StageResult, StepsResult
from slipstream_bench.targets.servers import free_port
from tests.bench.support import ROOT, call

CELLS = json.loads((ROOT / "deploy/kaggle.ipynb").read_text())["cells"]


def run_cells(names, **parameters):
    for cell in (x for x in CELLS if x["cell_type"] == "code"):
        exec("".join(cell["source"]), names)
        if "parameters" in cell["metadata"].get("tags", ()):
            assert parameters.keys() <= names.keys()
            names |= parameters


def test_without_a_source_it_says_what_to_set():
    with pytest.raises(RuntimeError, match="Set SOURCE"):
        run_cells({})


@pytest.mark.slow
def test_it_installs_qualifies_and_serves(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)  # For uv.
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "WARNING: could not determine the workers")
    names = {}
    try:
        run_cells(
            names,
            SOURCE=str(ROOT),
            DEVICE="cpu",
            QUALIFY_FLAGS=["--minutes", "30", "--model", tiny_folder],
            MODEL=tiny_folder,
            # These are the flags of qualify's load, so the programs are compiled already.
            SERVE_FLAGS=[
                *("--quantization=int8", "--max-model-len=128"),
                *("--max-num-seqs=4", "--max-num-batched-tokens=4"),
            ],
            PORT=free_port(),
        )
    finally:
        if server := names.get("server"):
            server.kill()
    assert names["status"] == 0, capsys.readouterr().out
    assert names["reply"]["usage"]["completion_tokens"] > 0 and server.returncode == 0
    assert "TPU_WORKER_HOSTNAMES" not in names["environment"]

    (file,) = tmp_path.glob("qualify-*.json")
    results = read_results(file)
    stages = [x for x in results if isinstance(x, StageResult)]
    assert [x.verdict for x in stages] == ["passed"] * 7
    assert "against layout 1 x 1" in stages[-1].checks[-1].detail
    assert [type(x) for x in results if x not in stages] == [StepsResult, LoadResult]
    for private in (
        str(Path.home()),
        str(tmp_path),
        str(tiny_folder),
        "/usr/",
        "/tmp/",
        "127.0.0.1",
    ):
        assert private not in file.read_text()

    for folder in ("recipes", "results/qualify"):
        (tmp_path / "benchmarks" / folder).mkdir(parents=True)
    (tmp_path / "benchmarks/recipes/one.toml").write_text('model = "gemma-2b"\n[steps]')
    file.rename(tmp_path / "benchmarks/results/qualify/cpu.json")
    call("report", "--root", tmp_path)
    summary = (tmp_path / "summary.md").read_text()
    assert "Stages: 7 passed" in summary and "| decode of 8 |" in summary
