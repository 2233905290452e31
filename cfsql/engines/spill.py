"""Arrays and tables in files, for data that is larger than the memory limit."""

from __future__ import annotations

import atexit
import os
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from cfsql.engines.arrays import Vector
from cfsql.errors import EngineError

if TYPE_CHECKING:
    import pyarrow as pa


@cache
def _private_folder(process: int) -> str:
    """A folder that only this user can read, for as long as the process lasts."""
    folder = tempfile.mkdtemp(prefix="cfsql-")
    atexit.register(lambda: shutil.rmtree(folder, True) if os.getpid() == process else None)
    return folder


def private_path() -> str:
    return os.path.join(_private_folder(os.getpid()), secrets.token_hex(8))


def _remove(path: str, process: int) -> None:
    if os.getpid() == process:
        with suppress(OSError):
            os.remove(path)


class Spill:
    """The files of one study. Each goes with the object that it holds, or else at `close`."""

    def __init__(self) -> None:
        self._folder = private_path()

    @contextmanager
    def file_of(self, owner: object) -> Iterator[str]:
        """A path, to be written within the block."""
        path = os.path.join(self._folder, secrets.token_hex(8))
        weakref.finalize(owner, _remove, path, os.getpid())
        try:
            os.makedirs(self._folder, 0o700, exist_ok=True)
            yield path
        except OSError as error:
            raise EngineError(
                f"The data pass the memory limit, and cannot spill to {self._folder}: {error}. "
                "Free some disk, set TMPDIR to another folder, or raise `memory_limit`."
            ) from None

    def array(self, values: Vector) -> Stored:
        return SpilledArray(values, self) if len(values) else values

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


class SpilledArray:
    def __init__(self, values: Vector, spill: Spill) -> None:
        self._dtype, self._length = values.dtype, len(values)
        with spill.file_of(self) as self._path:
            values.tofile(self._path)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, rows: Any) -> Vector:
        if not isinstance(rows, slice):
            taken: Vector = self[:][rows]
            return taken
        start, end, _ = rows.indices(self._length)
        return np.fromfile(
            self._path, self._dtype, end - start, offset=start * self._dtype.itemsize
        )


# `stored[:]` is the array.
Stored = Vector | SpilledArray


class SpilledTable:
    """Arrow batches, a file for each. DuckDB reads it through the stream protocol."""

    def __init__(self, reader: pa.RecordBatchReader, spill: Spill) -> None:
        import pyarrow as pa

        self.schema: pa.Schema = reader.schema
        self.lengths: list[int] = []
        self._paths: list[str] = []
        for batch in filter(len, reader):
            with spill.file_of(self) as path, pa.ipc.new_file(path, self.schema) as file:
                file.write_batch(batch)
            self.lengths.append(len(batch))
            self._paths.append(path)

    def __getitem__(self, at: int) -> pa.RecordBatch:
        """Its file is mapped only for as long as something reads the batch."""
        import pyarrow as pa

        with pa.memory_map(self._paths[at]) as file:
            return pa.ipc.open_file(file).get_batch(0)

    def __arrow_c_schema__(self) -> object:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        import pyarrow as pa

        batches = map(self.__getitem__, range(len(self._paths)))
        reader = pa.RecordBatchReader.from_batches(self.schema, batches)
        return reader.__arrow_c_stream__(requested_schema)
