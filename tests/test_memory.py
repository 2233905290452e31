"""Data that are larger than `memory_limit`."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import tracemalloc
from contextlib import suppress
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression

import cfsql
from benchmarks import data, follow_up, lives
from cfsql.engines import duck, held, limits, ranking, spill
from tests.helpers import ROLES, assert_same, simulate

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")

LARGE = ROLES | {"covariates": data.COVARIATES}
# The stack of a million rows takes 104 MB.
ROWS, LIMIT = 1_000_000, "250MB"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return data.write(tmp_path_factory.mktemp("large") / "cohort.parquet", ROWS)


def private_files():
    """What the process has open of the files that have no name."""
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            found += [link.stat()] * (stat.S_ISREG(link.stat().st_mode) > link.stat().st_nlink)
    return {own.st_ino: own for own in found}


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")


@on_linux
@pytest.mark.parametrize("in_a_database", [False, True])
def test_a_stack_spills_in_private_and_leaves_nothing(path, in_a_database, tmp_path):
    options, before = {"memory_limit": LIMIT}, private_files()
    if in_a_database:
        duckdb.connect(tmp_path / "own.duckdb").close()
        options["con"] = tmp_path / "own.duckdb"
    with cfsql.Study(path, **LARGE, **options) as study:
        found = study.evaluate("g", under=0)
        new = [own for inode, own in private_files().items() if inode not in before]
        assert sum(own.st_size for own in new) > 100e6
    assert private_files().keys() <= before.keys()
    assert {own.name for own in tmp_path.iterdir()} <= {"own.duckdb"}
    with cfsql.Study(path, **LARGE) as study:
        assert_same(found, study.evaluate("g", under=0), tolerance=1e-7)


def test_a_process_that_is_killed_leaves_no_rows(path, tmp_path):
    script = (
        f"import os, cfsql; study = cfsql.Study({path!r}, **{LARGE}, memory_limit={LIMIT!r}); "
        "study.mean(0); os.kill(os.getpid(), 9)"
    )
    ended = subprocess.run([sys.executable, "-c", script], env=os.environ | {"TMPDIR": tmp_path})
    assert ended.returncode == -signal.SIGKILL
    assert not [own for own in tmp_path.rglob("*") if own.is_file()]


@on_linux
def test_batches_that_are_kept_hold_no_file_open(monkeypatch):
    """The stack spills, and the narrow model's arrays fit in memory."""
    monkeypatch.setattr(duck, "BATCH_ROWS", 100)
    monkeypatch.setattr(duck, "HELD_SHARE", 0.005)
    narrow = {"outcome": "g", "outcome_model": ["x1"]}
    study = cfsql.Study(data.cohort(20_000).sort("a"), **LARGE | narrow, memory_limit=LIMIT)
    counts, mapped = [], spill.Extent.mapped

    def counting(extent):
        counts.append(len(os.listdir("/proc/self/fd")))
        return mapped(extent)

    monkeypatch.setattr(spill.Extent, "mapped", counting)
    study.mean(0)
    assert max(counts) < min(counts) + 30


def test_duckdbs_folder_is_private_even_after_it_was_removed(monkeypatch):
    monkeypatch.setattr(limits, "_folders", {})
    for _ in range(2):
        folder = Path(limits.private_path()).parent
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        shutil.rmtree(folder)


@pytest.mark.parametrize("limit", [0, 2e9, True, "", "abc", "-1GB", "10%", "2", "249MB"])
def test_a_limit_is_a_size_that_duckdb_can_work_in(limit):
    with pytest.raises(cfsql.SpecificationError, match="`memory_limit` takes a size of 250MB"):
        cfsql.Study(simulate(), **ROLES, memory_limit=limit)


def test_each_thread_has_room():
    assert limits.settings("1 gib", 64) == {"memory_limit": f"{2**30}B", "threads": "8"}
    assert limits.settings("1.5G", 4) == {"memory_limit": "1500000000B", "threads": "4"}


def test_a_database_has_one_limit_and_gets_its_settings_back(tmp_path):
    con = duckdb.connect(file := tmp_path / "own.duckdb")
    names = "name IN ('memory_limit', 'threads', 'temp_directory')"
    settings = con.sql(f"SELECT name, value FROM duckdb_settings() WHERE {names}").sql_query()
    before = con.sql(settings).fetchall()
    first, second = (
        cfsql.Study(simulate(), **ROLES, con=file, memory_limit=own) for own in ("1GB", "1000MB")
    )
    with pytest.raises(cfsql.SpecificationError, match="open under `memory_limit='1GB'`"):
        cfsql.Study(simulate(), **ROLES, con=file, memory_limit="2GB")
    first.close()
    assert ("memory_limit", "953.6 MiB") in con.sql(settings).fetchall()
    second.close()
    assert con.sql(settings).fetchall() == before


def test_arrays_stay_under_the_size_of_the_stack(path, monkeypatch):
    monkeypatch.setattr(duck, "BATCH_ROWS", 2**13)
    monkeypatch.setattr(duck, "HELD_SHARE", 0.08)
    with cfsql.Study(path, **LARGE, memory_limit=LIMIT) as study:
        tracemalloc.start()
        try:
            study.evaluate("g", under=0)
            assert tracemalloc.get_traced_memory()[1] < 50e6
        finally:
            tracemalloc.stop()


def test_a_factor_of_many_levels_is_expanded_a_few_rows_at_a_time(monkeypatch):
    """All its dummies would take 240 MB."""
    monkeypatch.setattr(duck, "HELD_SHARE", 0)
    monkeypatch.setattr(held, "_BATCH_VALUES", 2**18)
    table = simulate(100_000).with_columns(ward=pl.format("ward {}", pl.int_range(pl.len()) % 300))
    with cfsql.Study(table, outcome="h", treatment="a", outcome_model=["ward"]) as study:
        tracemalloc.start()
        try:
            study.mean(0, estimator="om")
            assert tracemalloc.get_traced_memory()[1] < 100e6
        finally:
            tracemalloc.stop()


def test_cross_validation_holds_one_fold_at_a_time():
    def peak(folds):
        with cfsql.Study(data.cohort(40_000), **LARGE) as study:
            tracemalloc.start()
            try:
                study.cross_validate({"one": ["x1"]}, 0, folds=folds)
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    peak(2)  # which starts the threads
    assert peak(12) < 2 * peak(3)


@on_linux
def test_a_users_connection_writes_no_file_of_ours(path):
    con, before = duckdb.connect(config={"memory_limit": "400MB"}), private_files()
    with cfsql.Study(
        path, outcome="y", treatment="a", covariates=data.COVARIATES, con=con
    ) as study:
        study.mean(0, estimator="naive")
        assert con.sql("FROM duckdb_tables() WHERE estimated_size = 1e6").fetchall()
        assert private_files().keys() <= before.keys()


def _timed():
    table = lives.censored(np.random.default_rng(3), 1500)
    return table.with_columns(site=pl.int_range(pl.len()) % 40)


_STACK = simulate(1500).with_columns(x2=pl.when(pl.col("site") > 0).then("x2"))
_PLAIN = ROLES | {"source": "s", "missing": "drop"}
_EVENT = follow_up.ROLES | {"outcome": follow_up.EVENT}
_VISITS = follow_up.OF_VISITS | {"outcome": cfsql.Event("time", "status", 3)}
QUESTIONS = {
    "ranks in groups": (_STACK, _PLAIN, lambda own: own.evaluate(["g", "h"], 0, by="ward")),
    "a survey": (
        _STACK,
        _PLAIN | {"weights": "w", "strata": "stratum", "cluster": "ward || site"},
        lambda own: own.evaluate("h", 0),
    ),
    "quantiles": (
        _STACK,
        _PLAIN | {"frequency": "f", "covariates": ["spline(x1, 3)", "x2", "ward"]},
        lambda own: own.effect(1, trim_quantile=0.95),
    ),
    "balance": (_STACK, _PLAIN, lambda own: own.balance()),
    "a fit": (_STACK, _PLAIN, lambda own: own.fit(["x1", "sex"], 0).coefficients),
    "a user's loss": (_STACK, _PLAIN, lambda own: own.evaluate("g", 0, metrics="SIN(y - g)")),
    "a learner": (
        _STACK,
        _PLAIN | {"outcome_model": LogisticRegression()},
        lambda own: own.mean(0),
    ),
    "a bootstrap": (_STACK, _PLAIN, lambda own: own.effect(1, bootstrap=4)),
    "folds": (_STACK, _PLAIN, lambda own: own.cross_validate({"one": ["x1"]}, 0, folds=2)),
    "a split": (_STACK, _PLAIN | {"split": 0.5}, lambda own: own.evaluate("g", 0)),
    "categorical clusters": (
        _STACK.with_columns(pl.col("site").cast(str).cast(pl.Enum(map(str, range(99))))),
        _PLAIN | {"cluster": "site"},
        lambda own: own.mean(0),
    ),
    "censoring": (_timed(), _EVENT, lambda own: own.evaluate("g", 0)),
    "hazards": (_timed(), _EVENT | {"cluster": "site"}, lambda own: own.hazard_ratio(1)),
    "a strategy": (
        lives.visits(np.random.default_rng(4), 1500),
        _VISITS,
        lambda own: own.mean(cfsql.Strategy(0)),
    ),
}


@pytest.mark.parametrize("share", [0, 0.2], ids=["in files", "in memory"])
@pytest.mark.parametrize("name", QUESTIONS)
def test_many_batches_give_the_same(name, share, monkeypatch):
    table, roles, ask = QUESTIONS[name]
    with cfsql.Study(table, **roles) as study:
        wanted = ask(study)
    monkeypatch.setattr(duck, "HELD_SHARE", share)
    monkeypatch.setattr(ranking, "_MOST_WHOLE", 0)
    monkeypatch.setattr(spill, "_FILE_BYTES", 2**18)
    for module in (duck, held):
        monkeypatch.setattr(module, "BATCH_ROWS", 400)
    with cfsql.Study(table, **roles) as study:
        assert_same(ask(study), wanted, tolerance=1e-7)
        assert bool(study._specification.stack.engine.spilled) == (share == 0)


@pytest.mark.parametrize("distinct", [1, 7, 900, 10**9])
@pytest.mark.parametrize("parts", [1, 5])
@pytest.mark.parametrize("spare_bytes", [0, 1e9], ids=["in buckets", "whole"])
def test_running_sums_against_every_pair(distinct, parts, spare_bytes):
    rng, sizes = np.random.default_rng(distinct), [700, 0, 1, 900, 400]
    score, part = rng.integers(distinct, size=2001) - 3.0, rng.integers(parts, size=2001)
    mass, ends = rng.normal(size=2001), np.cumsum([0, *sizes])

    def batches(*columns):
        return lambda at: [own[ends[at] : ends[at + 1]] for own in columns]

    rising = ranking.rank(batches(score, part), sizes, parts, lambda own: own, spare_bytes)
    for order, sign in [(rising, 1), (rising.reversed(), -1)]:
        found = order.sums(batches(mass), [(0, "upto"), (0, "below")], lambda own, at: own)
        gaps, is_alike = sign * (score[:, None] - score), part[:, None] == part
        for own, tie in zip(found, [1, 0.5], strict=True):
            wanted = (np.heaviside(gaps, tie) * is_alike) @ mass
            np.testing.assert_allclose(np.concatenate(own), wanted, atol=1e-10)


def test_a_folder_that_cannot_be_written_is_named(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(duck, "HELD_SHARE", 0)
    study = cfsql.Study(simulate(), **ROLES)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "file" / "folder"))
    with pytest.raises(cfsql.EngineError, match=r"cannot spill to .*folder.*TMPDIR"):
        study.effect(1)


def test_an_expression_that_fails_on_a_late_row(path):
    term = "CAST(CASE WHEN x0 > 125 THEN 'tall' ELSE '1' END AS DOUBLE)"
    study = cfsql.Study(path, **LARGE | {"covariates": ["x1", term]}, memory_limit=LIMIT)
    with study, pytest.raises(cfsql.EngineError, match=r"DuckDB: .*convert"):
        study.effect(1)
