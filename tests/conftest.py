import os
from pathlib import Path

import pytest

import cfsql
from cfsql.engines import duck
from tests import servers
from tests.clients import CLIENTS

# DuckDB computes on arrays, and wholly in SQL when a user's connection cannot hold the stack.
ENGINES = ["duckdb", "duckdb-sql", "postgres", "spark"]

# The workers already fill the cores, and OpenMP's threads would spin against them.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too, as CI does")


def pytest_collection_modifyitems(config, items):
    """On Spark, each query takes a tenth of a second or more, so most tests are slow there."""

    def is_left_out(item):
        marks = {mark.name for mark in item.iter_markers()}
        on_spark = hasattr(item, "callspec") and item.callspec.params.get("engine") == "spark"
        if on_spark and "local" in marks and "everywhere" not in marks:
            return True
        is_slow = "slow" in marks or (on_spark and "quick" not in marks)
        return is_slow and not config.getoption("--all")

    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


@pytest.fixture(scope="session")
def postgres():
    with servers.postgres() as uri:
        yield uri


@pytest.fixture(scope="session")
def spark():
    with servers.spark() as session:
        yield session


@pytest.fixture(params=ENGINES)
def engine(request, monkeypatch):
    if request.param == "duckdb-sql":
        monkeypatch.setattr(duck, "HELD_SHARE", 0)
        monkeypatch.setattr(duck.DuckDB, "spill", None)
    return request.param


@pytest.fixture
def study(engine, request):
    """Opens studies, on each engine in turn."""
    con = None if engine.startswith("duckdb") else request.getfixturevalue(engine)
    opened = []

    def open_study(*data, **options):
        opened.append(cfsql.Study(*data, **{"con": con} | options))
        return opened[-1]

    yield open_study
    for each in opened:
        each.close()


@pytest.fixture
def database(engine, request, tmp_path):
    """A user's own client of each engine, apart from cfsql."""
    kind = engine.removesuffix("-sql")
    con = tmp_path / "user.duckdb" if kind == "duckdb" else request.getfixturevalue(engine)
    with CLIENTS[kind](con) as client:
        yield client


@pytest.fixture(scope="session")
def public():
    """The folder of public data with known answers, which is not part of the project."""
    folder = os.environ.get("CFSQL_REFERENCE_DATA")
    if not folder:
        servers.unavailable("CFSQL_REFERENCE_DATA does not name the folder of reference data")
    return Path(folder)
