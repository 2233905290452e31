"""CSV and its kin: reads the columns of some files as text."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from sqlglot import exp

from cfsql.builder.algebra import Tree
from cfsql.data.expressions import column, fill, find_name
from cfsql.data.tables import Table, file_argument, require_same_columns
from cfsql.data.text_file import TextFile
from cfsql.engines.base import Engine
from cfsql.errors import DataError, EngineError

_MISSING = "'', '.', 'NA', 'N/A', 'n/a', '#N/A', 'NaN', 'nan', 'NULL', 'null'"
_CLEANED = f"CASE WHEN TRIM(:x) NOT IN ({_MISSING}) THEN NFC_NORMALIZE(TRIM(:x)) END"
# The first cell of a row that may be a footer, as it is a total or a remark, or as it is no number.
_ODD = "cfsql_odd"
_TOTAL = "REGEXP_LIKE(LOWER(TRIM(:x)), '^((grand |sub)?totals?|sum|mean|average|median):?$')"
_NO_NUMBER = f"TRY_CAST(REPLACE(:x, ',', '.') AS DOUBLE) IS NULL AND TRIM(:x) NOT IN ({_MISSING})"
_LONGEST_FOOTER = 20


class Delimited(Table):
    """Text files with the same columns. `column_types.settle` gives the opened ones their kinds."""

    def __init__(self, engine: Engine, files: Sequence[TextFile]) -> None:
        require_same_columns({file.name: file.names for file in files})
        super().__init__(engine, files[0].names)
        self.files = files
        self._opened: list[str] = []
        self._staged: list[str] = []
        self.typed: dict[str, Tree] = {}

    def _position(self, file: TextFile, name: str) -> int:
        return file.names.index(find_name(name, file.names) or name)

    def place(self, name: str, value: str) -> str | None:
        places = (file.place(self._position(file, name), value) for file in self.files)
        return next(filter(None, places), None)

    def _cleaned(self, file: TextFile, path: Path, marks_footers: bool = False) -> exp.Select:
        """The opened columns, trimmed, with NULL for the usual marks of a missing value."""
        names = [f"field_{position}" for position in range(len(file.names))]
        options = {
            "columns": dict.fromkeys(names, "VARCHAR"),
            "delim": file.layout.delimiter,
            "skip": file.layout.skip,
            "quote": '"',
            "escape": '"',
            "header": False,
            "auto_detect": False,
            "hive_partitioning": False,
        }
        arguments = [exp.EQ(this=exp.var(k), expression=_option(v)) for k, v in options.items()]
        reader = exp.Anonymous(this="read_csv", expressions=[file_argument(path), *arguments])
        fields = [exp.column(name) for name in names]
        columns = [
            fill(_CLEANED, x=fields[self._position(file, n)]).as_(column(self.physical[n]).this)
            for n in self._opened
        ]
        if marks_footers:
            columns.append(_odd(file, fields).as_(_ODD))
        return exp.select(*columns).from_(exp.Table(this=reader)).where(_is_filled(fields))

    def open(self, names: Collection[str]) -> None:
        if self._staged and set(names) <= set(self._opened):
            return
        before, staged = self._opened, []
        self._opened = list(dict.fromkeys([*before, *names])) or self.names[:1]
        try:
            for file in self.files:
                staged.append(self._stage(file))
                if not self._staged:
                    self._refuse_footer(file, staged[-1])
            self._staged, staged = staged, self._staged
        except BaseException:
            self._opened = before
            raise
        finally:
            for table in staged:
                self.engine.drop(table)

    def _stage(self, file: TextFile) -> str:
        with file.as_plain() as path:
            query = self._cleaned(file, path, marks_footers=not self._staged)
            try:
                return self.engine.materialise("text", query.sql("duckdb"))
            except EngineError as error:
                if not file.is_plain:
                    raise _unreadable(file, error) from None
        file.has_odd_lines = True
        return self._stage(file)

    def _refuse_footer(self, file: TextFile, table: str) -> None:
        """A few odd rows, of which none comes before an ordinary one."""
        first = f"MIN(CASE WHEN {_ODD} IS NOT NULL THEN rowid END)"
        columns = [f"COUNT({_ODD})", f"MAX(rowid) - {first}", f"ARG_MIN({_ODD}, rowid)", "COUNT(*)"]
        query = exp.select(*columns, dialect="duckdb").from_(table).sql("duckdb")
        ((odd, after, cell, rows),) = self.engine.query(query)
        if 0 < odd <= min(_LONGEST_FOOTER, rows / 2) and odd == after + 1:
            place = file.place(_first_column(file), cell, is_last=True) or f"the end of {file.name}"
            raise DataError(
                f"There seems to be a footer, such as a total or a remark, on {place}. Remove it "
                "or, if it is a person, move it above the last row."
            )

    def as_text(self) -> Tree:
        columns = [column(self.physical[name]) for name in self._opened]
        return _together([exp.select(*columns).from_(table) for table in self._staged])

    def _as_typed(self, source: Tree) -> Tree:
        columns = [
            exp.alias_(t, self.physical[name], quoted=True) for name, t in self.typed.items()
        ]
        return exp.select(*columns or [exp.Star()]).from_(source).subquery("typed")

    def relation(self) -> Tree:
        return self._as_typed(self.as_text())

    def script_relation(self, dialect: str) -> Tree | None:
        if dialect != "duckdb" or not all(file.is_plain for file in self.files):
            return None
        return self._as_typed(_together([self._cleaned(file, file.path) for file in self.files]))


def _together(selects: Sequence[exp.Select]) -> Tree:
    return (exp.union(*selects, distinct=False) if selects[1:] else selects[0]).subquery("file")


def _is_filled(fields: Sequence[Tree]) -> Tree:
    return fill("TRIM(:x) <> ''", x=exp.Concat(expressions=fields, coalesce=True))


def _first_column(file: TextFile) -> int:
    return next((at for at, name in enumerate(file.names) if name), 0)


def _odd(file: TextFile, fields: Sequence[Tree]) -> Tree:
    at = _first_column(file)
    cells = [row[at].strip() for row in file.layout.rows[:-1] if row[at:]]
    tests = [_TOTAL]
    if sum(bool(re.fullmatch(r"[-+\d.,]+", cell)) for cell in cells) > len(cells) / 2:
        tests.append(_NO_NUMBER)
    if all(cells) and len(set(cells)) == len(cells):  # an id, which a row of sums lacks
        tests.append("COALESCE(TRIM(:x), '') = ''")
    if fields[at + 2 :]:
        tests.append(f"NOT :rest AND {_NO_NUMBER}")
    template = f"CASE WHEN ({') OR ('.join(tests)}) THEN COALESCE(TRIM(:x), '') END"
    return fill(template, x=fields[at], rest=_is_filled(fields[at + 1 :] or fields))


def _unreadable(file: TextFile, error: EngineError) -> DataError:
    with file.text() as text:
        while text.read(2**20):  # raises if the cause is the encoding
            pass
    if "state machine" in str(error):
        return DataError(f"{file.name} has a stray quote. Save it again.")
    if line := re.search(r"Line: (\d+)", str(error)):
        return DataError(
            f"Line {line[1]} of {file.name} does not have the header's {len(file.names)} fields. "
            "Mend or remove it; a footer must go too."
        )
    return DataError(f"{file.name} cannot be read as a table. {error}")


def _option(value: object) -> Tree:
    if isinstance(value, dict):
        pairs = [
            exp.PropertyEQ(this=exp.to_identifier(k), expression=_option(v))
            for k, v in value.items()
        ]
        return exp.Struct(expressions=pairs)
    return exp.convert(value)
