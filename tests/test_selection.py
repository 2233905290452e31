"""Each way to weight a sample to a survey, against plain NumPy and finite differences."""

from functools import cache

import numpy as np
import polars as pl
import pytest

import cfsql
from tests.helpers import NUMBERS, ROLES, assert_same, one, simulate
from tests.reference import expit

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")

SMOOTH = ["valliant_dever", "elliott", "chen_li_wu", "calibration"]
DATA = simulate(240, binary=False)
TRIAL, SURVEY = DATA.filter(s=1), DATA.filter(s=0)
UNTREATED = {"outcome": "y", "covariates": ["x1", "x2"]}
S, Y, W = (DATA[name].to_numpy() for name in ("s", "y", "w"))
X = np.c_[np.ones(len(S)), DATA["x1", "x2"].to_numpy()]


def survey(data=SURVEY, **design):
    return cfsql.Source(data, **{"weights": "w", "strata": "stratum", "cluster": "site"} | design)


def root(family, observed, weight, start=0.0):
    """The fitted values that solve sum x (observed - weight * fitted) = 0."""
    beta = np.array([start, 0, 0])
    for _ in range(30):
        fitted = expit(X @ beta) if family == "logit" else np.exp(X @ beta)
        slope = fitted * (1 - fitted) if family == "logit" else fitted
        beta += np.linalg.solve(X.T * weight * slope @ X, X.T @ (observed - weight * fitted))
    return fitted


def pseudo_weights(method, k):
    own, others = k * S, k * (1 - S)
    if method == "valliant_dever":
        return 1 / root("logit", own, k * W)
    if method == "chen_li_wu":
        return 1 / root("logit", own, others * W, -4.0)
    if method == "calibration":
        return root("log", others * W, own, 4.0)
    if method == "elliott":
        return (1 / root("logit", own, k) - 1) * root("log", others * W, others, 4.0)
    score = root("logit", own, own + others * W * others.sum() / (others @ W))
    distances = np.where(S == 1, np.abs(score[:, None] - score), np.inf)
    return np.bincount(distances.argmin(axis=1), others * W, len(S))


def estimates(method, k):
    r, t = k * S * pseudo_weights(method, k), k * (1 - S) * W
    mu = X @ np.linalg.solve(X.T * k * S @ X, X.T @ (k * S * Y))
    return np.array([r @ Y / r.sum(), t @ mu / t.sum() + r @ (Y - mu) / r.sum()])


def design_errors(influence):
    units = DATA.with_row_index().with_columns(
        unit=pl.when(s=1).then("index").otherwise("site"), z=influence
    )
    totals = units.group_by("s", "stratum", "unit").agg(pl.sum("z"))
    return totals.group_by("s", "stratum").agg(pl.var("z") * pl.len())["z"].sum() ** 0.5


@cache
def expected(method):
    steps = 1e-5 * np.eye(len(S))
    slopes = np.array([estimates(method, 1 + h) - estimates(method, 1 - h) for h in steps]) / 2e-5
    return estimates(method, np.ones(len(S))), [design_errors(z) for z in slopes.T]


@pytest.mark.local
@pytest.mark.parametrize("method", SMOOTH)
def test_estimates_and_errors_match_the_reference(study, method):
    opened = study(trial=TRIAL, target=survey(), selection=method, **UNTREATED)
    found = opened.mean(estimator=["ipw", "dr"]).to_polars()
    values, errors = expected(method)
    np.testing.assert_allclose(found["estimate"], values, rtol=1e-8)
    np.testing.assert_allclose(found["std_error"], errors, rtol=1e-5)


def test_matching_gives_each_weight_to_the_nearest_score(study):
    opened = study(trial=TRIAL, target=survey(), selection="matching", **UNTREATED)
    found = opened.mean(estimator=["ipw", "dr"]).to_polars()
    np.testing.assert_allclose(found["estimate"], estimates("matching", np.ones(len(S))), rtol=1e-8)


@pytest.mark.local
def test_tied_matches_share_the_weight(study):
    roles = {"outcome": "y", "covariates": ["ward"], "trial": TRIAL, "target": survey()}
    matched = study(selection="matching", **roles).mean(estimator="ipw")
    assert_same(matched, study(**roles).mean(estimator="om"), ["estimate", "std_error"], 1e-6)


@pytest.mark.parametrize("method", [*SMOOTH, "matching"])
def test_row_order_and_the_names_of_arms_do_not_matter(method):
    def effect(data, *arms):
        sides = {"trial": data.filter(s=1), "target": survey(data.filter(s=0))}
        study = cfsql.Study(**sides, selection=method, **ROLES)
        return study.effect(*arms, estimator=["ipw", "dr", "tmle"])

    changed = DATA.reverse().with_columns(pl.col("a").replace_strict({0: "usual", 1: "new"}))
    assert_same(effect(changed, "new", "usual"), effect(DATA, 1, 0), tolerance=1e-7)


@pytest.mark.parametrize("method", ["elliott", "calibration", "matching"])
def test_the_scale_of_the_weights_does_not_matter(method):
    scaled = survey(SURVEY.with_columns(pl.col("w") / 1000))
    each = [
        cfsql.Study(trial=TRIAL, target=t, selection=method, **ROLES) for t in (scaled, survey())
    ]
    assert_same(*(study.effect(1, 0, estimator=["ipw", "dr"]) for study in each), tolerance=1e-7)


@pytest.mark.local
def test_published_means_give_the_estimate_of_the_rows(study):
    weights = SURVEY["w"] / SURVEY["w"].sum()
    shares = {own: weights.filter(SURVEY["ward"] == own).sum() for own in set(SURVEY["ward"])}
    means = cfsql.Means({"x1": SURVEY["x1"].dot(weights), "ward": shares})
    roles = {"trial": TRIAL, "outcome": "y", "treatment": "a", "covariates": ["x1", "ward"]}
    found, wanted = (
        study(target=target, selection="calibration", **roles).effect(
            1, 0, estimator=["om", "ipw", "dr"]
        )
        for target in (means, survey())
    )
    assert_same(found, wanted, ["estimate"], 1e-7)
    assert "exact" in " ".join(found.notes)


def test_the_error_against_published_means_is_that_of_the_residuals():
    means = {"x1": 0.4, "x2": -0.2}
    row = one(
        cfsql.Study(trial=TRIAL, target=cfsql.Means(means), outcome="y").mean(estimator="ipw")
    )
    r = S * root("log", np.linalg.lstsq(X.T, [1, *means.values()])[0], S, -5.0)
    residuals = Y - X @ np.linalg.solve(X.T * r @ X, X.T @ (r * Y))
    assert row["estimate"] == pytest.approx(r @ Y)
    assert row["std_error"] == pytest.approx(design_errors(r * residuals), rel=1e-6)


def test_the_model_assisted_mean():
    frame = DATA.with_columns(chance=0.3 + 0.4 * (pl.col("x1") > 0))
    roles = {"source": "s", "selection_model": cfsql.Known("chance"), **UNTREATED}
    row = one(cfsql.Study(frame, **roles).mean(population="all", normalize=False))
    mu = X @ np.linalg.lstsq(X[S == 1], Y[S == 1])[0]
    assert row["estimate"] == pytest.approx(np.mean(mu + S * (Y - mu) / frame["chance"].to_numpy()))
    assert np.isfinite([row[name] for name in NUMBERS]).all()


MEANS = cfsql.Means({"x1": 0.1, "x2": 0})


@pytest.mark.parametrize(
    ("roles", "options", "cause"),
    [
        ({"target": SURVEY, "selection": "chen_li_wu"}, {}, "needs the target's survey `weights`"),
        ({"target": survey(weights="w / 50"), "selection": "valliant_dever"}, {}, "add up to"),
        ({"target": survey(weights="NULLIF(f, 1)")}, {}, "NULLIF"),
        ({"target": survey(cluster="stratum")}, {}, "one cluster"),
        ({"target": survey(), "selection": "nearest"}, {}, "selection"),
        ({"target": survey(), "selection": "matching"}, {"bootstrap": 50}, "not valid"),
        ({"target": survey(), "selection": "elliott"}, {"population": "all"}, "separate target"),
        ({"target": MEANS, "outcome": "y > 3"}, {}, "cannot standardize"),
        ({"target": MEANS, "outcome_model": ["x1 * x2"]}, {}, "does not follow"),
        ({"target": MEANS, "selection": "odds"}, {}, "calibration"),
        ({"target": MEANS}, {"by": "sex"}, "only its means"),
        ({"target": cfsql.Means({"x1": 9, "x2": 0})}, {}, "`x1`.*beyond"),
        ({"target": cfsql.Means({"sex": {"f": 0.4}}), "covariates": None}, {}, "spelling"),
        ({"target": cfsql.Means({"x1": 0})}, {}, "no mean of `x2`"),
    ],
)
def test_what_cannot_work_is_refused_by_name(roles, options, cause):
    with pytest.raises(cfsql.Error, match=cause):
        cfsql.Study(trial=TRIAL, **UNTREATED | roles).mean(**options)
