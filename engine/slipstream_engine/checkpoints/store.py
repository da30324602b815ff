"""A folder on disk or in a bucket, through TensorStore, the library under Orbax."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from slipstream_engine.checkpoints import bucket
from slipstream_engine.checkpoints.tensors import StoredArray
from slipstream_engine.errors import SetupError

ORBAX_FILES = ("_METADATA", "manifest.ocdbt")  # A checkpoint has either, or both.
_DRIVERS = {"zarr.json": "zarr3", ".zarray": "zarr"}  # By the file that describes an array.


def in_bucket(location: str) -> bool:
    return location.startswith("gs://")


class Store:
    def __init__(self, location: str) -> None:
        import tensorstore  # Imported late, because most models never need it.

        self.location = location.rstrip("/")
        self._library: Any = tensorstore
        # Not a file:// URL, in which a % or a # would mean something.
        on_disk = {"driver": "file", "path": os.path.join(os.path.abspath(location), "")}
        self._spec = f"{self.location}/" if in_bucket(location) else on_disk
        self._context = tensorstore.Context(bucket.CONTEXT)
        with self._errors("open"):
            self._files = self._open(self._spec)

    def read(self, name: str) -> bytes | None:
        with self._errors("read", name):
            found = self._result(self._files.read(name))
        return found.value if found.state == "value" else None

    def read_part(self, name: str, start: int, stop: int) -> bytes | None:
        """Gives None if the file is missing or ends before `stop`."""
        with self._errors("read", name):
            try:
                found = self._result(self._files.read(name, byte_range=slice(start, stop)))
            except ValueError as error:
                if not str(error).startswith("OUT_OF_RANGE"):
                    raise
                return None
        return found.value if found.state == "value" else None

    def write(self, name: str, content: bytes) -> None:
        with self._errors("write", name):
            self._result(self._files.write(name, content))

    def delete(self, name: str) -> None:
        with self._errors("delete", name):
            self._result(self._files.write(name, None))

    def names(self) -> list[str]:
        """Lists files recursively. A bucket that denies access seems empty, so `read` first."""
        with self._errors("list"):
            return sorted(key.decode() for key in self._result(self._files.list()))

    def generations(self) -> dict[str, bytes]:
        """Each file's generation, which every write to the file changes."""
        names = self.names()
        with self._errors("list"):
            asked = {name: self._files.read(name, byte_range=slice(0, 0)) for name in names}
            return {name: self._result(x).stamp.generation for name, x in asked.items()}

    def is_orbax(self) -> bool:
        return any(self.read(name) is not None for name in ORBAX_FILES)

    def arrays(self) -> list[StoredArray]:
        """Lists the arrays of the Orbax checkpoint here, each named by its path in the tree.

        Orbax's own reader would go through the whole tree's metadata again for every array.
        """
        with self._errors("read"):
            base = self._files
            if self.read("manifest.ocdbt") is not None:
                base = self._open({"driver": "ocdbt", "base": self._spec})
            # Older versions of Orbax omitted chunks of zeros. Otherwise a missing chunk is damage.
            metadata = json.loads(self.read("_METADATA") or "{}")
            if not isinstance(metadata, dict):
                raise ValueError("_METADATA is not a JSON object")
            gaps_are_zeros = not metadata.get("store_array_data_equal_to_fill_value")
            opening = {}
            for key in sorted(self._result(base.list())):
                name, _, file = key.decode().rpartition("/")
                if driver := _DRIVERS.get(file):
                    # Zarr 2, as Orbax sets it up, has no fill value and so never had gaps.
                    fills = gaps_are_zeros and driver == "zarr3"
                    spec = {"driver": driver, "fill_missing_data_reads": fills}
                    opening[name] = self._library.open(spec, kvstore=base / f"{name}/", read=True)
            opened = {name: self._result(future) for name, future in opening.items()}
        return [
            StoredArray(
                name=name.replace(".", "/"),
                file=self.location,
                shape=tuple(array.shape),
                dtype=array.dtype.name,
                read=functools.partial(self._read_array, name, array),
            )
            for name, array in opened.items()
        ]

    def _read_array(self, name: str, array: Any) -> NDArray[Any]:
        with self._errors("read", name):
            found: NDArray[Any] = self._result(array.read())
        return found

    def _open(self, spec: object) -> Any:
        return self._result(self._library.KvStore.open(spec, context=self._context))

    def _result(self, future: Any) -> Any:
        if in_bucket(self.location):
            return bucket.result_of(future, self.location)
        return future.result()

    @contextlib.contextmanager
    def _errors(self, verb: str, name: str = "") -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # TensorStore raises nothing else.
            where = f"{name} in {self.location}" if name else self.location
            raise SetupError(f"cannot {verb} {where}: {bucket.cause_of(error)}") from error
