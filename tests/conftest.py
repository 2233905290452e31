import os
from pathlib import Path

import duckdb
import pytest

import cfsql
from cfsql.engines import duck

# DuckDB computes on arrays when the stack fits in memory, and wholly in SQL when it does not.
ENGINES = ["duckdb", "duckdb-sql"]


@pytest.fixture(params=ENGINES)
def engine(request, monkeypatch):
    if request.param == "duckdb-sql":
        monkeypatch.setattr(duck, "HELD_SHARE", 0)
    return request.param


@pytest.fixture
def study(engine):
    """Opens studies, on each engine in turn."""
    opened = []

    def open_study(*data, **options):
        opened.append(cfsql.Study(*data, **options))
        return opened[-1]

    yield open_study
    for each in opened:
        each.close()


@pytest.fixture
def run_script(engine):
    """Runs a result's script as a user would."""
    return lambda opened, sql: duckdb.connect().execute(sql).fetchall()


@pytest.fixture(scope="session")
def public():
    """The folder of public data with known answers, which is not part of the project."""
    folder = os.environ.get("CFSQL_REFERENCE_DATA")
    if not folder:
        pytest.skip("CFSQL_REFERENCE_DATA does not name the folder of reference data")
    return Path(folder)
