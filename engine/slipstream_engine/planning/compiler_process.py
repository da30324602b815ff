"""Runs the TPU compiler in a subprocess, so that no other process loads libtpu without chips."""

import contextlib
import fcntl
import importlib.metadata
import importlib.util
import logging
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from slipstream_engine.errors import SetupError
from slipstream_engine.models.config import ModelConfig
from slipstream_engine.options import EngineOptions
from slipstream_engine.planning.hardware import Hardware
from slipstream_engine.planning.records import Layout, Proof
from slipstream_engine.platform import host
from slipstream_engine.platform.progress import log_to_stderr

log = logging.getLogger(__name__)

# These variables describe a fake machine, so they must never reach a serving process. Without the
# first, libtpu would query a cloud's metadata server.
_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",  # Without chips, a stored program cannot be loaded.
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}
_PROGRAM = "slipstream_engine.planning.proof"


class Job(NamedTuple):
    config: ModelConfig
    options: EngineOptions
    hardware: Hardware
    layout: Layout
    ends_only: bool = False  # Compile just the smallest and the largest bucket of each kind.


def prove(job: Job) -> Proof:
    if not importlib.util.find_spec("libtpu"):
        raise SetupError(
            "--compile needs libtpu, which runs on any x86-64 Linux: install the `tpu` extra"
        )
    proof: Proof = ask(_PROGRAM, job)
    return proof


def compiler_name() -> str:
    libtpu, jax = map(importlib.metadata.version, ("libtpu", "jax"))
    return f"libtpu {libtpu} with JAX {jax}"


def ask(program: str, job: Job) -> Any:
    """Runs a module that calls `answer_with`, and returns its answer or raises its SetupError."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        # libtpu refuses to load in a second process, so a second compile waits for the lock.
        with contextlib.suppress(OSError):  # A lone compile works without a cache folder.
            lock = stack.enter_context((host.cache_folder("tpu") / "lock").open("w"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Waiting for another process to finish with the TPU compiler")
                fcntl.flock(lock, fcntl.LOCK_EX)
        answer = Path(folder) / "answer"
        run = subprocess.run(
            [sys.executable, "-P", "-m", program, str(answer)],
            input=pickle.dumps(job),
            stdout=subprocess.DEVNULL,
            # libtpu's own log folder is unusable once another user has made it.
            env=os.environ | _ENVIRONMENT | {"TPU_LOG_DIR": folder},
        )
        if run.returncode:
            raise SetupError(f"the TPU compiler's process ended with status {run.returncode}")
        result = pickle.loads(answer.read_bytes())
    if isinstance(result, SetupError):
        raise result
    return result


def answer_with(work: Callable[[Job], object]) -> None:
    """The other side of `ask`, in the compiler's process."""
    log_to_stderr()
    try:
        answer = work(pickle.load(sys.stdin.buffer))
    except SetupError as error:
        answer = error
    Path(sys.argv[1]).write_bytes(pickle.dumps(answer))
