"""CSV and its kin: reads the columns of some files as text."""

from __future__ import annotations

import re
from collections import Counter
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
_TOTAL = "REGEXP_LIKE(LOWER(TRIM(:x)), '^((grand |sub)?totals?|overall|sum|mean|average)([ :]|$)')"
# The first cell of a row in which stray quotes have taken whole lines into one cell.
_JOINED = "cfsql_joined"
_HAS_ROWS = """CASE WHEN CONTAINS(:all, CHR(10)) AND LENGTH(:all) - LENGTH(REPLACE(:all, :mark, ''))
    = :marks * (LENGTH(:all) - LENGTH(REPLACE(:all, CHR(10), '')))
    THEN COALESCE(TRIM(:x), '') END"""
_NO_NUMBER = f"TRY_CAST(REPLACE(:x, ',', '.') AS DOUBLE) IS NULL AND TRIM(:x) NOT IN ({_MISSING})"
_LONGEST_FOOTER = 20


class Delimited(Table):
    """Text files with the same columns. `column_types.settle` gives the opened ones their kinds."""

    def __init__(self, engine: Engine, files: Sequence[TextFile]) -> None:
        require_same_columns({file.name: file.names for file in files})
        super().__init__(engine, files[0].names)
        self.files = files
        self._opened: list[str] = []
        self.staged: list[str] = []
        # By column: how its text is typed; and how many values of each form each file has.
        self.typed: dict[str, Tree] = {}
        self.forms: dict[str, list[Counter[str]]] = {}

    def _position(self, file: TextFile, name: str) -> int:
        return file.names.index(find_name(name, file.names) or name)

    def place(self, name: str, value: str) -> str | None:
        places = (file.place(self._position(file, name), value) for file in self.files)
        return next(filter(None, places), None)

    def _cleaned(self, file: TextFile, path: Path, marks_faults: bool = False) -> exp.Select:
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
        if marks_faults:
            marks = {
                "mark": exp.convert(file.layout.delimiter),
                "marks": exp.convert(max(len(fields) - 1, 2)),
            }
            whole = exp.Concat(expressions=fields, coalesce=True)
            columns.append(fill(_HAS_ROWS, all=whole, x=fields[0], **marks).as_(_JOINED))
            columns.append(_odd(file, fields).as_(_ODD))
        return exp.select(*columns).from_(exp.Table(this=reader)).where(_is_filled(fields))

    def open(self, names: Collection[str]) -> None:
        if self.staged and set(names) <= set(self._opened):
            return
        before, staged = self._opened, []
        self._opened = list(dict.fromkeys([*before, *names])) or self.names[:1]
        try:
            for file in self.files:
                staged.append(self._stage(file))
                if not self.staged:
                    self._refuse_faults(file, staged[-1])
            self.staged, staged = staged, self.staged
        except BaseException:
            self._opened = before
            raise
        finally:
            for table in staged:
                self.engine.drop(table)

    def _stage(self, file: TextFile) -> str:
        with file.as_plain() as path:
            query = self._cleaned(file, path, marks_faults=not self.staged)
            try:
                return self.engine.materialise("text", query.sql("duckdb"))
            except EngineError as error:
                if not file.is_plain:
                    raise _unreadable(file, error) from None
        file.has_odd_lines = True
        return self._stage(file)

    def _refuse_faults(self, file: TextFile, table: str) -> None:
        """A footer is some odd rows, all of which are near the end."""
        first = f"MIN(CASE WHEN {_ODD} IS NOT NULL THEN rowid END)"
        columns = [
            f"COUNT({_ODD})",
            f"MAX(rowid) - {first}",
            f"ARG_MIN({_ODD}, rowid)",
            "COUNT(*)",
            f"MIN({_JOINED})",
        ]
        query = exp.select(*columns, dialect="duckdb").from_(table).sql("duckdb")
        ((odd, after, cell, rows, joined),) = self.engine.query(query)
        if joined is not None:
            raise DataError(
                "A stray quote joins several rows into one, up to "
                f"{file.place(0, joined) or file.name}. "
                "Remove it, or double it inside a quoted cell."
            )
        if odd and after < min(_LONGEST_FOOTER, rows / 2):
            place = file.place(_first_column(file), cell, is_last=True) or f"the end of {file.name}"
            raise DataError(
                f"There seems to be a footer, such as a total or a remark, on {place}. Remove it "
                "or, if it is a person, move it above the last row."
            )

    def as_text(self) -> Tree:
        columns = [column(self.physical[name]) for name in self._opened]
        return _together([exp.select(*columns).from_(table) for table in self.staged])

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
        has_digits = all(re.search(r"\d", cell) for cell in cells) and not any(
            " " in cell for cell in cells
        )
        tests.append("COALESCE(TRIM(:x), '') = ''")
        tests += [f"NOT REGEXP_LIKE(TRIM(:x), '^[^ ]*[0-9][^ ]*$') AND {_NO_NUMBER}"] * has_digits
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
