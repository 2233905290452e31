"""Each engine, as a user would reach it without cfsql. A client removes what it made."""

from contextlib import contextmanager
from types import SimpleNamespace

import duckdb
import polars as pl


@contextmanager
def duckdb_client(path):
    def rows(sql):
        with duckdb.connect(path) as con:
            return con.execute(sql).fetchall()

    def put(name, frame):
        with duckdb.connect(path) as con:
            con.from_arrow(frame.to_arrow()).create(name)

    rows("SELECT 1")
    yield SimpleNamespace(con=path, dialect="duckdb", rows=rows, put=put)


@contextmanager
def postgres_client(uri):
    import psycopg

    def rows(sql):
        with psycopg.connect(uri, autocommit=True) as con:
            cursor = con.execute(sql)
            return cursor.fetchall() if cursor.description else []

    def put(name, frame):
        types = {pl.String: "text", pl.Boolean: "boolean", pl.Float64: "float8"}
        quoted = ('"' + column.replace('"', '""') + '"' for column in frame.columns)
        columns = [
            f"{c} {types.get(t, 'bigint')}" for c, t in zip(quoted, frame.dtypes, strict=True)
        ]
        rows(f"CREATE TABLE {name} ({', '.join(columns)})")
        command = f"COPY {name} FROM STDIN (FORMAT csv)"
        with psycopg.connect(uri) as con, con.cursor().copy(command) as copy:
            for part in frame.iter_slices(100_000):
                copy.write(part.write_csv(include_header=False))

    yield SimpleNamespace(con=uri, dialect="postgres", rows=rows, put=put)
    rows("DROP SCHEMA IF EXISTS public, pac CASCADE; CREATE SCHEMA public")


@contextmanager
def spark_client(session):
    def rows(sql):
        return [tuple(row) for row in session.sql(sql).collect()]

    def put(name, frame):
        arrow = frame.to_arrow(compat_level=pl.CompatLevel.oldest())
        session.createDataFrame(arrow).write.saveAsTable(name)

    yield SimpleNamespace(con=session, dialect="spark", rows=rows, put=put)
    rows("DROP SCHEMA IF EXISTS pac CASCADE")
    for _, name, is_temporary in rows("SHOW TABLES"):
        if not is_temporary:
            rows(f"DROP TABLE {name}")


CLIENTS = {"duckdb": duckdb_client, "postgres": postgres_client, "spark": spark_client}
