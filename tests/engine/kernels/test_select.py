import platform

import numpy as np
import pytest

from slipstream_engine.errors import SetupError
from slipstream_engine.kernels.cpu import build, ops
from slipstream_engine.kernels.select import select_kernels
from slipstream_engine.options import EngineOptions
from slipstream_engine.platform import host

FLOAT32 = np.dtype(np.float32)


@pytest.fixture
def nothing_built(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(ops, "library_of", ops.library_of.__wrapped__)


@pytest.mark.parametrize(
    ("variable", "value", "remedy"),
    [("PATH", "", "apt install g++"), ("CXX", "false", "set CXX to a recent g++")],
)
def test_without_a_working_compiler_the_reference_runs_and_says_how_to_mend_it(
    nothing_built, monkeypatch, caplog, variable, value, remedy
):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    assert select_kernels("cpu", FLOAT32, EngineOptions(cpu_kernels="auto")).name == "reference"
    assert "slower" in caplog.text and remedy in caplog.text
    with pytest.raises(SetupError):  # A variant that was asked for is never replaced.
        select_kernels("cpu", FLOAT32, EngineOptions(cpu_kernels="portable"))


def test_the_fastest_runnable_variant_comes_first(monkeypatch):
    vnni = build.VARIANTS["avx512-vnni"].needs
    for flags, best in [
        (vnni, "avx512-vnni"),
        (vnni - {"avx512_vnni"}, "avx512"),
        (vnni - {"avx512bw"}, "avx2"),
        (set(), "portable"),
    ]:
        monkeypatch.setattr(host, "processor_flags", lambda flags=flags: frozenset(flags))
        assert build.runnable_variants()[0] == best
    with pytest.raises(SetupError, match="lacks avx2, fma; it can run portable"):
        select_kernels("cpu", FLOAT32, EngineOptions(cpu_kernels="avx2"))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
@pytest.mark.skipif("avx512-vnni" in build.runnable_variants(), reason="other tests run it")
@pytest.mark.slow
def test_the_vnni_variant_compiles_where_it_cannot_run():
    assert b"slipstream_linear" in build.compile_library("avx512-vnni")
