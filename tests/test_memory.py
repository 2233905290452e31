"""Data that are larger than `memory_limit`."""

import stat
from pathlib import Path

import duckdb
import numpy as np
import pytest

import cfsql
from benchmarks import data

ROLES = {"outcome": "y", "treatment": "a", "covariates": data.COVARIATES}
# The stack of a million rows takes 104 MB.
ROWS, LIMIT = 1_000_000, "100MB"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return data.write(tmp_path_factory.mktemp("large") / "cohort.parquet", ROWS)


def numbers(result):
    return result.to_polars().select("estimate", "std_error").to_numpy()


@pytest.mark.parametrize("in_a_database", [False, True])
def test_a_stack_spills_in_private_and_leaves_nothing(path, in_a_database, tmp_path):
    options = {"memory_limit": LIMIT}
    if in_a_database:
        duckdb.connect(tmp_path / "own.duckdb").close()
        options["con"] = tmp_path / "own.duckdb"
    with cfsql.Study(path, **ROLES, **options) as study:
        found = study.evaluate("g", under=0)
        engine = study._specification.stack.engine
        ((folder,),) = engine.query("SELECT current_setting('temp_directory')")
        assert any(Path(folder).iterdir())
        assert stat.S_IMODE(Path(folder).parent.stat().st_mode) == 0o700
    assert not Path(folder).exists()
    assert {own.name for own in tmp_path.iterdir()} <= {"own.duckdb"}
    with cfsql.Study(path, **ROLES) as study:
        np.testing.assert_allclose(numbers(found), numbers(study.evaluate("g", under=0)), rtol=1e-7)
