"""The macros give Python's answers, in a DuckDB that has never imported cfsql."""

import json
import subprocess
import sys

import duckdb
import numpy as np
import polars as pl
import pytest

import cfsql
from cfsql.analyses.metrics import METRICS
from cfsql.cli import main
from tests.helpers import NUMBERS, numbers, simulate

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")

# Some columns are named as the macros' parameters and steps are.
DATA = simulate(3000).with_columns(
    risk=0.2 + 0.25 * (pl.col("g") > 0.45) + 0.3 * (pl.col("ward") == "cardiac"),
    weight=pl.col("w"),
    treatment=pl.col("a").replace_strict({0: "usual", 1: "RHC"}),
    e=0.3 + 0.4 * pl.col("h"),
    p=0.2 + 0.5 * pl.col("g"),
)
ROLES = {"outcome": "y", "treatment": "treatment", "source": "s", "covariates": ["sex", "ward"]}
CELLS = {f"{name}_model": cfsql.Cells() for name in ("outcome", "treatment", "selection")}
ARM = "treatment := treatment, under := 'RHC', trial := s"
DISCRETE = f"{ARM}, covariates := (sex, ward)"
OWN = f"{ARM}, outcome_model := h, treatment_model := e, selection_model := p"
KNOWN = {
    "outcome_model": cfsql.Known("h"),
    "treatment_model": cfsql.Known("e"),
    "selection_model": cfsql.Known("p"),
}


@pytest.fixture(scope="module")
def con():
    with duckdb.connect() as connection:
        connection.from_arrow(DATA.to_arrow()).create("weights")
        cfsql.install(connection)
        yield connection


def assert_gives(con, call, result, columns=NUMBERS):
    found = con.sql(f"FROM {call}").pl()
    assert found["metric"].to_list() == result.to_polars()["metric"].to_list()
    np.testing.assert_allclose(found.select(columns), numbers(result, columns), rtol=1e-8)
    return found


@pytest.mark.parametrize("setting", ["observational", "transport", "joint"])
def test_cell_means(con, setting):
    opened = cfsql.Study(DATA, frequency="f", **ROLES, **CELLS)
    options = f"{DISCRETE}, setting := '{setting}', frequency := f"
    effect = opened.effect("RHC", setting=setting, by="x1 > 0")
    assert_gives(
        con, f"cf_effect('weights', y, {options}, versus := 'usual', subgroup := x1 > 0)", effect
    )
    metrics = opened.evaluate("risk", "RHC", metrics=list(METRICS), threshold=0.4, setting=setting)
    call = f"cf_metrics('weights', y, risk, {options}, threshold := 0.4)"
    assert_gives(con, call, metrics, ["estimate"])
    # Leaving a person's own pair out of the AUC gives the cell means a slope of order 1 / n in it.
    errors = con.sql(f"FROM {call}").pl()["std_error"] / metrics.to_polars()["std_error"]
    is_auc = metrics.to_polars()["metric"] == "auc"
    np.testing.assert_allclose(errors.filter(~is_auc), 1, rtol=1e-8)
    np.testing.assert_allclose(errors.filter(is_auc), 1, rtol=0.01)


def test_survey_weights_and_no_treatment(con):
    opened = cfsql.Study(DATA, weights="w", **ROLES | {"outcome": "x2"}, **CELLS)
    assert_gives(con, f"cf_mean('weights', x2, {DISCRETE}, weight := weight)", opened.mean("RHC"))
    untreated = cfsql.Study(DATA, outcome="y", source="s", covariates=["ward"])
    assert_gives(con, "cf_mean('weights', y, trial := s, covariates := ward)", untreated.mean())


@pytest.mark.parametrize("estimator", ["om", "ipw", "dr"])
def test_own_models(con, estimator):
    opened = cfsql.Study(DATA, treated="RHC", **ROLES, **KNOWN)
    result = opened.evaluate("g", "RHC", metrics=list(METRICS), threshold=0.5, estimator=estimator)
    call = f"cf_metrics('weights', y, g, {OWN}, estimator := '{estimator}')"
    found = assert_gives(con, call, result, ["estimate"] if estimator == "om" else NUMBERS)
    assert found["std_error"].is_null().all() == (estimator == "om")
    assert found["se_method"].str.contains("assumes|only dr").all()


def test_weights_masses_and_balance(con):
    mean = cfsql.Study(DATA, **ROLES, **CELLS).mean("RHC").to_polars()["estimate"].item()
    for query in [
        f"SELECT sum(r * y) / sum(t), count(*) FROM cf_weights('weights', {DISCRETE})",
        f"SELECT sum(m1) / sum(m1 + m0), count(*) FROM cf_masses('weights', y, {DISCRETE})",
    ]:
        assert con.sql(query).fetchall() == [(pytest.approx(mean), DATA.height)]
    female, x1 = (
        con.sql(f"FROM cf_balance('weights', {{'x1': x1, 'female': sex = 'F'}}, {DISCRETE})")
        .pl()
        .to_dicts()
    )
    target, source = DATA.filter(s=0)["x1"], DATA.filter(s=1, a=1)["x1"]
    assert x1["smd_before"] == pytest.approx((source.mean() - target.mean()) / target.std())
    assert female["smd_after"] == pytest.approx(0, abs=1e-10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (f"cf_mean('weights', y, {ARM}, covariates := x1)", "Positivity fails"),
        ("cf_mean('weights', y, treatment := a, under := 2)", "Positivity fails"),
        ("cf_mean('weights', y, treatment := a)", "under is missing"),
        (f"cf_mean('weights', nullif(y, site), {ARM})", "outcome is missing"),
        (f"cf_mean('weights', y, {ARM}, weight := x1)", "weight is missing or negative"),
        (f"cf_mean('weights', y, {ARM}, estimator := 'tmle')", "estimator must be"),
        ("cf_mean('weights', y, setting := 'joint')", "needs trial"),
        (f"cf_metrics('weights', y, x1, {ARM})", "prediction must lie"),
        (f"cf_metrics('weights', x1, risk, {ARM})", "outcome must be 0 or 1"),
        (f"cf_effect('weights', y, {OWN}, versus := 'usual')", "outcome_model_versus is missing"),
    ],
)
def test_bad_input(con, call, message):
    with pytest.raises(duckdb.InvalidInputException, match=message):
        con.sql(f"FROM {call}").fetchall()


def test_a_bare_duckdb(tmp_path, capsys):
    assert main(["macros"]) == 0
    DATA.write_parquet(tmp_path / "data.parquet")
    query = f"SELECT estimate, std_error FROM cf_mean('data.parquet', y, {DISCRETE})"
    script = f"""import duckdb, json, sys
with duckdb.connect("bare.duckdb") as con:
    con.execute(sys.stdin.read())
print(json.dumps(duckdb.connect("bare.duckdb", read_only=True).sql({query!r}).fetchall()))
assert "cfsql" not in sys.modules"""
    given = {"input": capsys.readouterr().out, "cwd": tmp_path, "text": True}
    found = json.loads(subprocess.check_output([sys.executable, "-c", script], **given))
    wanted = cfsql.Study(DATA, **ROLES, **CELLS).mean("RHC")
    np.testing.assert_allclose(found, numbers(wanted, ["estimate", "std_error"]), rtol=1e-8)
