"""Serves from another commit of this project, with the packages that are installed now."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from slipstream_engine.errors import SetupError, first_line

WORKING_TREE = "."
_PACKAGES = ("engine", "protos", "server")


def is_commit(name: str) -> bool:
    with contextlib.suppress(SetupError):
        return bool(_resolve(name))
    return False


@contextlib.contextmanager
def checked_out(name: str) -> Iterator[dict[str, str]]:
    """Yields variables that make Python import that commit, from a scratch clone."""
    root = Path(_git("rev-parse", "--show-toplevel"))
    with tempfile.TemporaryDirectory() as folder:
        if name != WORKING_TREE:
            _git("clone", "--quiet", "--shared", "--no-checkout", str(root), folder)
            _git("-C", folder, "checkout", "--quiet", "--detach", _resolve(name))
            root = Path(folder)
        # Without this check, the installed code would be measured under the commit's name.
        if not (root / "server/slipstream_server/__main__.py").exists():
            raise SetupError(f"{name} has no Slipstream server; run this in Slipstream's checkout")
        yield {"PYTHONPATH": os.pathsep.join(str(root / package) for package in _PACKAGES)}


def _resolve(name: str) -> str:
    return _git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")


def _git(*arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, text=True)
    except OSError as error:
        raise SetupError(f"git cannot be run: {first_line(error)}") from error
    if done.returncode:
        raise SetupError(f"git failed: {done.stderr}")
    return done.stdout.strip()
