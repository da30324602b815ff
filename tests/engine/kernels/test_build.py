"""The cache of compiled kernels, with the real compiler and a source of one line."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from slipstream_engine.kernels.cpu import build
from tests.support.live import wait_until


@pytest.fixture
def cache(monkeypatch, tmp_path):
    (sources := tmp_path / "src").mkdir()
    (sources / "bindings.cc").write_text(
        'extern "C" __attribute__((visibility("default"))) int answer() { return 42; }'
    )
    monkeypatch.setattr(build, "_SOURCES", sources)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_damaged_library_is_made_again(cache, monkeypatch, caplog, share):
    build.load_library("portable")
    (path,) = cache.rglob("*.so")
    whole = path.read_bytes()
    path.unlink()  # This process has it mapped.
    path.write_bytes(whole[: int(len(whole) * share)])
    assert build.load_library("portable").answer() == 42
    assert path.stat().st_size == len(whole) and "is damaged" in caplog.text
    monkeypatch.setenv("CXX", "false")
    assert build.load_library("portable").answer() == 42


def test_without_a_cache_folder_the_kernels_still_load(cache, caplog):
    cache.write_text("No folder can be made here, even by root.")
    assert build.load_library("portable").answer() == 42
    assert "will not be kept" in caplog.text


def test_a_full_cache_disk_keeps_no_part_of_a_library(cache, caplog):
    build.load_library("portable")
    (digest,) = cache.rglob("*.sha256")
    digest.unlink()
    digest.symlink_to("/dev/full")
    digest.with_suffix(".so").unlink()
    assert build.load_library("portable").answer() == 42
    assert "No space left" in caplog.text and not list(cache.rglob("*.so"))


@pytest.mark.slow
@pytest.mark.parametrize("whom", ["the caller", "every process"])
def test_a_signal_during_a_build_leaves_no_compiler_and_no_folder(tmp_path, whom):
    script = "from slipstream_engine.kernels.cpu import ops; ops.library_of('portable')"
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], env=env) as process:
        caller = psutil.Process(process.pid)
        wait_until(lambda: list(tmp_path.rglob("*.s")), 120)
        wait_until(lambda: len(caller.children(recursive=True)) > 1)
        below = caller.children(recursive=True)
        for each in [caller, *below * (whom == "every process")]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.send_signal(signal.SIGTERM)
    wait_until(lambda: not any(map(is_running, below)))
    assert [x.name for x in tmp_path.iterdir()] == ["slipstream"]
    assert not list(tmp_path.glob("slipstream/*/kernels/*"))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
