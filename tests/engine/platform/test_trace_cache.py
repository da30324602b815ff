"""A folder with one file stands in for the engine's source."""

import os
import time
from unittest import mock

import jax
import numpy as np
import pytest

from slipstream_engine.platform import compile_cache, trace_cache
from tests.support.folders import files_limited_to


@pytest.fixture
def source(tmp_path, monkeypatch):
    (tmp_path / "engine").mkdir()
    (path := tmp_path / "engine/decoder.py").write_text("one")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(trace_cache, "_ENGINE", path.parent)
    monkeypatch.setattr(trace_cache, "_code", None)
    compile_cache.configure(enabled=True)
    compile_cache._warn_once.cache_clear()
    yield path
    compile_cache._warn_once.cache_clear()


def added(step, description="add", before_compiling=lambda: None):
    """What a new process's program adds, if its code says `step`."""

    def compile_it():
        before_compiling()
        return jax.jit(lambda x: x + step).lower(np.int32(0)).compile()

    began = time.time()
    time.sleep(0.02)  # A file's times come from a coarse clock.
    with mock.patch("psutil.Process.create_time", return_value=began):
        trace_cache.enable()
        program = trace_cache.load_or_compile(description, jax.devices()[:1], compile_it)
    return int(program(np.int32(0)))


def entries(source):
    return list(source.parents[1].glob("slipstream/*/traces/*"))


def test_a_program_is_kept_until_its_description_its_settings_or_the_source_change(
    source, monkeypatch
):
    assert [added(1), added(2), added(3, "other")] == [1, 1, 3]
    source.write_text("two")
    assert [added(4), added(5)] == [4, 4] and len(entries(source)) == 2
    with jax.default_matmul_precision("highest"):
        assert added(6) == 6
    monkeypatch.setattr(jax, "__version__", "99")
    assert added(7) == 7
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", "") + " ")
    assert added(8) == 8


def test_a_process_whose_source_changed_under_it_keeps_nothing(source):
    assert added(1, before_compiling=lambda: source.write_text("two")) == 1
    source.write_text("one")
    assert added(2) == 2


def test_a_program_that_jax_has_lost_is_compiled_again(source, monkeypatch):
    added(1)
    monkeypatch.setattr(compile_cache, "_jax_read", lambda *_: (None, None))
    assert added(2) == 2


def test_the_option_turns_it_off(source):
    added(1)
    compile_cache.configure(enabled=False)
    try:
        assert added(2) == 2
    finally:
        compile_cache.configure(enabled=True)


@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: x[:-9] + b"!" + x[-8:]])
def test_a_damaged_entry_is_made_again(source, caplog, damage):
    added(1)
    (entry,) = entries(source)
    entry.write_bytes(damage(entry.read_bytes()))
    assert [added(2), added(3)] == [2, 2] and "cannot be read" in caplog.text


def test_a_full_disk_leaves_no_entry_and_is_named(source, caplog):
    with files_limited_to(100):
        assert added(1) == 1
    assert not entries(source) and "will not be kept (File too large)" in caplog.text
