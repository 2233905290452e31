"""The exponential tilt, against the NumPy reference; and its tipping points."""

import io
from functools import cache

import duckdb
import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LinearRegression

import cfsql
from tests.helpers import ROLES, assert_same, numbers, one, simulate
from tests.reference import solve
from tests.test_against_reference import CASES, build
from tests.test_bootstrap import TIMES, drawn, spread  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")

ESTIMATORS = ["om", "ipw", "dr"]
FUNCTIONS = {None: lambda y: y, "ln(3 + y)": lambda y: np.log(3 + y)}
STACKED = ROLES | {"source": "s"}


@cache
def expected(name, function):
    reference = build(CASES[name])[2]
    keys, values, z = reference.influence(
        lambda k: reference.tilted(k, 0, -0.6, FUNCTIONS[function])[0]
    )
    return dict(zip(keys, zip(values, reference.standard_errors(z), strict=True), strict=True))


@pytest.mark.local
@pytest.mark.parametrize(
    ("name", "function"),
    [
        pytest.param("continuous", "ln(3 + y)", marks=pytest.mark.everywhere),
        ("transport", "ln(3 + y)"),
        *[(name, None) for name in ["observational", "by", "continuous-unnormalized", "trimmed"]],
        *[(name, None) for name in ["observational-treated", "cells-continuous", "three-samples"]],
        *[(name, None) for name in ["survey-strata", "no-treatment", "frequency-in-clusters"]],
    ],
)
def test_every_metric_and_its_error(study, name, function):
    arguments, options, reference = build(CASES[name])
    wanted = expected(name, function)
    options |= {"threshold": reference.threshold} if reference.binary else {}
    options |= {
        "metrics": list(dict.fromkeys(metric for _, metric, _ in wanted)),
        "estimator": ESTIMATORS,
    }
    under = 0 if arguments["treatment"] else None
    result = study(**arguments).evaluate("g", under, tilt=-0.6, tilt_function=function, **options)
    assert result.to_polars().height == len(wanted)
    for row in result.to_polars().to_dicts():
        key = (row["estimator"], row["metric"], row.get("sex", 0))
        assert row["estimate"] == pytest.approx(wanted[key][0], rel=1e-7), key
        assert row["std_error"] == pytest.approx(wanted[key][1], rel=1e-5, abs=1e-9), key


@pytest.mark.parametrize("name", ["observational", "continuous-unnormalized"])
def test_a_fit_and_its_bootstrap(name, drawn):  # noqa: F811
    arguments, options, reference = build(CASES[name], 400)
    arguments["covariates"] = ["x1", "x2", "ln(g / (1 - g))" if reference.binary else "g"]
    opened, x = cfsql.Study(**arguments), reference.x[:, :2]

    def coefficients(k):
        masses = reference.tilted(k, 0, 0.4)[1]
        return {
            (e, at): b
            for e in masses
            for at, b in enumerate(solve(x, *masses[e], reference.binary))
        }

    _, values, z = reference.influence(coefficients)
    fits = [opened.fit(["x1"], 0, estimator=e, tilt=0.4, **options) for e in ESTIMATORS]
    found = np.vstack([numbers(fit.coefficients, ["estimate", "std_error"]) for fit in fits])
    np.testing.assert_allclose(found, np.c_[values, reference.standard_errors(z)], rtol=1e-5)
    resampled = opened.fit(["x1"], 0, tilt=0.4, bootstrap=TIMES, **options).coefficients
    wanted = spread([coefficients(k) for k in drawn(reference.data["x1"])])
    assert one(resampled, term="x1")["std_error"] == pytest.approx(wanted["dr", 1], rel=1e-5)
    if not reference.binary:
        learned = opened.fit(
            ["x1"], 0, estimator="om", tilt=0.4, learner=LinearRegression(), **options
        )
        np.testing.assert_allclose(learned.predict({"x1": [0, 1]}), fits[0].predict({"x1": [0, 1]}))


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("setting", ["observational", "transport"])
def test_no_tilt_is_the_plain_result(binary, setting):
    opened = cfsql.Study(simulate(binary=binary), **STACKED)
    options = {"estimator": ESTIMATORS, "setting": setting}
    for ask in (lambda **o: opened.effect(1, **o), lambda **o: opened.calibration("h", 0, **o)):
        assert_same(ask(tilt=0, **options), ask(**options), tolerance=0)
        assert_same(ask(tilt=1e-9, **options), ask(**options), tolerance=1e-6)


def test_a_continuous_outcome_has_no_special_zero():
    data, options = simulate(binary=False), {"tilt": 0.5, "estimator": ESTIMATORS}
    low, high = (
        cfsql.Study(data, **ROLES | {"outcome": y}).mean(0, **options) for y in ("y", "y + 1000")
    )
    np.testing.assert_allclose(
        numbers(high), numbers(low) + np.array([1000, 0, 1000, 1000]), atol=1e-6
    )


def test_each_arm_has_its_own():
    opened = cfsql.Study(simulate(), **ROLES)
    table = opened.effect(1, tilt={1: [0.5, 1], "0": [-1, 0, 1]}).to_polars()
    assert table["metric"].value_counts().sort("metric")["count"].to_list() == [6, 5, 6, 6]
    means = {
        (arm, eta): one(opened.mean(arm, tilt=eta))["estimate"]
        for arm, eta in [(1, 0.5), (0, -1), (0, 0)]
    }
    (row,) = table.filter(metric="difference", tilt=0.5, tilt_versus=-1).to_dicts()
    assert row["estimate"] == pytest.approx(means[1, 0.5] - means[0, -1])
    alone = one(opened.effect(1, tilt={1: 0.5}), metric="difference")
    assert alone["estimate"] == pytest.approx(means[1, 0.5] - means[0, 0])
    together = opened.effect(1, tilt=[1, 2]).to_polars().filter(metric="difference", tilt=1)
    assert together["estimate"].item() == pytest.approx(
        table.filter(metric="difference", tilt=1, tilt_versus=1)["estimate"].item()
    )


def test_a_large_tilt_reaches_the_bounds_that_need_no_assumption():
    data = simulate()
    found = numbers(cfsql.Study(data, **ROLES).mean(0, tilt=[-25, 25]), ["estimate"]).ravel()
    seen = (data["y"] * (1 - data["a"])).mean()
    np.testing.assert_allclose(found, [seen, seen + data["a"].mean()], rtol=1e-6)


def test_a_grid_reuses_the_fits(monkeypatch):
    opened = cfsql.Study(simulate(), **STACKED)
    opened.evaluate("g", 0)
    monkeypatch.setattr("cfsql.nuisance.glm.fit", None)
    assert opened.evaluate("g", 0, tilt=np.linspace(-1, 1, 21)).to_polars().height == 42


def test_the_tipping_point():
    data = simulate(3000)
    opened = cfsql.Study(data, **ROLES)
    result = opened.effect(1, tilt={1: np.linspace(-1, 2.5, 8)}, by="sex")
    points = result.tipping_point().filter(metric="difference")
    assert points.height == 6
    for point in points.to_dicts():
        there = opened.effect(1, tilt={1: point["tilt"]}, by="sex")
        assert one(there, metric="difference", sex=point["sex"])[point["bound"]] == pytest.approx(
            0, abs=1e-4
        )
        # Only the untreated have an unseen outcome under treatment.
        means = (
            one(own, metric="mean", under="1", sex=point["sex"])["estimate"]
            for own in (
                opened.mean(1, tilt=eta, by="sex", estimator="om") for eta in (0, point["tilt"])
            )
        )
        unseen = 1 - data.filter(sex=point["sex"])["a"].mean()
        assert point["shift"] == pytest.approx(np.diff(list(means)).item() / unseen, abs=2e-4)
    assert sum("Tipping point" in n and "difference in risk of +0." in n for n in result.notes) >= 4
    means = opened.mean(0, tilt=[-1, 0, 1])
    assert means.tipping_point(one(means, tilt=0)["estimate"]).filter(bound="estimate")[
        "tilt"
    ].item() == pytest.approx(0, abs=1e-9)
    assert "no tipping point" in opened.effect(1, tilt={1: [-2, -1]}).notes[-1]


@pytest.mark.parametrize("tilt", [0.5, [-1, 0, 1], {0: [0, 1]}, {0: [0, 1], 1: [0, 1]}])
def test_plots(tilt):
    cfsql.Study(simulate(), **ROLES).effect(1, tilt=tilt, by="sex").plot().savefig(io.BytesIO())


def test_a_tilt_that_few_rows_carry():
    result = cfsql.Study(simulate(binary=False), **STACKED).mean(0, tilt=[0, 0.2, 4])
    assert any("From a tilt of ±4" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("roles", "options", "message"),
    [
        ({}, {"setting": "joint"}, "cannot go with `setting='joint'`"),
        ({}, {"population": "all"}, "cannot go with `population='all'`"),
        ({}, {"estimator": ["dr", "naive"]}, "not with `naive`"),
        ({}, {"estimator": "tmle"}, "not with `tmle`"),
        ({}, {"tilt": [0, np.nan]}, "finite"),
        ({}, {"tilt": {1: 1}}, "does not use"),
        ({}, {"tilt": range(1000)}, "from 1 to 500"),
        ({}, {"tilt": None, "tilt_function": "y"}, "needs a `tilt`"),
        ({}, {"tilt_function": "y * x1"}, "arithmetic on `y`"),
        ({}, {"tilt_function": np.log}, "arithmetic on `y`"),
        ({}, {"tilt_function": "ln(y)"}, "missing or infinite"),
        ({"outcome": "w + x1 * 100", "covariates": ["x2"]}, {}, "too strong"),
        ({"outcome_model": cfsql.GLM(family="gaussian")}, {}, "a logistic model"),
        ({"outcome": "h", "outcome_model": LinearRegression()}, {}, "a regression or `Cells`"),
    ],
)
def test_bad_tilts(roles, options, message):
    with pytest.raises(cfsql.Error, match=message):
        cfsql.Study(simulate(), **STACKED | roles).mean(0, **{"tilt": 1} | options)


def test_verbs_that_take_one_tilt_or_none():
    opened = cfsql.Study(simulate().with_columns(pl.col("a").cast(bool)), **ROLES)
    with pytest.raises(cfsql.SpecificationError, match="one `tilt` for each arm"):
        opened.fit(["x1"], False, tilt=[0, 1])
    for verb in (opened.balance, opened.overlap, opened.benchmark):
        with pytest.raises(cfsql.SpecificationError, match="`tilt` has no meaning"):
            verb(False, tilt=1)


@pytest.mark.parametrize("binary", [True, False])
def test_the_sql_of_a_transported_tilt_gives_its_numbers(tmp_path, binary):
    simulate(binary=binary).write_parquet(path := tmp_path / "stack.parquet")
    result = cfsql.Study(path, **STACKED).effect(1, 0, tilt=[0, 0.5], estimator=ESTIMATORS)
    found = duckdb.sql(result.sql).pl()["estimate"]
    np.testing.assert_allclose(found, result.to_polars()["estimate"], rtol=1e-9)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize(
    "tilt", [{1: [-10, 0, 10]}, {1: [0, 0.1], 0: [-5, 0, 5]}, {1: [-2, 2], 0: [-2, 2]}]
)
def test_a_coarse_grid_finds_the_true_tipping_points_of_either_arm(binary, tilt):
    study = cfsql.Study(simulate(binary=binary), **STACKED)
    tilt = {arm: [own / (1 if binary else 4) for own in grid] for arm, grid in tilt.items()}
    result = study.effect(1, 0, tilt=tilt)
    assert set(result.to_polars().filter(under="1")["tilt"]) == set(tilt[1])
    points = result.tipping_point().filter(metric="difference")
    assert "estimate" in points["bound"]
    for bound, *tilts in points["bound", "tilt", "tilt_versus"].rows():
        there = study.effect(1, 0, tilt=dict(zip([1, 0], tilts, strict=True)))
        row = one(there, metric="difference")
        assert abs(row[bound]) < 0.02 * row["std_error"]
    with pytest.raises(cfsql.SpecificationError, match="value"):
        result.tipping_point("a")
