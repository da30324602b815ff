"""Reads the text files that users write: recipes and data sets."""

import bz2
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path

from slipstream_engine.errors import SetupError

DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
}


def read_user_text(path: Path) -> str:
    """Decodes as `json.loads` does, without a byte-order mark, and normalises line endings."""
    try:
        raw = DECOMPRESSORS.get(path.suffix.lower(), bytes)(path.read_bytes())
        return re.sub(r"\r\n?", "\n", raw.decode(json.detect_encoding(raw)))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror or error}") from error
    except UnicodeDecodeError as error:
        line = 1 + raw.count(b"\n", 0, error.start)
        raise SetupError(
            f"{path}, line {line}: this is not UTF-8; save the file as UTF-8"
        ) from error
    except (EOFError, ValueError, lzma.LZMAError, zlib.error) as error:
        raise SetupError(f"cannot decompress {path}: {error}") from error
