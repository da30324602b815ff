"""Stages that misbehave. A stage's process imports them from here."""

import fcntl
import os
import signal
import subprocess
import sys
import time

from slipstream_bench.qualify.stage import StageSpec
from slipstream_bench.results.records import Check

_HOLD = (
    "import fcntl, time; fcntl.flock(f := open({!r}, 'w'), 2); print(flush=True); time.sleep(300)"
)


def stage(run, limit=120, least=0):
    return StageSpec("doctor", run.__name__, "/home/alice/model", run, limit, least)


def _start_a_holder_of_the_chip():
    """In a session of its own, as a server's replica is."""
    words = [sys.executable, "-c", _HOLD.format(os.environ["CHIP"])]
    subprocess.Popen(words, stdout=subprocess.PIPE, start_new_session=True).stdout.readline()


def crashes(context):
    _start_a_holder_of_the_chip()
    yield Check("before the crash", "passed", f"found {__file__}")
    while not os.path.exists(os.environ["CHIP"] + ".seen"):  # The test makes it.
        time.sleep(0.01)
    os.write(
        2, f"F0000 tpu.cc:12] no chip for {os.environ['HF_TOKEN']}\n   @  0x7f main\n".encode()
    )
    os.kill(os.getpid(), signal.SIGKILL)


def raises(context):
    with open(os.environ["CHIP"]) as chip:
        fcntl.flock(chip, fcntl.LOCK_EX | fcntl.LOCK_NB)
    yield Check("the chip is free after", "passed", context.stages[0].label)
    raise ValueError(f"cannot read {context.folder}\nits second line")


def passes(context):
    yield Check("all", "passed")


def hangs(context):
    time.sleep(300)
    yield


def is_interrupted(context):
    _start_a_holder_of_the_chip()
    yield Check("before Ctrl-C", "passed")
    time.sleep(300)
