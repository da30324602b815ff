"""The pool of threads, beside what `ThreadPoolExecutor` promises."""

import threading

import pytest

from slipstream_server.processes.threads import DaemonThreads
from tests.support.live import wait_until


def test_work_is_done_or_fails_or_is_cancelled_and_a_dropped_pool_leaves_no_thread():
    before, go_on, done = set(threading.enumerate()), threading.Event(), []
    pool = DaemonThreads(2)
    busy = [pool.submit(go_on.wait, 30) for _ in range(2)]
    cancelled, failing = pool.submit(done.append, 1), pool.submit(int, "z", base=2)
    assert cancelled.cancel()
    go_on.set()
    with pytest.raises(ValueError, match="base 2"):
        failing.result(30)
    assert [each.result(30) for each in busy] == [True, True] and not done
    del pool
    wait_until(lambda: set(threading.enumerate()) <= before)
