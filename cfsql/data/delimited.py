"""CSV and its kin: finds the table in a text file, and reads its columns as text."""

from __future__ import annotations

import csv
import io
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from operator import itemgetter
from pathlib import Path
from statistics import StatisticsError, mode
from typing import TextIO

from sqlglot import exp

from cfsql.builder.algebra import Tree
from cfsql.data.expressions import fill
from cfsql.data.tables import Table, file_argument
from cfsql.engines.base import Engine
from cfsql.errors import DataError, EngineError, SpecificationError

# The one that gives the most regular rows wins. Commas lose a tie, as they may be decimals.
_DELIMITERS = "\t;|,"
_LINES_SAMPLED = 100
_MISSING = "'', '.', 'NA', 'N/A', 'n/a', '#N/A', 'NaN', 'nan', 'NULL', 'null'"
_CLEANED = f"CASE WHEN TRIM(:x) NOT IN ({_MISSING}) THEN TRIM(:x) END"


class Delimited(Table):
    """A text file. `column_types.settle` gives its opened columns their kinds."""

    def __init__(self, engine: Engine, path: Path, encoding: str | None) -> None:
        self.path = path
        self._encoding = encoding
        with self._text() as file:
            lines = list(islice(file, _LINES_SAMPLED))
        self._delimiter, self._skip, header = self._layout(lines)
        super().__init__(engine, [name.strip() for name in header])
        self._fields = [f"field_{position}" for position in range(len(header))]
        self._opened: list[str] = []
        self._staged: str | None = None
        self.typed: dict[str, Tree] = {}
        self.doubts: dict[str, str] = {}

    @contextmanager
    def _text(self) -> Iterator[TextIO]:
        import pyarrow as pa

        try:
            with pa.input_stream(str(self.path)) as stream:
                yield io.TextIOWrapper(stream, encoding=self._encoding or "utf-8-sig")
        except UnicodeError:
            raise self._not_text() from None
        except LookupError:
            raise SpecificationError(f"`encoding` cannot be {self._encoding!r}.") from None
        except OSError as error:
            raise DataError(f"{self.path.name} cannot be read: {error}") from None

    def _not_text(self) -> DataError:
        return DataError(
            f"{self.path.name} is not {self._encoding or 'UTF-8'} text. Name its encoding, as in "
            "`cfsql.Source(path, encoding='cp1252')` or `encoding='utf-16'`."
        )

    def _layout(self, lines: list[str]) -> tuple[str, int, list[str]]:
        """The delimiter, the number of lines up to the first row of data, and the header."""
        if any("\0" in line for line in lines):
            raise self._not_text()
        layouts = []
        for delimiter in _DELIMITERS:
            reader = csv.reader(lines, delimiter=delimiter)
            with suppress(csv.Error, StatisticsError):
                rows = [(row, reader.line_num) for row in reader if "".join(row).strip()]
                width = mode(len(row) for row, _ in reversed(rows))
                regular = sum(len(row) == width for row, _ in rows) if width > 1 else 0
                # A title above the header fills few cells.
                full = (r for r in rows if sum(bool(cell.strip()) for cell in r[0]) > width / 2)
                header, line = next(full, rows[0])
                layouts.append((regular, (delimiter, line, header)))
        if not layouts:
            raise DataError(f"{self.path.name} holds no table.")
        return max(layouts, key=itemgetter(0))[1]

    def _cleaned(self, path: Path, encoding: str | None) -> exp.Select:
        """The opened columns, trimmed, with NULL for the usual marks of a missing value."""
        options = {
            "columns": dict.fromkeys(self._fields, "VARCHAR"),
            "delim": self._delimiter,
            "skip": self._skip,
            "quote": '"',
            "escape": '"',
            "header": False,
            "auto_detect": False,
            "hive_partitioning": False,
        } | ({"encoding": encoding} if encoding else {})
        arguments = [exp.EQ(this=exp.var(k), expression=_option(v)) for k, v in options.items()]
        reader = exp.Anonymous(this="read_csv", expressions=[file_argument(path), *arguments])
        fields = [exp.column(name) for name in self._fields]
        columns = [
            exp.alias_(fill(_CLEANED, x=fields[self.names.index(n)]), self.physical[n], quoted=True)
            for n in self._opened
        ]
        filled = fill("TRIM(:x) <> ''", x=exp.Concat(expressions=fields, coalesce=True))
        return exp.select(*columns).from_(exp.Table(this=reader)).where(filled)

    def open(self, names: Collection[str]) -> None:
        if self._staged and set(names) <= set(self._opened):
            return
        before = self._opened
        self._opened = list(dict.fromkeys([*before, *names])) or self.names[:1]
        try:
            staged = self._stage()
        except BaseException:
            self._opened = before
            raise
        if self._staged:
            self.engine.drop(self._staged)
        self._staged = staged

    def _stage(self) -> str:
        with tempfile.TemporaryDirectory(prefix="cfsql-") as folder:
            path = self.path
            if self._encoding:
                path = Path(folder, "utf8.csv")
                with self._text() as file, path.open("w", encoding="utf-8") as copy:
                    shutil.copyfileobj(file, copy)
            try:
                return self.engine.materialise("text", self._cleaned(path, None).sql("duckdb"))
            except EngineError as error:
                raise self._unreadable(error) from None

    def _unreadable(self, error: EngineError) -> DataError:
        with self._text() as file:
            while file.read(2**20):  # raises if the cause is the encoding
                pass
        if "state machine" in str(error):
            return DataError(
                f"{self.path.name} mixes kinds of line ending, or has a stray quote. Save it again."
            )
        if line := re.search(r"Line: (\d+)", str(error)):
            return DataError(
                f"Line {line[1]} of {self.path.name} does not have the header's "
                f"{len(self.names)} fields. Mend or remove it; a footer must go too."
            )
        return DataError(f"{self.path.name} cannot be read as a table. {error}")

    def require_clear(self, name: str) -> None:
        if name in self.doubts:
            raise DataError(self.doubts[name])

    def as_text(self) -> Tree:
        assert self._staged
        return exp.table_(self._staged)

    def _as_typed(self, source: Tree) -> Tree:
        columns = [
            exp.alias_(t, self.physical[name], quoted=True) for name, t in self.typed.items()
        ]
        return exp.select(*columns or [exp.Star()]).from_(source).subquery("typed")

    def relation(self) -> Tree:
        return self._as_typed(self.as_text())

    def script_relation(self, dialect: str) -> Tree | None:
        file = self._cleaned(self.path, self._encoding).subquery("file")
        return self._as_typed(file) if dialect == "duckdb" else None


def _option(value: object) -> Tree:
    if isinstance(value, dict):
        pairs = [
            exp.PropertyEQ(this=exp.to_identifier(k), expression=_option(v))
            for k, v in value.items()
        ]
        return exp.Struct(expressions=pairs)
    return exp.convert(value)
