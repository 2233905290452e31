"""Chooses the engine for a study's `con=`."""

import os
from pathlib import Path

import duckdb

from cfsql.engines.base import Engine
from cfsql.engines.duck import DuckDB
from cfsql.errors import SpecificationError


def connect(con: object, memory_limit: str | None) -> Engine:
    if con is None:
        return DuckDB(None, memory_limit)
    if isinstance(con, str | os.PathLike):
        if not Path(con).is_file():
            raise SpecificationError(f"`con` names no DuckDB file: {os.fspath(con)!r}.")
        return DuckDB(os.fspath(con), memory_limit)
    if memory_limit is not None:
        raise SpecificationError(
            "`memory_limit` would change the settings of your connection. Set the limit there."
        )
    if isinstance(con, duckdb.DuckDBPyConnection):
        return DuckDB(con)
    raise SpecificationError(
        f"`con` must be a DuckDB connection or file, and not a {type(con).__name__}."
    )
