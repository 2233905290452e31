"""One source against the other, and against a published estimate."""

import io
from functools import cache

import numpy as np
import polars as pl
import pytest
from scipy import stats

import cfsql
from benchmarks import worlds
from tests.helpers import ESTIMATORS, NUMBERS, ROLES, numbers, one, simulate
from tests.reference import expit, solve
from tests.test_against_reference import CASES, build

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")

STACKED = ROLES | {"source": "s"}
SOURCES = ("transport", "observational")


def references(name, n=200):
    return [build(CASES[name] | {"setting": setting}, n)[2] for setting in (*SOURCES, "joint")]


@cache
def expected(name):
    *sides, joint = references(name)

    def gaps(k):
        first, second = (own.estimates(k, 0, own.setting == "observational") for own in sides)
        return {key: first[key] - second[key] for key in first if key[1] in ("mean", "mse", "auc")}

    keys, values, z = joint.influence(gaps)
    return dict(zip(keys, zip(values, joint.standard_errors(z), strict=True), strict=True))


@pytest.mark.local
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("survey", marks=pytest.mark.everywhere),
        *["by", "continuous", "three-samples", "joint-trial", "joint-treated", "cells"],
    ],
)
def test_differences_and_their_errors(study, name):
    arguments, options, _ = build(CASES[name])
    wanted, _ = expected(name), options.pop("setting")
    options |= {"estimator": ESTIMATORS, "metrics": list(dict.fromkeys(key[1] for key in wanted))}
    table = study(**arguments).benchmark(0, predictions="g", **options).to_polars()
    assert table.height == 4 * len(wanted)
    for row in table.filter(setting="difference").to_dicts():
        key = (row["estimator"], row["metric"], row.get("sex", 0))
        assert (row["estimate"], row["std_error"]) == pytest.approx(wanted[key], rel=1e-5), key


@pytest.mark.parametrize("samples", [2, 3])
def test_each_setting_is_its_own_analysis(samples):
    data = simulate(900, samples=samples)
    parts = {
        role: data.filter(s=s)
        for s, role in enumerate(["observational", "trial", "target"][:samples])
    }
    opened = cfsql.Study(**parts, **ROLES | {"covariates": ["spline(x1, 3)", "ward"]}, weights="w")
    metrics, options = ["mean", "difference", "ratio"], {"estimator": ["dr", "tmle"], "by": "sex"}
    table = opened.benchmark(1, 0, metrics=metrics, **options).to_polars()
    errors = []
    for setting in (*SOURCES, "joint"):
        wanted = (
            opened.effect(1, setting=setting, **options)
            .to_polars()
            .filter(pl.col("metric").is_in(metrics))
        )
        np.testing.assert_allclose(
            table.filter(setting=setting)[*NUMBERS, "n"], wanted[*NUMBERS, "n"], rtol=1e-7
        )
        errors.append(wanted["std_error"].to_numpy())
    np.testing.assert_allclose(
        table.filter(setting="joint")["precision_gain"], (np.minimum(*errors[:2]) / errors[2]) ** 2
    )
    first, second, ratio = (
        table.filter(metric="ratio", setting=s)["estimate"] for s in (*SOURCES, "ratio")
    )
    np.testing.assert_allclose(ratio, first / second)


def test_verdicts():
    data = simulate(20_000)
    shifted = data.with_columns(y=pl.when(s=0).then(pl.col("y") * (pl.col("f") > 1)).otherwise("y"))

    def verdict(own, **options):
        row = one(cfsql.Study(own, **STACKED).benchmark(0, **options), setting="difference")
        assert row["p_value"] == pytest.approx(
            2 * stats.norm.sf(abs(row["estimate"]) / row["std_error"])
        )
        return row["verdict"]

    assert [verdict(data, margin=m) for m in (0.1, 0.001, None)] == [
        "agree",
        "inconclusive",
        "inconclusive",
    ]
    assert [verdict(shifted, margin=m) for m in (0.3, {"mean": 0.1}, None)] == [
        "agree",
        "disagree",
        "disagree",
    ]
    for own, disagrees in [(data, False), (shifted, True)]:
        opened = cfsql.Study(own, **STACKED)
        for result in [
            opened.mean(0, setting="joint"),
            opened.evaluate("g", 0, setting="joint"),
            opened.fit(["x1"], 0, setting="joint"),
        ]:
            assert (
                any("disagree on the mean under 0" in text for text in result.warnings) == disagrees
            )


def test_a_joint_analysis_with_one_arm_outside_the_trial():
    data = simulate().filter((pl.col("s") == 1) | (pl.col("a") == 0))
    assert (
        one(cfsql.Study(data, **STACKED).effect(1, setting="joint"), metric="difference")[
            "std_error"
        ]
        > 0
    )


def test_against_a_published_estimate():
    opened = cfsql.Study(simulate(), **ROLES)
    own = opened.effect(1)
    result, plain = (
        opened.benchmark(1, 0, against=(-0.1, -0.2, 0), margin=0.3),
        one(own, metric="difference"),
    )
    row = one(result, setting="difference")
    assert row["estimate"] == pytest.approx(plain["estimate"] + 0.1)
    assert row["std_error"] == pytest.approx(np.hypot(plain["std_error"], 0.1 / 1.959964))
    assert (row["verdict"], one(result, setting="published")["conf_low"]) == ("agree", -0.2)
    published = {"estimate": 2, "conf_low": 1.6, "conf_high": 2.5, "confidence": 0.9}
    row = one(
        opened.benchmark(1, 0, against=published, metrics="ratio", margin=1.2), setting="ratio"
    )
    plain = one(own, metric="ratio")
    error = np.hypot(plain["std_error"] / plain["estimate"], np.log(1.25) / 1.644854)
    assert row["conf_high"] == pytest.approx(plain["estimate"] / 2 * np.exp(1.959964 * error))
    assert row["verdict"] == "disagree"
    assert (
        one(
            opened.benchmark(0, predictions="g", metrics="auc", against=(0.7, 0.6, 0.8)),
            setting="published",
        )["model"]
        == "g"
    )


@pytest.mark.local
def test_a_prediction_model(study):
    arguments, _, _ = build(CASES["survey"], 300)
    *sides, joint = references("survey", 300)
    x, at = joint.x[:, :2], np.array([-1.0, 0, 1, 2])

    def gaps(k):
        betas = [solve(x, *own.masses(k, 0)["dr"][:2], True) for own in sides]
        first, second = (np.r_[beta, expit(beta[0] + beta[1] * at)] for beta in betas)
        return dict(enumerate(first - second))

    _, values, z = joint.influence(gaps)
    covariance = joint.covariance(z)
    arguments["covariates"] = ["x1", "x2", "ln(g / (1 - g))"]
    result = study(**arguments).benchmark(0, predictors=["x1"], at={"x1": at}, margin=0.9)
    wald, *rows = result.to_polars().filter(setting="difference").to_dicts()
    np.testing.assert_allclose([row["estimate"] for row in rows], values, rtol=1e-6)
    np.testing.assert_allclose(
        [row["std_error"] for row in rows], np.sqrt(np.diag(covariance)), rtol=1e-5
    )
    assert wald["estimate"] == pytest.approx(
        values[:2] @ np.linalg.solve(covariance[:2, :2], values[:2]), 1e-4
    )
    pointwise, *_, band = [(row["conf_high"] - row["estimate"]) / row["std_error"] for row in rows]
    assert 1.1 < band / pointwise < 1.4
    assert wald["verdict"] == "agree"


def test_the_band_of_a_line_is_scheffes():
    """Over all values of one predictor, the largest error is the root of a chi-square."""
    opened = cfsql.Study(simulate(2000, binary=False), **STACKED)
    at = {"x1": np.tan(np.linspace(-1.55, 1.55, 60))}
    table = (
        opened.benchmark(1, 0, predictors=["x1"], at=at).to_polars().filter(setting="difference")
    )
    row = table.row(-1, named=True)
    assert (row["conf_high"] - row["estimate"]) / row["std_error"] == pytest.approx(
        stats.chi2.ppf(0.95, 2) ** 0.5, rel=0.01
    )
    assert table["p_value"][0] == pytest.approx(stats.chi2.sf(table["estimate"][0], 2))


def test_a_model_that_differs_only_in_slope_is_found():
    data = worlds.clinic(np.random.default_rng(0), 20_000, binary=False)
    data = data.with_columns(y=pl.col("y") + 0.3 * pl.col("x1") * pl.col("s"))
    opened = cfsql.Study(data, **STACKED | {"covariates": ["x1", "male", "x2"]})
    assert one(opened.benchmark(0, margin=0.15), setting="difference")["verdict"] == "agree"
    wald = one(opened.benchmark(0, predictors=["x1"], margin=0.15), metric="wald")
    assert (wald["verdict"], wald["p_value"] < 1e-6) == ("disagree", True)


def test_row_order_labels_and_the_bootstrap():
    data = simulate(2000)
    other = data.reverse().with_columns(
        pl.col("a").replace_strict({0: "z", 1: "b"}), pl.col("w") * 3
    )
    first, second = (cfsql.Study(own, weights="w", **STACKED) for own in (data, other))
    for options in ({}, {"predictors": ["x1", "sex"]}):
        wanted = numbers(first.benchmark(1, 0, **options))
        np.testing.assert_allclose(
            numbers(second.benchmark("b", "z", **options)), wanted, rtol=1e-6
        )
        found = numbers(first.benchmark(1, 0, bootstrap=600, **options))
        np.testing.assert_allclose(found[:, 1], wanted[:, 1], rtol=0.12)


@pytest.mark.parametrize(
    "options",
    [
        {"by": "sex"},
        {"predictors": ["x1", "sex"]},
        {"predictors": ["ward"]},
        {"against": (0, -1, 1)},
    ],
    ids=str,
)
def test_plots_and_scripts(options):
    result = cfsql.Study(simulate(), **STACKED).benchmark(1, 0, margin=0.1, **options)
    result.plot().savefig(io.BytesIO())
    assert "SELECT" in result.sql


@pytest.mark.parametrize(
    ("roles", "options", "message"),
    [
        ({"source": None}, {}, "give a published estimate"),
        ({}, {"setting": "joint"}, "takes no `setting`"),
        ({}, {"margin": -1}, "above 0"),
        ({}, {"margin": {"auc": 1}}, "`margin` cannot be 'auc'"),
        ({}, {"versus": 1, "metrics": "ratio", "margin": 0.1}, "ratio above 1"),
        ({}, {"metrics": "auc"}, "`metrics` cannot be 'auc'"),
        ({}, {"against": 0.3}, r"\(estimate, low, high\)"),
        ({}, {"against": (0.1, 0.3, 0.5)}, "estimate first"),
        ({}, {"against": (0.3, 0.1, 0.5), "by": "sex"}, "one estimate"),
        ({}, {"predictors": ["x1"], "by": "sex"}, "no `by`"),
        ({}, {"predictors": ["x1"], "predictions": "g"}, "cannot go with `predictors`"),
        ({}, {"at": {"x1": 1}}, "`at` needs `predictors`"),
        ({"outcome": "CASE WHEN s = 1 THEN y END"}, {}, "is missing.*target rows"),
    ],
)
def test_bad_questions(roles, options, message):
    with pytest.raises(cfsql.Error, match=message):
        cfsql.Study(simulate(), **STACKED | roles).benchmark(0, **options)


def test_each_result_lists_its_assumptions():
    opened = cfsql.Study(simulate(), **STACKED)

    def names(result):
        assert all(text in repr(result) for text in result.assumptions)
        return {text.partition(":")[0] for text in result.assumptions} - {
            "Consistency",
            "Positivity",
            "Models",
        }

    trial, confounding = {"Randomisation", "Transportability"}, {"No unmeasured confounding"}
    assert names(opened.effect(1)) == trial
    assert names(opened.roc("g", 0, setting="observational")) == confounding
    assert names(opened.fit(["x1"], 0, setting="joint").coefficients) == trial | confounding
    assert names(opened.mean(0, population="trial")) == {"Randomisation"}
    assert names(cfsql.Study(simulate(), outcome="y").mean()) == {"Sampling"}
    assert "except as the tilt says" in " ".join(opened.mean(0, tilt=1).assumptions)


def test_the_common_support_is_where_both_sources_reach():
    data = simulate(1500).filter((pl.col("s") == 0) | (pl.col("x1") > 0))
    study = cfsql.Study(data, **STACKED)
    alone = one(study.mean(1, common_support=True))["n"]
    compared = one(study.benchmark(1, common_support=True), setting="transport")["n"]
    assert 0.9 * alone < compared <= alone < 0.75 * data.height


def test_curves_do_not_agree_where_there_are_no_data():
    study = cfsql.Study(simulate(), **STACKED)
    table = study.benchmark(1, predictors=["x1"], at={"x1": [0, 100]}, margin=0.9).to_polars()
    assert table["verdict"].drop_nulls().to_list() == ["inconclusive", "agree", "inconclusive"]


def test_many_comparisons_seldom_raise_a_false_alarm():
    results = [
        cfsql.Study(simulate(1500, seed), **STACKED).benchmark(1, 0, by=["ward", "sex"])
        for seed in range(20)
    ]
    assert sum("disagree" in result.to_polars()["verdict"] for result in results) > 5
    assert sum("an assumption" in " ".join(result.warnings) for result in results) <= 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metrics": "odds_ratio", "against": (0, -1, 1)}, "above 0"),
        ({"metrics": ["difference", "ratio"], "margin": 1.25}, "dict"),
    ],
)
def test_comparisons_with_no_meaning_are_refused(options, cause):
    with pytest.raises(cfsql.SpecificationError, match=cause):
        cfsql.Study(simulate(), **STACKED).benchmark(1, 0, **options)
