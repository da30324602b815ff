"""Changed copies of the families' folders, and refusals of them."""

import contextlib
import json
import os
import re
import resource
import shutil
from unittest import mock

import pytest
from safetensors.numpy import load_file, save_file

from slipstream_engine.checkpoints.locate import find_model
from slipstream_engine.checkpoints.reading import read_checkpoint
from slipstream_engine.errors import SetupError
from slipstream_engine.options import EngineOptions, SourceOptions
from tests.reference import FAMILIES


def copy_of(name, folder, edit=None, drop=(), **config_changes):
    """`edit` changes the dict of tensors in place, and `drop` names keys of the config."""
    shutil.copytree(FAMILIES / name, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in drop}
    (folder / "config.json").write_text(json.dumps(config | config_changes))
    if edit:
        edit(tensors := load_file(folder / "model.safetensors"))
        save_file(tensors, folder / "model.safetensors")
    return folder


def tensors_of(model, source=None, **options):
    checkpoint = find_model(str(model), SourceOptions(**source or {}))
    options = checkpoint.resolve(EngineOptions(**options))
    return dict(read_checkpoint(checkpoint, checkpoint.model_config(), options))


def refused(model, message, source=None, **options):
    """Each `*` in the message stands for any text."""
    with pytest.raises(SetupError, match=".*".join(map(re.escape, message.split("*")))):
        tensors_of(model, source, **options)


def tune_in_place(file):
    """Flips the sign of a safetensors file's last weight. Its size and times stay as they were."""
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(-1, os.SEEK_END)
        (last,) = opened.read()
        opened.seek(-1, os.SEEK_END)
        opened.write(bytes([last ^ 0x80]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@contextlib.contextmanager
def files_limited_to(size):
    """Stands in for a full disk, in this process and its children."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # Python would keep a truncated file.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
