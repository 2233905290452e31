"""Arrays and tables in files, for data that is larger than the memory limit.

The files have no names, so nobody else can open them, and they go however the process ends.
"""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cfsql.engines.arrays import Vector
from cfsql.errors import EngineError

if TYPE_CHECKING:
    import pyarrow as pa

# A file takes extents up to about this size, and is freed when the last of them is.
_FILE_BYTES = 2**29
_ALIGNMENT = 64


class _File:
    def __init__(self) -> None:
        self.handle, self.size = tempfile.TemporaryFile(prefix="cfsql-"), 0  # noqa: SIM115
        weakref.finalize(self, self.handle.close)


class Extent(NamedTuple):
    file: _File
    start: int
    end: int

    def mapped(self) -> memoryview:
        """It is in the process's memory only for as long as something reads it."""
        before = self.start % mmap.ALLOCATIONGRANULARITY
        size, offset = self.end - self.start + before, self.start - before
        pages = mmap.mmap(self.file.handle.fileno(), size, access=mmap.ACCESS_READ, offset=offset)
        return memoryview(pages)[before:]


class Spill:
    """The files of one study."""

    def __init__(self) -> None:
        self._lock, self._process = Lock(), os.getpid()
        self._files: weakref.WeakSet[_File] = weakref.WeakSet()
        self._last: _File | None = None

    def write(self, data: memoryview) -> Extent:
        try:
            with self._lock:
                # A forked process shares its parent's files, and so must not add to them.
                if not self._last or self._last.size > _FILE_BYTES or self._process != os.getpid():
                    self._last, self._process = _File(), os.getpid()
                    self._files.add(self._last)
                file, start = self._last, self._last.size
                file.handle.seek(start)
                file.handle.write(data)
                file.handle.flush()
                file.size += data.nbytes + -data.nbytes % _ALIGNMENT
        except OSError as error:
            raise EngineError(
                f"The data pass the memory limit, and cannot spill to {tempfile.gettempdir()}: "
                f"{error.strerror}. Free some disk, start again with TMPDIR set to another folder, "
                "or raise `memory_limit`."
            ) from None
        return Extent(file, start, start + data.nbytes)

    def array(self, values: Vector) -> Stored:
        return SpilledArray(values, self) if len(values) else values

    def close(self) -> None:
        for file in self._files:
            file.handle.close()


class SpilledArray:
    def __init__(self, values: Vector, spill: Spill) -> None:
        self._dtype, self._length = values.dtype, len(values)
        self._extent = spill.write(np.ascontiguousarray(values).data)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, rows: Any) -> Vector:
        values: Vector = np.frombuffer(self._extent.mapped(), self._dtype)[rows]
        return values.copy() if isinstance(rows, slice) else values


# `stored[:]` is the array.
Stored = Vector | SpilledArray


class SpilledTable:
    """Arrow batches. DuckDB reads it through the stream protocol."""

    def __init__(self, reader: pa.RecordBatchReader, spill: Spill) -> None:
        import pyarrow as pa

        self.schema: pa.Schema = reader.schema
        self.lengths: list[int] = []
        self._extents: list[Extent] = []
        for batch in filter(len, reader):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, self.schema) as stream:
                stream.write_batch(batch)
            self._extents.append(spill.write(memoryview(sink.getvalue())))
            self.lengths.append(len(batch))

    def __getitem__(self, at: int) -> pa.RecordBatch:
        import pyarrow as pa

        return pa.ipc.open_stream(pa.py_buffer(self._extents[at].mapped())).read_next_batch()

    def __arrow_c_schema__(self) -> object:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        import pyarrow as pa

        batches = map(self.__getitem__, range(len(self._extents)))
        reader = pa.RecordBatchReader.from_batches(self.schema, batches)
        return reader.__arrow_c_stream__(requested_schema)
