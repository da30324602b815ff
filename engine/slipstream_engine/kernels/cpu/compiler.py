"""Runs a compiler so that nothing outlives the caller, even one that is killed.

A killed process cannot clean up. So this file is also a program, which stands between the two, and
ends the compiler and deletes its files when its standard input closes.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence


def run_compiler(command: Sequence[str]) -> tuple[bool, bytes]:
    """Returns whether it succeeded, and the file that it made or else its messages."""
    with subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # A signal to the caller's group then does not reach it.
    ) as process:
        assert process.stdout
        output = process.stdout.read()
    return process.returncode == 0, output


def _compile(command: Sequence[str]) -> tuple[int, bytes]:
    with tempfile.TemporaryDirectory(prefix="slipstream-kernels-") as folder:
        built = os.path.join(folder, "built.so")
        compiler = subprocess.Popen(
            [*command, "-o", built],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"TMPDIR": folder},
            process_group=0,  # The group has the compiler's own children too.
        )
        threading.Thread(target=_kill_at_hang_up, args=(compiler.pid,), daemon=True).start()
        messages, _ = compiler.communicate()
        if compiler.returncode:
            return 1, messages
        with open(built, "rb") as file:
            return 0, file.read()


def _kill_at_hang_up(group: int) -> None:
    os.read(sys.stdin.fileno(), 1)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _main() -> int:
    signal.signal(signal.SIGTERM, lambda *_: None)  # systemd sends it to all of a service.
    try:
        status, output = _compile(sys.argv[1:])
    except OSError as error:
        status, output = 1, str(error).encode()
    with contextlib.suppress(BrokenPipeError), open(sys.stdout.fileno(), "wb") as caller:
        caller.write(output)
    return status


if __name__ == "__main__":
    os._exit(_main())  # The thread is still reading, and must not signal a group that has ended.
