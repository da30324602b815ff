"""Buckets on loopback that fail. Each client is a process, given only loopback addresses."""

import os
import shutil
import socket
import subprocess
import sys
import time

import pytest

from tests.support.bucket import serve_bucket

CLIENT = """
import sys
from slipstream_engine.checkpoints import bucket
from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.checkpoints.store import Store
from slipstream_engine.errors import SetupError
bucket._PROBE_SECONDS, bucket._GIVE_UP_SECONDS = 0.2, float(sys.argv[2])
try:
    print(eval(sys.argv[1]))
except SetupError as error:
    print(error)
"""


def run(expression, env, patience=1):
    command = [sys.executable, "-c", CLIENT, expression, str(patience)]
    return subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=60, check=True
    )


@pytest.mark.parametrize("listens", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_bucket_that_cannot_be_reached_is_named_and_given_up(tmp_path, listens):
    with serve_bucket(tmp_path) as env, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listens:
            dead.listen()
        env["TENSORSTORE_GCS_HTTP_URL"] = f"http://127.0.0.1:{dead.getsockname()[1]}"
        done = run("find_model('gs://models/run')", env)
    assert done.stderr.count("Cannot reach gs://models/run") == 1
    assert "could not be reached" in done.stdout and "check the network" in done.stdout


@pytest.mark.slow
def test_a_slow_request_goes_on_while_the_bucket_answers(tmp_path):
    (tmp_path / "models").mkdir()
    with serve_bucket(tmp_path, before_upload=lambda: time.sleep(4)) as env:
        done = run("Store('gs://models').write('a', b'slow')", env, patience=3)
    assert (done.stdout, (tmp_path / "models/a").read_text()) == ("None\n", "slow")


@pytest.mark.slow
def test_a_buckets_small_files_need_no_cache_and_are_mended_in_one(tmp_path):
    model = shutil.copytree("tests/samples/checkpoint-v1-int8", tmp_path / "models/int8")
    read = "(find_model('gs://models/int8').config / 'config.json').read_text()"
    cache, config = tmp_path / "cache", (model / "config.json").read_text()
    (scratch := tmp_path / "scratch").mkdir()
    with serve_bucket(tmp_path) as env:
        env |= {"XDG_CACHE_HOME": str(cache), "TMPDIR": str(scratch)}
        cache.write_text("No folder can be made here, even by root.")
        assert config in run(read, env, 60).stdout and not list(scratch.iterdir())
        cache.unlink()
        run(read, env, 60)
        next(cache.rglob("config.json")).write_text("")
        assert config in run(read, env, 60).stdout
