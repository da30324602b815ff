"""Starts that go slowly or wrong, for a replica's process to run in place of loading a model."""

import ctypes
import dataclasses
import functools
import json
import os
import signal
import tempfile
import threading
import time
from pathlib import Path

import psutil

from slipstream_bench.targets.mock_executor import MockExecutor
from slipstream_engine.errors import SetupError
from slipstream_engine.platform import progress
from slipstream_server.launch.replicas import Assignment

ROOT = str(Path(__file__).parents[2])
OPENING = progress.Stage("opening the TPU", "open_devices")
CHECKING = progress.Stage("checking the kernels", "check_kernels")
COMPILING = progress.Stage("compiling programs", "run_programs")


def assignment(opener, *arguments, **fields):
    opener = functools.partial(opener, *arguments) if arguments else opener
    return Assignment(open_executor=opener, environment={"PYTHONPATH": ROOT}, **fields)


def fail(stage, how):
    progress.enter_stage(stage.name, stage.kind)
    if how == "error":
        raise SetupError("open(/dev/vfio/1): No such device")
    if how == "crash":
        signal.raise_signal(signal.SIGKILL)
    ctypes.PyDLL(None).sleep(3600)  # It keeps the GIL.


def count_items():
    for _ in progress.with_progress(range(10**6), "Loading weights"):
        time.sleep(0.05)


def download():
    progress.enter_stage("downloading")
    with tempfile.TemporaryFile() as file:
        while True:
            os.pwrite(file.fileno(), bytes(2**22), 0)
            time.sleep(0.05)


def wait_for_another():
    with progress.waiting_for("another process"):
        threading.Event().wait()


def wait_in_a_collective():
    progress.enter_stage("running each program")
    threading.Event().wait()


def alone(earlier):
    """Like a chip, it refuses while any other process of the supervisor's is there, even a dead
    one that has not been waited for. `earlier` are those that the test had before."""
    if {x.pid for x in psutil.Process().parent().children()} - {os.getpid(), *earlier}:
        raise SetupError("another process holds the chips")
    return MockExecutor(0, 4)


def described_in(file):
    """Its info has the changes that the file holds when it starts."""
    executor = MockExecutor(0, 4)
    executor.info = dataclasses.replace(executor.info, **json.loads(file.read_text()))
    return executor
