"""Runs a compiler so that nothing outlives the caller, even one that is killed.

A killed process cannot clean up. So this file is also a program, which stands between the two, and
ends the compiler and deletes its files when its standard input closes.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence


def run_compiler(command: Sequence[str], sources: Sequence[str]) -> tuple[bool, bytes]:
    """Returns whether it succeeded, and the shared library that it made or else its messages."""
    with subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, json.dumps([command, sources])],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # A signal to the caller's group then does not reach it.
    ) as process:
        assert process.stdout
        output = process.stdout.read()
    return process.returncode == 0, output


def _compile(command: Sequence[str], sources: Sequence[str]) -> tuple[int, bytes]:
    with tempfile.TemporaryDirectory(prefix="slipstream-kernels-") as folder:
        built = os.path.join(folder, "built.so")
        objects = {x: os.path.join(folder, f"{index}.o") for index, x in enumerate(sources)}
        compiles = [[*command, "-c", source, "-o", output] for source, output in objects.items()]
        link = [*command, "-shared", *objects.values(), "-o", built]
        for commands in (compiles, [link]):
            compilers = [_start(each, folder) for each in commands]
            messages = b"".join(compiler.communicate()[0] for compiler in compilers)
            if any(compiler.returncode for compiler in compilers):
                return 1, messages
        with open(built, "rb") as file:
            return 0, file.read()


def _start(command: Sequence[str], folder: str) -> subprocess.Popen[bytes]:
    compiler = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | {"TMPDIR": folder},
        process_group=0,  # The group has the compiler's own children too.
    )
    threading.Thread(target=_kill_at_hang_up, args=(compiler,), daemon=True).start()
    return compiler


def _kill_at_hang_up(compiler: subprocess.Popen[bytes]) -> None:
    os.read(sys.stdin.fileno(), 1)
    if compiler.returncode is None:  # The id of one that has ended may be another's by now.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(compiler.pid, signal.SIGKILL)


def _main() -> int:
    signal.signal(signal.SIGTERM, lambda *_: None)  # systemd sends it to all of a service.
    try:
        status, output = _compile(*json.loads(sys.argv[1]))
    except OSError as error:
        status, output = 1, str(error).encode()
    with contextlib.suppress(BrokenPipeError), open(sys.stdout.fileno(), "wb") as caller:
        caller.write(output)
    return status


if __name__ == "__main__":
    os._exit(_main())  # The threads are still reading.
