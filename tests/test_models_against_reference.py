"""Fits, targeted means and calibration equal the NumPy reference, errors included."""

from functools import cache

import numpy as np
import polars as pl
import pytest

import cfsql
from tests.helpers import ESTIMATORS, numbers
from tests.reference import expit, solve
from tests.test_against_reference import CASES, build

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")

TARGETED = ["tmle", "wreg", "bang_robins"]
NEW = pl.DataFrame({"x1": [-1.0, 0.0, 1.5]})


def opened(study, name, n=200):
    """With the score among the covariates, as the reference has it."""
    arguments, options, reference = build(CASES[name], n)
    arguments["covariates"] = ["x1", "x2", "ln(g / (1 - g))" if reference.binary else "g"]
    return study(**arguments), options, 0 if arguments["treatment"] else None


@cache
def expected_fits(name, versus=False):
    _, options, reference = build(CASES[name])
    x = np.column_stack([np.ones(len(reference.y)), reference.data["x1"]])
    link = expit if reference.binary else (lambda eta: eta)

    def side(k, arm):
        factual = options["setting"] == "observational" and not versus
        found = {}
        for estimator, (m1, total, _) in reference.masses(k, arm, factual).items():
            beta = solve(x, m1, total, reference.binary)
            values = [*beta, *link(beta[0] + beta[1] * NEW["x1"].to_numpy())]
            found |= {(estimator, at): value for at, value in enumerate(values)}
        return found

    def difference(k):
        other = side(k, 1)
        return {key: value - other[key] for key, value in side(k, 0).items()}

    _, values, z = reference.influence(difference if versus else lambda k: side(k, 0))
    both = np.column_stack([values, reference.standard_errors(z)])
    return dict(zip(ESTIMATORS, np.split(both, 4), strict=True))


def assert_model(model, wanted):
    predicted = model.predict(NEW, interval=True).select("estimate", "std_error").to_numpy()
    found = np.vstack([numbers(model.coefficients, ["estimate", "std_error"]), predicted])
    np.testing.assert_allclose(found[:, 0], wanted[:, 0], rtol=1e-7)
    np.testing.assert_allclose(found[:, 1], wanted[:, 1], rtol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("joint", marks=pytest.mark.everywhere),
        pytest.param("survey", marks=pytest.mark.everywhere),
        *["observational", "transport", "no-treatment", "transport-treated", "joint-all"],
        *["continuous-unnormalized", "three-samples", "trimmed", "survey-strata", "pooled"],
    ],
)
@pytest.mark.local
def test_coefficients_and_predictions(study, name):
    own, options, under = opened(study, name)
    for estimator, wanted in expected_fits(name).items():
        if estimator in ("ipw", "dr") or "trim" not in options:
            assert_model(own.fit(["x1"], under, estimator=estimator, **options), wanted)


@pytest.mark.local
@pytest.mark.parametrize("name", ["transport", "continuous"])
def test_a_model_of_the_effect(study, name):
    own, options, _ = opened(study, name)
    for estimator, wanted in expected_fits(name, versus=True).items():
        assert_model(own.fit(["x1"], 0, versus=1, estimator=estimator, **options), wanted)


@pytest.mark.local
def test_a_cell_model_is_the_mean_by_its_predictors(study):
    own, options, _ = opened(study, "survey")
    for estimator in ESTIMATORS[1:]:
        model = own.fit(cfsql.Cells(["sex", "ward"]), 0, estimator=estimator, **options)
        means = own.mean(0, by=["sex", "ward"], estimator=estimator, **options)
        np.testing.assert_allclose(numbers(model.coefficients), numbers(means))
        predicted = model.predict(means.to_polars().select("sex", "ward"), interval=True)
        np.testing.assert_allclose(predicted.to_numpy(), numbers(means))


@cache
def expected_means(name):
    reference = build(CASES[name], 300)[2]
    keys, values, z = reference.influence(lambda k: reference.targeted(k, 0))
    return dict(zip(keys, zip(values, reference.standard_errors(z), strict=True), strict=True))


@pytest.mark.local
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("by", marks=pytest.mark.everywhere),
        *["observational", "joint", "continuous-unnormalized", "observational-treated"],
        *["survey", "pooled", "pooled-continuous", "no-treatment", "three-arms"],
    ],
)
def test_targeted_means(study, name):
    own, options, under = opened(study, name, 300)
    rows = own.mean(under, estimator=TARGETED, **options).to_polars().to_dicts()
    assert len(rows) == len(expected_means(name))
    for row in rows:
        estimate, error = expected_means(name)[row["estimator"], row.get("sex", 0)]
        assert row["estimate"] == pytest.approx(estimate, rel=1e-7), row["estimator"]
        assert row["std_error"] == pytest.approx(error, rel=1e-5), row["estimator"]


@cache
def expected_calibration(name, edges, points):
    _, options, reference = build(CASES[name], 400)
    factual = options["setting"] == "observational"
    keys, values, z = reference.influence(
        lambda k: reference.calibration(k, 0, factual, edges, points), 1e-6
    )
    return dict(zip(keys, zip(values, reference.standard_errors(z), strict=True), strict=True))


@pytest.mark.local
@pytest.mark.parametrize("name", ["observational", "by", "survey", "continuous"])
def test_calibration(study, name):
    arguments, options, reference = build(CASES[name], 400)
    edges = (0, 0.45, 0.55, 1) if reference.binary else (0, 3, 6)
    result = study(**arguments).calibration("g", 0, bins=edges, estimator=ESTIMATORS, **options)
    table = result.to_polars().with_columns(pl.col("threshold").round(10))
    points = table.filter(metric="smooth")["threshold"].unique().sort()
    wanted = expected_calibration(name, edges, tuple(points))
    assert len(points) == 25
    assert table.height > 0.9 * len(wanted)
    for row in table.to_dicts():
        key = (row["estimator"], row["metric"], row.get("sex", 0), row["bin"] or row["threshold"])
        assert row["estimate"] == pytest.approx(wanted[key][0], rel=1e-6), key
        assert row["std_error"] == pytest.approx(wanted[key][1], rel=1e-4), key
