"""One file of rows of text: where its table is, and which line has a value."""

from __future__ import annotations

import csv
import io
import tempfile
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from operator import itemgetter
from pathlib import Path
from statistics import StatisticsError, mode
from typing import NamedTuple, TextIO

from cfsql.errors import DataError, SpecificationError

_LINES_SAMPLED, _BYTES_SAMPLED = 100, 2**25
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


def encoding_of(start: bytes) -> str:
    import chardet

    return (
        chardet.detect(start, max_bytes=_BYTES_SAMPLED, include_encodings=_ENCODINGS)["encoding"]
        or "utf-8"
    )


class Layout(NamedTuple):
    delimiter: str
    # The lines up to the first row of data.
    skip: int
    header: list[str]
    # Some of the first rows.
    rows: list[list[str]]


class TextFile:
    # The one that gives the most regular rows wins. Commas lose a tie, as they may be decimals.
    delimiters = "\t;|,"
    line = "line"
    # Whether it may mix kinds of line ending, or have lines of spaces.
    has_odd_lines = False

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self.name = path, path.name
        self.encoding = encoding or self._encoding()
        with self.text() as file:
            self.layout = self._layout(list(islice(file, _LINES_SAMPLED)))
        self.names = [unicodedata.normalize("NFC", name.strip()) for name in self.layout.header]

    @contextmanager
    def _bytes(self) -> Iterator[io.BufferedReader]:
        import pyarrow as pa

        try:
            with pa.input_stream(str(self.path)) as stream:
                yield stream
        except OSError as error:
            raise DataError(f"{self.name} cannot be read: {error}") from None

    def _encoding(self) -> str:
        with self._bytes() as stream:
            return encoding_of(stream.read(_BYTES_SAMPLED))

    @property
    def is_utf8(self) -> bool:
        return self.encoding.lower() in _ENCODINGS[:2]

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        try:
            with self._bytes() as stream:
                yield io.TextIOWrapper(stream, "utf-8-sig" if self.is_utf8 else self.encoding)
        except UnicodeError:
            raise self._not_text() from None
        except LookupError:
            raise SpecificationError(f"`encoding` cannot be {self.encoding!r}.") from None

    def _not_text(self) -> DataError:
        return DataError(
            f"{self.name} is not {self.encoding} text. Name its encoding, as in "
            "`cfsql.Source(path, encoding='cp1252')`."
        )

    @property
    def is_plain(self) -> bool:
        """Whether DuckDB can read it as it is."""
        return self.is_utf8 and not self.has_odd_lines

    @contextmanager
    def as_plain(self) -> Iterator[Path]:
        """The file itself, or a private copy that lasts for the block."""
        if self.is_plain:
            yield self.path
            return
        with tempfile.TemporaryDirectory(prefix="cfsql-") as folder:
            path = Path(folder, "utf8.csv")
            with self.text() as file, path.open("w", encoding="utf-8") as copy:
                copy.writelines("\n" if line.isspace() else line for line in file)
            yield path

    def _layout(self, lines: list[str]) -> Layout:
        if any("\0" in line for line in lines):
            raise self._not_text()
        layouts = []
        for delimiter in self.delimiters:
            reader = csv.reader(lines, delimiter=delimiter)
            with suppress(csv.Error, StatisticsError):
                rows = [(row, reader.line_num) for row in reader if "".join(row).strip()]
                width = mode(len(row) for row, _ in reversed(rows))
                regular = sum(len(row) == width for row, _ in rows) if width > 1 else 0
                # A title above the header fills few cells. A sheet may have empty margins.
                used = len({at for row, _ in rows for at, cell in enumerate(row) if cell.strip()})
                full = (r for r in rows if _filled(r[0]) > min(width, used) / 2)
                header, skip = next(full, rows[0])
                data = [row for row, line in rows if line > skip]
                if data and len(header) + 1 == width == len(data[0]):  # R's row names have no name
                    header = ["", *header] if any(row[-1] for row in data) else [*header, ""]
                layouts.append((regular, Layout(delimiter, skip, header, data)))
        if not layouts:
            raise DataError(f"{self.name} holds no table.")
        return max(layouts, key=itemgetter(0))[1]

    def place(self, column: int, value: str, is_last: bool = False) -> str | None:
        """Where a column first has a value, or last has it."""
        found = None
        with self.text() as file, suppress(csv.Error):
            reader = csv.reader(file, delimiter=self.layout.delimiter)
            for row in (row for row in reader if reader.line_num > self.layout.skip):
                if (
                    _filled(row)
                    and row[column:]
                    and unicodedata.normalize("NFC", row[column].strip()) == value
                ):
                    found = f"{self.line} {reader.line_num} of {self.name}"
                    if not is_last:
                        break
        return found


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
