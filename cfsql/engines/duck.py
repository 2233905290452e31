"""DuckDB: the default engine, and the reader of files for all the others."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from typing import TYPE_CHECKING

import duckdb
from sqlglot import exp

from cfsql.builder import text
from cfsql.engines import limits
from cfsql.engines.base import Engine, Kind, Row, Undo
from cfsql.engines.spill import Spill, SpilledTable
from cfsql.errors import EngineError, SpecificationError

if TYPE_CHECKING:
    import pyarrow as pa

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(["tinyint", "smallint", "integer", "bigint", "hugeint"], "integer"),
    **dict.fromkeys(["utinyint", "usmallint", "uinteger", "ubigint", "uhugeint"], "integer"),
    **dict.fromkeys(["double", "decimal", "null"], "number"),
    **dict.fromkeys(["varchar", "enum"], "text"),
    "float": "single",
    "boolean": "boolean",
}
# The share of the memory limit that a stack may take and still be held as arrays.
HELD_SHARE = 0.2
BATCH_ROWS = 131_072
# For each database file that open studies limit: their limit, and the settings that each found.
_limited: dict[str, list[tuple[str, dict[str, str]]]] = {}


class _Stream:
    """An Arrow table behind the bare stream protocol, which spares DuckDB from importing pandas."""

    def __init__(self, frame: pa.Table) -> None:
        self._frame = frame

    def __arrow_c_schema__(self) -> object:
        return self._frame.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._frame.__arrow_c_stream__(requested_schema)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except duckdb.InterruptException:
        raise KeyboardInterrupt from None
    except duckdb.Error as error:
        # Later lines quote the statement or, for a file, a patient's row.
        cause = str(error).splitlines()[0]
        remedy = ". Raise `memory_limit`." * ("Out of Memory" in cause)
        raise EngineError(f"DuckDB: {cause}{remedy}") from None


def _quoted(value: str) -> str:
    return exp.Literal.string(value).sql("duckdb")


def _open() -> duckdb.DuckDBPyConnection:
    """DuckDB makes its temporary folder at its first spill, and removes it as it closes."""
    return duckdb.connect(
        config={
            "python_enable_replacements": False,
            "temp_directory": limits.private_path(),
            # Or the memory of a large sort stays with the process.
            "allocator_background_threads": True,
        }
    )


def _open_file(path: str) -> duckdb.DuckDBPyConnection:
    """For writing, as `publish` needs, unless the file or its other readers do not allow that."""
    with _translated():
        try:
            return duckdb.connect(path)
        except duckdb.Error:
            return duckdb.connect(path, read_only=True)


@cache
def _shared_database(process: int) -> duckdb.DuckDBPyConnection:
    """One empty database for each process, as opening one costs more than a small analysis."""
    return _open()


class DuckDB(Engine):
    dialect = "duckdb"

    def __init__(
        self,
        con: duckdb.DuckDBPyConnection | str | None = None,
        memory_limit: str | None = None,
    ) -> None:
        """Borrow a connection, open a file, or else work in memory."""
        super().__init__()
        self._resources = ExitStack()
        self._frames: set[str] = set()
        self.held: dict[str, pa.Table] = {}
        self.spilled: dict[str, SpilledTable] = {}
        self.spare_bytes = 0.0
        self.keeps_order = False
        self._lasts = con is not None
        self.borrowed = isinstance(con, duckdb.DuckDBPyConnection)
        if isinstance(con, duckdb.DuckDBPyConnection):
            self.connection = con
            return
        if con is not None:
            self.connection = _open_file(con)
        elif memory_limit is not None:
            self.connection = _open()
        else:
            self.connection = _shared_database(os.getpid()).cursor()
        self._resources.callback(self.connection.close)
        self.query("SET enable_progress_bar = false")
        if memory_limit is not None:
            try:
                self._limit(memory_limit, con)
            except BaseException:
                self._resources.close()
                raise

    def _setting(self, name: str) -> str:
        return str(self.query(f"SELECT current_setting('{name}')")[0][0])

    def _set(self, settings: Mapping[str, str]) -> None:
        for name, value in settings.items():
            try:
                self.query(f"SET {name} = {_quoted(value)}")
            except EngineError:
                if name != "temp_directory":  # once DuckDB has spilled to a folder, it keeps to it
                    raise

    def _limit(self, memory_limit: str, path: str | None) -> None:
        """A file's connections share its settings. The last to close puts back the first's."""
        settings = limits.settings(memory_limit, int(self._setting("threads")))
        if path is not None:
            others = _limited.setdefault(os.path.realpath(path), [])
            if others and limits.to_bytes(others[0][0]) != limits.to_bytes(memory_limit):
                raise SpecificationError(
                    f"Another study has this database open under `memory_limit={others[0][0]!r}`, "
                    "and a database has one limit. Give the same, or close that study."
                )
            settings["temp_directory"] = limits.private_path()
            before = {name: self._setting(name) for name in settings}
            # DuckDB shows its limit to one decimal, rounded down, and would round that down again.
            before["memory_limit"] = before["memory_limit"].replace(" ", "02 ")
            others.append((memory_limit, before))
            self._resources.callback(lambda: self._set(others.pop()[1]))
        self._set(settings)

    @cached_property
    def spill(self) -> Spill | None:
        """On a user's connection, its own settings say where rows may be written."""
        if self.borrowed:
            return None
        spill = Spill()
        self._resources.callback(spill.close)
        return spill

    def schema_names(self, schema: str) -> tuple[str, str]:
        """Views name no catalog, as a file may be attached under any name."""
        if not self._lasts:
            raise SpecificationError(
                "`publish` needs a database that outlives the study. Give the study a `con`, "
                "without `stream`."
            )
        where = "SELECT current_database(), txid_current()"
        ((catalog, _),) = first = self.query(where)
        if first == self.query(where):  # a second BEGIN would abort the user's own work
            raise SpecificationError("`publish` needs its own transaction. Commit yours first.")
        return ".".join(
            exp.to_identifier(n, quoted=True).sql("duckdb") for n in (catalog, schema)
        ), ""

    def _reading(self, sql: str) -> duckdb.DuckDBPyConnection:
        """DuckDB learns of arrays at the first query that names them, as most never have one."""
        for name, table in (self.held | self.spilled).items():
            if name in sql and name not in self._frames:
                self._load(name, table)
        return self.connection

    @contextmanager
    def transaction(self) -> Iterator[Undo]:
        self._reading(" ".join(self.owned))  # or a rollback would make DuckDB forget them
        with super().transaction() as undo:
            yield undo

    def query(self, sql: str) -> list[Row]:
        with _translated():
            return self._reading(sql).execute(sql).fetchall()

    def kinds(self, sql: str) -> list[tuple[str, Kind]]:
        with _translated():
            return relation_kinds(self._reading(sql).sql(sql))

    def _materialise(self, name: str, sql: str) -> None:
        self.query(f"CREATE TEMP TABLE {name} AS {sql}")

    def _load(self, name: str, frame: pa.Table) -> None:
        with _translated():
            self.connection.register(name, _Stream(frame))
        self._frames.add(name)

    def _drop(self, name: str) -> None:
        is_arrays = self.held.pop(name, self.spilled.pop(name, None)) is not None
        try:
            if name in self._frames:
                self.connection.unregister(name)
            elif not is_arrays:
                self.connection.execute(f"DROP TABLE IF EXISTS {name}")
        except (duckdb.ConnectionException, duckdb.TransactionException):
            pass  # it went with its connection, or will go with the failed transaction

    def close(self) -> None:
        if self.borrowed:
            super().close()
        self.held.clear()
        self.spilled.clear()
        self._resources.close()

    def arrow(self, sql: str) -> pa.Table:
        with _translated():
            return self._reading(sql).sql(sql).to_arrow_table(BATCH_ROWS)

    @contextmanager
    def reader(self, sql: str, rows: int) -> Iterator[pa.RecordBatchReader]:
        """A query's rows, at most so many at a time."""
        import pyarrow as pa

        def batches(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
            try:
                yield from reader
            except OSError as error:  # how Arrow reports a query that fails on a later row
                raise duckdb.Error(str(error)) from None

        with (
            _translated(),
            self._reading(sql).sql(sql).to_arrow_reader(min(rows, BATCH_ROWS)) as reader,
        ):
            yield pa.RecordBatchReader.from_batches(reader.schema, batches(reader))

    def can_hold(self, sql: str, width: int) -> bool:
        """Whether so many columns for a query's rows are small beside the memory limit."""
        settings = [
            f"current_setting('{name}')" for name in ("memory_limit", "preserve_insertion_order")
        ]
        ((rows, limit, self.keeps_order),) = self.query(
            text.aggregate(sql, ["COUNT(*)", *settings])
        )
        self.spare_bytes = HELD_SHARE * limits.to_bytes(limit)
        return bool(rows * width * 8 < self.spare_bytes)

    def hold(self, frame: pa.Table) -> str:
        """As `load`, for a stack, on which NumPy may then work directly."""
        name = self._new_name("stack")
        self.held[name] = frame
        return name

    def hold_in_files(self, reader: pa.RecordBatchReader) -> str:
        """As `hold`, for rows that do not fit in memory."""
        assert self.spill
        table = SpilledTable(reader, self.spill)
        name = self._new_name("stack")
        self.spilled[name] = table
        return name


def relation_kinds(relation: duckdb.DuckDBPyRelation) -> list[tuple[str, Kind]]:
    kinds = [_KINDS.get(found.id, "other") for found in relation.types]
    return list(zip(relation.columns, kinds, strict=True))
