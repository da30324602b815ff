import os
import threading

import jax
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from slipstream_engine.platform import compile_cache, progress
from tests.support.folders import files_limited_to
from tests.support.live import wait_until


def test_one_compiles_first_and_the_others_then_go_together(caplog):
    caplog.set_level("INFO", compile_cache.log.name)
    compile_cache.configure(enabled=True)
    assert jax.config.values["jax_compilation_cache_dir"]
    together, entered = threading.Barrier(2, timeout=30), []

    def follow():
        with compile_cache.compile_lock("the same"):
            entered.append(together.wait())

    followers = [threading.Thread(target=follow) for _ in range(2)]
    with compile_cache.compile_lock("the same"):
        for thread in followers:
            thread.start()
        wait_until(lambda: caplog.text.count("Waiting") >= 2)
        assert progress.current_stage().kind == "wait"  # So no supervisor takes it for a hang.
        with compile_cache.compile_lock("others"):
            assert entered == []
    for thread in followers:
        thread.join()
    assert sorted(entered) == [0, 1]


@pytest.fixture
def compile_anew(tmp_path):
    """Compiles one program as a new process would, with a cache in `tmp_path`."""

    def run():
        compile_cache.configure(enabled=True)
        assert jax.jit(lambda x: x + 1)(2) == 3

    before = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    reset_cache()
    yield run
    jax.config.update("jax_compilation_cache_dir", before)
    reset_cache()


@pytest.mark.filterwarnings("error:.*compilation cache")
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_damaged_entry_is_made_again(compile_anew, tmp_path, share):
    compile_anew()
    (entry,) = tmp_path.glob("*lambda*")
    os.truncate(entry, cut := int(entry.stat().st_size * share))
    compile_anew()
    mended = entry.stat()
    assert mended.st_size > cut
    compile_anew()
    assert entry.stat().st_mtime_ns == mended.st_mtime_ns


@pytest.mark.filterwarnings("error:.*compilation cache")
def test_a_full_disk_leaves_no_entry_and_is_named(compile_anew, tmp_path, caplog):
    with files_limited_to(100):
        compile_anew()
    assert not list(tmp_path.iterdir()) and "will not be kept (File too large)" in caplog.text
