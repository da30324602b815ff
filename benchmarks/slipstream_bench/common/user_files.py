"""Reads the text files that users write: recipes and data sets."""

import json
import re
from pathlib import Path

from slipstream_engine.errors import SetupError


def read_user_text(path: Path) -> str:
    """Decodes as `json.loads` does, without a byte-order mark, and normalises line endings."""
    try:
        raw = path.read_bytes()
        return re.sub(r"\r\n?", "\n", raw.decode(json.detect_encoding(raw)))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = 1 + raw.count(b"\n", 0, error.start)
        raise SetupError(
            f"{path}, line {line}: this is not UTF-8; save the file as UTF-8"
        ) from error
