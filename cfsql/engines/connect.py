"""Chooses the engine for a study's `con=`."""

import os
from pathlib import Path

import duckdb

from cfsql.engines.base import Engine
from cfsql.engines.duck import DuckDB
from cfsql.errors import SpecificationError


def is_uri(con: object) -> bool:
    return isinstance(con, str) and con.startswith(("postgresql://", "postgres://"))


class Connections:
    """The engines of one study.

    Attributes:
        engine: Runs the analysis.
        database: Holds the tables that the study names, if it has a `con`.
        reader: Reads files and frames.
    """

    def __init__(self, con: object, memory_limit: str | None, stream: bool) -> None:
        if stream and not is_uri(con):
            raise SpecificationError("`stream` copies rows out of PostgreSQL, and needs its `con`.")
        is_ours = con is None or stream or (isinstance(con, str | os.PathLike) and not is_uri(con))
        if memory_limit is not None and not is_ours:
            raise SpecificationError(
                "`memory_limit` is for a DuckDB that cfsql opens. Set the limit on your connection."
            )
        self.database = None
        if con is not None:
            self.database = (
                _postgres(str(con), stream) if is_uri(con) else _other(con, memory_limit)
            )
        if isinstance(self.database, DuckDB):
            self.reader = self.database
        else:
            self.reader = DuckDB(None, memory_limit)
        self.engine: Engine = self.reader if stream or self.database is None else self.database

    def close(self) -> None:
        try:
            if self.database is not None and self.database is not self.reader:
                self.database.close()
        finally:
            self.reader.close()


def _postgres(uri: str, stream: bool) -> Engine:
    try:
        from cfsql.engines.postgres import Postgres
    except ImportError:
        raise SpecificationError("PostgreSQL needs cfsql's `postgres` extra. Install it.") from None
    engine = Postgres(uri)
    try:
        if not stream:
            engine.require_temporary_tables()
    except BaseException:
        engine.close()
        raise
    return engine


def _other(con: object, memory_limit: str | None) -> Engine:
    if isinstance(con, duckdb.DuckDBPyConnection):
        return DuckDB(con)
    if isinstance(con, str | os.PathLike) and os.path.isfile(con):
        return DuckDB(str(Path(con).absolute()), memory_limit)
    if type(con).__name__ == "SparkSession":
        from cfsql.engines.spark import Spark

        return Spark(con)  # type: ignore[arg-type]
    # The text is not repeated, as it may hold a password.
    given = (
        "This text is neither"
        if isinstance(con, str | os.PathLike)
        else f"This is a {type(con).__name__}"
    )
    raise SpecificationError(
        "`con` must be a DuckDB connection, a SparkSession, the path of an existing DuckDB file or "
        f"a postgresql:// URI. {given}."
    )
