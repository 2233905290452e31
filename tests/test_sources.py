"""Every form of data gives one answer, and a study leaves what it borrows as it was."""

import gc
from decimal import Decimal

import duckdb
import polars as pl
import pytest

import cfsql
from cfsql.nuisance import newton
from tests.helpers import ROLES, assert_same, one, simulate

DATA = simulate()
TERMS = ROLES | {"covariates": ["x1", "x2", "sex"]}


@pytest.fixture(scope="module")
def wanted():
    return cfsql.Study(DATA, **TERMS).effect(1)


@pytest.fixture
def con(tmp_path):
    with duckdb.connect(tmp_path / "icu.duckdb") as connection:
        connection.from_arrow(DATA.to_arrow()).create("stack")
        yield connection


@pytest.mark.parametrize("form", ["lazy", "to_pandas", "to_arrow"])
def test_frames(study, wanted, form):
    data = DATA.with_columns(pl.col("sex").cast(pl.Enum(["M", "F"])), pl.col("a").cast(pl.Boolean))
    assert_same(study(getattr(data, form)(), **TERMS).effect(True), wanted)


def test_parquet(study, wanted, tmp_path):
    DATA.write_parquet(path := tmp_path / "it's [1].parquet")
    DATA.head(9).write_parquet(tmp_path / "it's 1.parquet")
    assert_same(study(path, **TERMS).effect(1), wanted)


def test_tables_queries_and_relations(con, wanted):
    for data in ["stack", "main.stack", "SELECT * FROM stack WHERE x1 < 99;", con.table("stack")]:
        assert_same(cfsql.Study(data, con=con, **TERMS).effect(1), wanted)
    assert_same(cfsql.Study(con.table("stack"), **TERMS).effect(1), wanted)


def test_a_database_file_under_a_memory_limit(con, wanted, tmp_path):
    con.close()
    with cfsql.Study("stack", con=tmp_path / "icu.duckdb", memory_limit="250MB", **TERMS) as opened:
        assert_same(opened.effect(1), wanted)


def test_awkward_names_and_levels_stay_data(study, wanted):
    names = {
        "x1": 'the "first" x',
        "x2": "select",
        "y": "Y",
        "g": "y",
        "a": "a.b",
        "sex": "sex; --",
    }
    levels = pl.col("sex").replace({"F": "O'Brien; DROP", "M": "\\ {0} %s __0__ ${env:HOME}"})
    data = DATA.with_columns(levels).rename(names)
    roles = {
        "outcome": "Y",
        "treatment": "a.b",
        "covariates": [names[n] for n in ("x1", "x2", "sex")],
    }
    opened = study(data, **roles)
    assert_same(opened.effect(1), wanted)
    groups = opened.evaluate("y", 0, by="sex; --").to_polars()["sex; --"]
    assert set(groups) == set(data["sex; --"])


def test_small_integers_do_not_overflow(study):
    data = DATA.with_columns(age=(60 + 15 * pl.col("x1")).cast(pl.Int8))
    roles = ROLES | {"covariates": ["age", "age * age", "(age * age * age) / 7", "(x2 > 0) * age"]}
    assert_same(*(study(d, **roles).effect(1) for d in (data, data.cast({"age": pl.Float64}))))


@pytest.mark.parametrize("engine", ["duckdb", "duckdb-sql"], indirect=True)
def test_a_borrowed_connection_is_left_as_it_was(con, engine):
    state = """SELECT table_name FROM information_schema.tables
               UNION ALL SELECT name || value FROM duckdb_settings()"""
    before = con.execute(state).fetchall()
    with cfsql.Study("stack", con=con, **TERMS) as opened:
        opened.evaluate("g", 0, by="ward")
    forgotten = cfsql.Study(DATA, con=con, **TERMS)
    forgotten.mean(0)
    del forgotten
    gc.collect()
    assert con.execute(state).fetchall() == before
    with pytest.raises(cfsql.Error, match="closed"):
        opened.mean(0)


def test_only_a_select_is_run(con):
    for text in ["DELETE FROM stack", "SELECT 1; DELETE FROM stack", "stak"]:
        with pytest.raises(cfsql.Error, match="not a table or one SELECT"):
            cfsql.Study(text, con=con, **TERMS)
    assert con.execute("SELECT count(*) FROM stack").fetchall() == [(DATA.height,)]


def test_a_study_keeps_its_snapshot(con, wanted):
    opened = cfsql.Study("stack", con=con, **TERMS)
    opened.mean(0)
    con.execute("UPDATE stack SET x1 = 0 WHERE x1 > 1")
    assert_same(opened.effect(1), wanted)
    with pytest.raises(cfsql.Error, match="data have changed"):
        opened.evaluate("g", 0)


def test_a_second_verb_refits_nothing(study, monkeypatch):
    opened = study(DATA, **TERMS)
    opened.effect(1)
    monkeypatch.setattr(newton, "solve", None)
    assert opened.mean(0, estimator=["om", "ipw"], by="sex").to_polars().height == 4


def test_categories_of_numbers_are_factors(study):
    frame = DATA.to_pandas().astype({"site": "category"})
    roles = [ROLES | {"covariates": [term]} for term in ("site", "factor(site)")]
    assert_same(study(frame, **roles[0]).effect(1), study(DATA, **roles[1]).effect(1))


def test_text_cast_to_a_number(study, wanted):
    roles = ROLES | {"covariates": ["CAST(x1 AS DOUBLE)", "x2", "sex"]}
    assert_same(study(DATA.cast({"x1": pl.String}), **roles).effect(1), wanted)


def test_nan_in_a_condition_is_missing(study):
    data = pl.DataFrame({"v": [0.0, 0, 2, 3, float("nan")]})
    with pytest.raises(cfsql.Error, match=r"missing.* 1 "):
        study(data, outcome="v > 1").mean()
    assert one(study(cfsql.Source(data, where="v > 1 OR v = 0"), outcome="v").mean())["n"] == 4


def test_floats_of_32_bits_compare_as_they_are_written(study):
    data = DATA.with_columns(pl.col("g").round(1).clip(0.1, 0.9), a=pl.col("a") * 0.2)
    options = {"metrics": "sensitivity", "threshold": 0.3, "estimator": "naive"}
    results = [
        study(cfsql.Source(d, where="g <= 0.6"), **ROLES).evaluate("g", 0.2, **options)
        for d in (data.cast({"g": pl.Float32, "a": pl.Float32}), data)
    ]
    assert_same(*results, ["estimate", "n"])


def test_a_derived_column_is_set_to_the_arm(study):
    source = cfsql.Source(DATA, columns={"product": "a * x1"})
    results = [
        study(source, outcome_model=["a", "x1", t], **ROLES).effect(1)
        for t in ("product", "a * x1")
    ]
    assert_same(*results)


def test_an_empty_treatment_column_in_the_target(study):
    trial = DATA.filter(s=1).with_columns(pl.col("a").cast(pl.String))
    target = DATA.filter(s=0).with_columns(a=float("nan"))
    assert_same(
        *(study(trial=trial, target=t, **ROLES).mean("1") for t in (target, target.drop("a")))
    )


def test_rare_types(wanted):
    frame = DATA.to_pandas().astype({"x1": "Sparse[float]", "site": "uint64"})
    assert_same(cfsql.Study(frame, **TERMS).effect(1), wanted)
    hashed = frame.assign(site=frame["site"] + 2**63)
    assert_same(*(cfsql.Study(d, cluster="site", **TERMS).effect(1) for d in (hashed, DATA)))
    counts = [DATA, DATA.cast({"f": pl.Int128}), DATA.to_pandas().astype({"f": "float16"})]
    first, *others = (cfsql.Study(d, **ROLES | {"covariates": ["f"]}).effect(1) for d in counts)
    for other in others:
        assert_same(other, first)
    doses = DATA.with_columns(a=(pl.col("a") / 5).cast(pl.Decimal(4, 2)))
    assert_same(cfsql.Study(doses, **TERMS).effect(Decimal("0.20")), wanted)
