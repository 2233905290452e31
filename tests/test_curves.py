"""Calibration, ROC and decision curves, and their plots."""

import io

import numpy as np
import polars as pl
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_curve

import cfsql
from tests.helpers import ESTIMATORS, ROLES, assert_same, numbers, one, simulate

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")


def column(result, metric, name="estimate", **labels):
    return result.to_polars().filter(metric=metric, **labels)[name].to_numpy()


def test_with_nothing_to_adjust_they_are_scikit_learns():
    data = simulate()
    opened = cfsql.Study(data, outcome="y")
    bins = opened.calibration("h", bins=7)
    observed, predicted = calibration_curve(data["y"], data["h"], n_bins=7, strategy="quantile")
    np.testing.assert_allclose(column(bins, "observed"), observed)
    np.testing.assert_allclose(column(bins, "predicted"), predicted)
    rates, hits, cuts = roc_curve(data["y"], data["g"], drop_intermediate=False)
    curve = opened.roc("g", threshold=cuts[2:])  # scikit-learn counts a tie as positive
    np.testing.assert_allclose(column(curve, "sensitivity")[::-1], hits[1:-1])
    np.testing.assert_allclose(1 - column(curve, "specificity")[::-1], rates[1:-1], atol=1e-12)


@pytest.mark.local
@pytest.mark.parametrize("setting", ["observational", "transport", "joint"])
def test_points_are_the_metrics_of_evaluate(study, setting):
    opened = study(simulate().with_columns(everyone=1.0), source="s", **ROLES)
    options = {"setting": setting, "estimator": ESTIMATORS, "threshold": [0.3, 0.5]}
    keys = ["estimator", "metric", "threshold"]
    for result, metrics in [
        (opened.roc("g", 0, **options), ["auc", "sensitivity", "specificity"]),
        (opened.decision_curve("g", 0, **options), "net_benefit"),
    ]:
        found = result.to_polars().filter(model="g").sort(keys)
        wanted = opened.evaluate("g", 0, metrics=metrics, **options).to_polars().sort(keys)
        np.testing.assert_allclose(found["estimate", "conf_low"], wanted["estimate", "conf_low"])
    mean = column(opened.evaluate("g", 0, metrics="mean", setting=setting), "mean")
    treat_all = column(result, "net_benefit", model="treat all", estimator="dr")
    np.testing.assert_allclose(treat_all, mean - (1 - mean) * np.array([3 / 7, 1]))


def test_a_model_is_calibrated_by_its_own_equations():
    data = simulate()
    opened = cfsql.Study(data, source="s", **ROLES)
    own = cfsql.Study(data.with_columns(g=opened.fit(["x1"], 0).predict(data)), source="s", **ROLES)
    result = own.evaluate("g", 0, metrics=["calibration_intercept", "calibration_slope"])
    np.testing.assert_allclose(numbers(result, ["estimate"]).ravel(), [0, 1], atol=1e-7)


@pytest.mark.local
def test_the_script_gives_the_curve(study, database):
    database.put(table := "icu", simulate())
    opened = study(table, con=database.con, **ROLES)
    for result in [
        opened.calibration("g", 0, bins=2, by="sex"),
        opened.mean(0, estimator=["tmle", "bang_robins"], bootstrap=2, trim_quantile=None),
        opened.fit(["x1"], 0).coefficients,
    ]:
        rows = database.rows(result.to_sql(database.dialect))
        at = -1 if "WITH" in result.sql else result.to_polars().columns.index("estimate")
        found = sorted(row[at] for row in rows if row[at] is not None)
        np.testing.assert_allclose(found, result.to_polars()["estimate"].sort(), rtol=1e-7)


def test_bins():
    data = simulate().with_columns(g=pl.col("g").round(1).clip(0.3, 0.7) - 0.3)
    opened = cfsql.Study(data.with_columns(pl.col("g").round(1)), outcome="y")
    result = opened.calibration("g", bins=[0, 0.1, 0.15, 0.3])
    assert column(result, "observed", "bin").tolist() == [1, 3]
    assert one(result, metric="observed", bin=1)["estimate"] == pytest.approx(
        data.filter(pl.col("g") < 0.15)["y"].mean()
    )
    assert any("outside `bins`" in note for note in result.notes)
    assert len(column(opened.calibration("g", bins=100), "observed")) == 5


def test_a_group_with_no_events_has_no_slope():
    data = simulate().with_columns(y=pl.col("y") * (pl.col("sex") == "F"))
    metrics = ["calibration_intercept", "calibration_slope", "ici"]
    options = {"metrics": metrics, "estimator": "naive"}
    result = cfsql.Study(data, **ROLES).evaluate("h", 0, by="sex", **options)
    assert result.to_polars()["estimate"].is_null().to_list() == [False] * 3 + [True] * 3
    assert "is NULL where `sex` = 'M'" in result.warnings[0]


def test_a_constant_prediction():
    opened = cfsql.Study(simulate(), **ROLES)
    result = opened.calibration("0.4 + 0 * g", 0)
    assert one(result, metric="calibration_slope")["estimate"] is None
    mean = one(opened.mean(0))["estimate"]
    assert one(result, metric="ici")["estimate"] == pytest.approx(abs(mean - 0.4))
    result.plot()


def test_row_order():
    opened = [cfsql.Study(own, source="s", **ROLES) for own in (simulate(), simulate().reverse())]
    for verb in ("calibration", "roc", "decision_curve"):
        assert_same(*(getattr(own, verb)("h", 0) for own in opened), tolerance=1e-7)


@pytest.mark.parametrize("verb", ["calibration", "roc", "decision_curve"])
def test_plots(verb):
    opened = cfsql.Study(simulate(), **ROLES)
    models = {"$x^$ <b>": "g", "_new": "h"}
    figure = getattr(opened, verb)(models, 0, by="sex", estimator=["naive", "dr"]).plot()
    assert [axes.get_title("left") for axes in figure.axes] == ["under 0, sex F", "under 0, sex M"]
    names = [text.get_text() for text in figure.axes[0].get_legend().get_texts()]
    assert sum(name.startswith(tuple(models)) for name in names) == 4
    figure.savefig(io.BytesIO())


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda s: s.calibration("g", 0, bins=0), "from 1 to 100"),
        (lambda s: s.calibration("g", 0, bins=[0.5, 0.2]), "rising order"),
        (lambda s: s.calibration("g", 0, bins="ten"), "`bins` must be a number"),
        (lambda s: s.decision_curve("g", 0, threshold=[0.5, 1]), "below 1"),
        (lambda s: s.roc("g", 0, threshold=20), r"in \[0, 1\]"),
        (lambda s: s.roc("g", 0, estimator="tmle"), "targets a mean"),
        (lambda s: cfsql.Study(simulate(binary=False), **ROLES).roc("g", 0), "binary outcome"),
    ],
)
def test_bad_questions(ask, message):
    with pytest.raises(cfsql.SpecificationError, match=message):
        ask(cfsql.Study(simulate(), **ROLES))
