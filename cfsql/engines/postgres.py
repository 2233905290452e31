"""PostgreSQL. A study's relations are temporary tables, so they end with its connection."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

import psycopg
import pyarrow as pa
from pyarrow import csv
from sqlglot import exp

from cfsql.builder import text
from cfsql.engines.base import Engine, Kind, Row
from cfsql.errors import EngineError, SpecificationError

# By type id: bigint, smallint, integer and real. Other types go by their category.
_KINDS: dict[int, Kind] = {20: "integer", 21: "integer", 23: "integer", 700: "single"}
_CATEGORIES: dict[str, Kind] = {"N": "number", "B": "boolean", "S": "text", "E": "text"}
_ARROW_TYPES = {
    "integer": pa.int64(),
    "number": pa.float64(),
    "single": pa.float32(),
    "boolean": pa.bool_(),
}
_SETTINGS = {
    "jit": "off",  # compiling a query of hundreds of sums takes longer than running it
    "standard_conforming_strings": "on",
    "extra_float_digits": "3",
}


def _passwords(uri: str) -> list[str]:
    """The password in each form that a message might quote."""
    found = re.findall(r"[?&]password=([^&]+)", uri)
    if given := re.match(r"\w+://[^:/@]*:(.*)@", uri.partition("?password=")[0], re.DOTALL):
        if re.search(r"[@/]", given[1]):
            raise SpecificationError(
                "The password in `con` has an @ or a /. Write those as %40 and %2F."
            )
        found.append(given[1])
    return [form for password in found if password for form in (password, unquote(password))]


class Postgres(Engine):
    dialect = "postgres"
    rows_for_pilot = 100_000

    def __init__(self, uri: str) -> None:
        super().__init__()
        self._passwords = _passwords(uri)
        try:
            self._connection = psycopg.connect(
                uri, autocommit=True, prepare_threshold=None, client_encoding="utf8"
            )
        except psycopg.Error as error:
            raise self._error(f"Cannot connect to PostgreSQL: {error}") from None
        self.query("; ".join(f"SET {name} = {value}" for name, value in _SETTINGS.items()))
        self.query("SELECT setseed(0)")  # so that a fit takes the same steps each time
        types = "SELECT oid, typcategory::text FROM pg_type WHERE typcategory NOT IN ('A', 'C')"
        self._categories: dict[int, str] = dict(self.query(types))

    def _error(self, message: str) -> EngineError:
        for password in self._passwords:
            message = message.replace(password, "***")
        return EngineError(" ".join(message.split()))

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            if self._connection.closed:
                raise EngineError(
                    "The connection to PostgreSQL was lost, and this study's temporary tables "
                    "went with it. Open a new study."
                ) from None
            # The details of an error may quote a patient's row.
            raise self._error(f"PostgreSQL: {error.diag.message_primary or error}.") from None

    def query(self, sql: str) -> list[Row]:
        with self._translated():
            cursor = self._connection.execute(sql.encode())
            return cursor.fetchall() if cursor.description else []

    def kinds(self, sql: str) -> list[tuple[str, Kind]]:
        with self._translated():
            cursor = self._connection.execute(text.aggregate(sql, ["*"], limit=0).encode())
        return [(column.name, self._kind(column.type_code)) for column in cursor.description or []]

    def _kind(self, type_id: int) -> Kind:
        return _KINDS.get(type_id) or _CATEGORIES.get(self._categories.get(type_id, ""), "other")

    def require_temporary_tables(self) -> None:
        ((may_create, is_read_only),) = self.query(
            "SELECT has_database_privilege(current_database(), 'TEMP'), "
            "current_setting('transaction_read_only') = 'on'"
        )
        if is_read_only or not may_create:
            cause = (
                "This connection is read-only" if is_read_only else "This role lacks TEMP rights"
            )
            raise EngineError(
                f"{cause}, so cfsql cannot keep its temporary tables in PostgreSQL. Ask for `GRANT "
                "TEMP ON DATABASE`, or pass `stream=True` to copy the needed columns of every row "
                "into DuckDB on this machine."
            )

    def _materialise(self, name: str, sql: str) -> None:
        self.query(f"CREATE TEMP TABLE {name} AS {sql}")

    def _load(self, name: str, frame: pa.Table) -> None:
        columns = [f"{_quoted(field.name)} {_column_type(field.type)}" for field in frame.schema]
        self.query(f"CREATE TEMP TABLE {name} ({', '.join(columns)})")
        command = f"COPY {name} FROM STDIN (FORMAT csv)".encode()
        with self._translated(), self._connection.cursor().copy(command) as copy:
            for batch in frame.to_batches(65_536):
                buffer = io.BytesIO()
                csv.write_csv(batch, buffer, csv.WriteOptions(include_header=False))
                copy.write(buffer.getbuffer())

    def arrow(self, sql: str) -> pa.Table:
        kinds = self.kinds(sql)
        buffer = io.BytesIO()
        command = f"COPY ({sql}) TO STDOUT (FORMAT csv, HEADER)".encode()
        with self._translated(), self._connection.cursor().copy(command) as copy:
            for block in copy:
                buffer.write(block)
        options = csv.ConvertOptions(
            column_types={name: _ARROW_TYPES.get(kind, pa.string()) for name, kind in kinds},
            null_values=[""],
            true_values=["t"],
            false_values=["f"],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        )
        layout = csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False)
        return csv.read_csv(pa.BufferReader(buffer.getbuffer()), None, layout, options)

    def _drop(self, name: str) -> None:
        if not self._connection.closed:
            self.query(f"DROP TABLE IF EXISTS {name}")

    def close(self) -> None:
        self._connection.close()


def _quoted(name: str) -> str:
    return exp.to_identifier(name, quoted=True).sql("postgres")


def _column_type(kind: pa.DataType) -> str:
    tests = {
        "BIGINT": pa.types.is_integer,
        "REAL": pa.types.is_float32,
        "DOUBLE PRECISION": pa.types.is_floating,
        "BOOLEAN": pa.types.is_boolean,
        "DATE": pa.types.is_date,
        "TIMESTAMP": pa.types.is_timestamp,
    }
    return next((name for name, holds in tests.items() if holds(kind)), "TEXT")
