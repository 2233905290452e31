"""The one shape of a result, how it prints, its SQL, and progress."""

import io
import sys
from itertools import product

import duckdb
import numpy as np
import polars as pl
import pytest

import cfsql
from cfsql import progress
from tests.helpers import ESTIMATORS, ROLES, on_spark, one, simulate

FIRST = ["metric", "estimator", "setting", "population", "under"]
LAST = ["estimate", "std_error", "conf_low", "conf_high", "se_method", "n", "ess"]


@pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")
def test_columns(study):
    opened = study(simulate(), **ROLES)
    assert opened.mean(0).to_polars().columns == FIRST + LAST
    effect = opened.effect(1, by="site").to_pandas()
    assert list(effect.columns) == [*FIRST, "versus", "site", *LAST]
    assert list(effect["metric"][:5]) == ["mean", "mean", "difference", "ratio", "odds_ratio"]
    assert effect["site"].dtype == np.int64
    table = opened.evaluate(["g", "h"], 0, metrics=["mse", "ppv"], threshold=[0.4, 0.5]).to_polars()
    assert table.columns == [*FIRST, "model", "versus", "threshold", *LAST]
    assert table.select("under", "model", "versus", "threshold").rows()[2:4] == [
        ("0", "h", "g", None),
        ("0", "g", None, 0.4),
    ]


def test_intervals_are_on_the_right_scale():
    result = cfsql.Study(simulate(), **ROLES).effect(1, confidence=0.9)
    scales = {
        "difference": (lambda x: x, lambda x: 1),
        "ratio": (np.log, lambda x: 1 / x),
        "mean": (lambda x: np.log(x / (1 - x)), lambda x: 1 / x / (1 - x)),
    }
    for metric, (link, slope) in scales.items():
        row = one(result, metric=metric, under="1")
        reach = 1.6448536 * row["std_error"] * slope(row["estimate"])
        ends = link(np.array([row["conf_low"], row["conf_high"]])) - link(row["estimate"])
        np.testing.assert_allclose(ends, [-reach, reach], rtol=1e-6)


def test_printing_keeps_text_as_text():
    data = simulate().with_columns(pl.col("sex").replace("F", "<script>"))
    result = cfsql.Study(data, **ROLES).mean(0, by="sex", trim=1.2)
    estimate = f"{one(result, sex='M')['estimate']:.4f}"
    for shown in (repr(result), result._repr_html_()):
        assert estimate in shown
        assert "Note: Trimming capped" in shown
    assert "<script>" not in result._repr_html_()


def test_the_plot_has_each_estimate(tmp_path):
    data = simulate().with_columns(pl.col("sex").replace("F", "$\\frac$"))
    result = cfsql.Study(data, **ROLES).effect(1, by="sex", estimator=["naive", "dr"])
    figure = result.plot()
    figure.savefig(tmp_path / "effect.png")
    points = [
        line.get_xdata()[0]
        for axes in figure.axes
        for line in axes.lines
        if line.get_marker() == "o"
    ]
    assert sorted(points) == sorted(result.to_polars()["estimate"])


CELLS = {"covariates": ["sex", "ward"], "outcome_model": cfsql.Cells()}
SCRIPTS = [
    ({"weights": "w", "covariates": ["spline(x1, 3)", "ward"]}, {"setting": "joint", "by": "sex"}),
    ({"missing": "drop", "split": 0.7, "covariates": ["nullif(site, 0)"]}, {"trim": 1.2}),
    (
        {"frequency": "f", **CELLS},
        {"trim_quantile": 0.8, "by": ["sex", "x2 > 0"], "predictions": "0.2 + 0.3 * (x1 > 0)"},
    ),
]


@pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")
@pytest.mark.local
@pytest.mark.parametrize(
    "case", on_spark(list(product([True, False], SCRIPTS)), list(product([True], SCRIPTS[1:])))
)
def test_the_script_reproduces_the_estimates(database, case):
    binary, (arguments, options) = case
    database.put("weights", simulate(3000, binary=binary))
    opened = cfsql.Study("weights", con=database.con, source="s", **ROLES | arguments)
    metrics = ["scaled_brier", "abs(y - g)^3", "auc" if binary else "mae"]
    options = {"predictions": ["g", "h"], "estimator": ESTIMATORS} | options
    result = opened.evaluate(under=0, metrics=metrics, **options)
    opened.close()
    found = [row[-1] for row in database.rows(result.sql)]
    np.testing.assert_allclose(found, result.to_polars()["estimate"], rtol=1e-8, atol=1e-12)


def test_the_script_of_a_frame_reads_it_by_its_role():
    data = simulate()
    result = cfsql.Study(data, **ROLES).effect(1, by="sex")
    found = duckdb.connect().register("data", data).sql(result.sql).pl()
    labels = ["metric", "under", "sex"]
    assert found.columns == [*FIRST, "versus", "sex", "estimate"]
    np.testing.assert_allclose(
        found.sort(labels)["estimate"], result.to_polars().sort(labels)["estimate"]
    )


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_only(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    cfsql.Study(simulate(), **ROLES).effect(1)
    assert ("cfsql effect: " in stream.getvalue()) == is_terminal
