import threading

import jax

from slipstream_engine.platform import compile_cache, progress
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
