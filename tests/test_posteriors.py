"""Estimators from posterior draws, against plain NumPy; the samplers; and ignorability."""

import io

import numpy as np
import polars as pl
import pytest
from scipy import stats

import cfsql
from benchmarks import populations
from cfsql.analyses import drawn
from cfsql.inference.pooling import split_r_hat
from cfsql.nuisance import bart
from cfsql.nuisance.bayes import BayesianRegression
from cfsql.nuisance.posteriors import Posterior
from tests.helpers import ROLES, assert_same, one, simulate
from tests.test_selection import (
    DATA,
    SURVEY,
    TRIAL,
    S,
    W,
    X,
    Y,
    design_errors,
    pseudo_weights,
    survey,
)

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")

A = DATA["a"].to_numpy()
EVERY = ["sate", "wvd", "we1", "we2", "pred", "om", "dr", "pencomp"]
SMALL = cfsql.BART(draws=60, burn_in=30, chains=2, trees=15)


def opened(study=cfsql.Study, data=DATA, model=None, **roles):
    samples = {"trial": data.filter(s=1), "target": survey(data.filter(s=0))}
    return study(**samples | ROLES | {"outcome_model": model or cfsql.Bayes(draws=200)} | roles)


def differences(result, estimator):
    return result.draws.filter(estimator=estimator, metric="difference")["value"].to_numpy()


@pytest.fixture
def posteriors(monkeypatch):
    """Each one that is sampled, in order."""
    found, sample = [], drawn.posterior_of
    monkeypatch.setattr(drawn, "posterior_of", lambda *a: found.append(sample(*a)) or found[-1])
    return found


def effect_of(estimator, treated, untreated, only_treated, k):
    """With each row counted k times. The predictions may be draws x rows."""
    imputed = np.where(A == 1, Y - untreated, treated - Y)
    weights = S if estimator in ("sate", "wvd", "we1") else (1 - S) * W
    if method := {"wvd": "valliant_dever", "we1": "elliott"}.get(estimator):
        weights = S * pseudo_weights(method, k * np.where(S, 1, A if only_treated else 1))
    weights = k * weights * (A if only_treated else 1)
    return (treated - untreated if estimator == "om" else imputed) @ weights / weights.sum()


def rubins_error(estimator, treated, untreated, only_treated):
    some = ((np.arange(drawn.COLUMNS) + 0.5) * len(treated) / drawn.COLUMNS).astype(int)

    def working(arm, means, k):
        own = k * S * (arm == A)
        return X @ np.linalg.solve(X.T * own @ X, X.T @ (own * (Y - means[some].mean(axis=0))))

    def versions(k):
        each = [
            np.vstack(
                [means[some], means[some[0]] + working(arm, means, k) - working(arm, means, 1)]
            )
            for arm, means in [(1, treated), (0, untreated)]
        ]
        return effect_of(estimator, *each, only_treated, k)

    steps = 1e-5 * np.eye(len(S))
    z = np.array([versions(1 + h) - versions(1 - h) for h in steps]).T / 2e-5
    *within, moving = (design_errors(own) ** 2 for own in z)
    between = effect_of(estimator, treated, untreated, only_treated, 1.0).var(ddof=1)
    factor = moving / (within[0] + ((z[-1] - z[0]) ** 2).sum())
    return (factor * (np.mean(within) + (1 + 1 / len(treated)) * between)) ** 0.5


@pytest.mark.local
@pytest.mark.parametrize(
    ("model", "population"),
    [
        pytest.param(None, "treated", marks=pytest.mark.everywhere),
        (None, "target"),
        (SMALL, "target"),
    ],
)
def test_each_draw_and_rubins_rule(study, posteriors, model, population):
    estimators = ["om", "sate", "wvd", "we1", "pred"]
    result = opened(study, model=model).effect(1, estimator=estimators, population=population)
    treated, untreated = (own.means(X[:, 1:].T) for own in posteriors)
    for estimator in estimators:
        arguments = (estimator, treated, untreated, population == "treated")
        values = effect_of(*arguments, 1.0)
        np.testing.assert_allclose(differences(result, estimator), values, atol=2e-6)
        row = one(result, estimator=estimator, metric="difference")
        assert row["estimate"] == pytest.approx(values.mean(), abs=2e-6)
        assert row["std_error"] == pytest.approx(rubins_error(*arguments), rel=1e-4)


@pytest.mark.parametrize("design", ["by site", "within sites", "survey", "none"])
def test_clusters_count_as_they_do_in_the_sandwich(design):
    rng, data = np.random.default_rng(0), simulate(3000, binary=False)
    site = rng.integers(40, size=data.height)
    shift, s = rng.normal(size=40)[site], data["s"].to_numpy()
    data = data.with_columns(site=site, x1=pl.col("x1") + shift * (1 - s) * (design == "survey"))
    data = data.with_columns(a=site % 2 if design == "by site" else pl.col("a"))
    data = data.with_columns(y=pl.col("y") + shift * s + 2 * pl.col("a") * pl.col("x1"))
    roles = {"trial": cfsql.Source(data.filter(s=1), cluster="site" if "site" in design else None)}
    roles["target"] = cfsql.Source(data.filter(s=0), cluster="site" if design == "survey" else None)
    found, wanted = (
        opened(model=model, **roles)
        .effect(1, estimator=own)
        .to_polars()
        .filter(metric="difference")
        for model, own in [
            (cfsql.Bayes(), ["om", "we1", "we2"]),
            (cfsql.GLM(), ["om", "dr", "ipw"]),
        ]
    )
    assert found["std_error"][0] == pytest.approx(wanted["std_error"][0], rel=0.1)
    assert (
        found["std_error"][1:]
        .is_between(0.9 * wanted["std_error"].min(), 1.1 * wanted["std_error"].max())
        .all()
    )


def test_arms_with_the_same_outcomes_have_their_own_draws():
    counts = pl.DataFrame({"a": [0, 0, 1, 1], "y": [0, 1, 0, 1], "f": [70, 30, 70, 30]})
    study = cfsql.Study(
        counts,
        outcome="y",
        treatment="a",
        covariates=[],
        frequency="f",
        outcome_model=cfsql.Bayes(),
    )
    row = one(study.effect(1, estimator="om"), metric="difference")
    assert row["std_error"] == pytest.approx((2 * 0.21 / 100) ** 0.5, rel=0.1)


def test_a_ratio_of_few_events_keeps_to_its_draws():
    data = simulate().with_row_index()
    events = data.filter(s=1, a=0)["index"][:3].implode()
    data = data.with_columns(y=pl.when(a=0).then(pl.col("index").is_in(events)).otherwise("y"))
    result = opened(data=data, model=cfsql.Bayes()).effect(1, estimator="om")
    row, draws = one(result, metric="ratio"), result.draws.filter(metric="ratio")["value"]
    width = draws.quantile(0.975) / draws.quantile(0.025)
    assert np.log(row["conf_high"] / row["conf_low"]) == pytest.approx(np.log(width), rel=0.25)


def test_only_the_outcomes_that_are_used_must_be_there():
    gappy = SURVEY.with_columns(y=pl.when(a=1).then("y"))
    study = opened(target=survey(gappy), missing="drop")
    assert_same(study.ignorability(1), opened().ignorability(1))
    with pytest.raises(cfsql.DataError, match="`y` is missing"):
        study.effect(1, estimator=["om", "pred"])


@pytest.mark.parametrize("binary", [True, False])
def test_with_many_rows_the_draws_give_the_sandwich(binary):
    data = simulate(6000, binary=binary)
    found, wanted = (
        opened(data=data, model=model).effect(1, estimator=["om", "dr"]).to_polars()
        for model in (cfsql.Bayes(draws=4000), cfsql.GLM())
    )
    assert ((found["estimate"] - wanted["estimate"]).abs() < 0.1 * wanted["std_error"]).all()
    np.testing.assert_allclose(found["std_error"], wanted["std_error"], rtol=0.1)


def test_we2_reweights_each_draw(posteriors):
    study = opened(model=cfsql.Bayes(draws=1000))
    result = study.effect(1, estimator=["we1", "we2"], population="treated", interval="rubin")
    untreated, membership = dict.fromkeys(posteriors)
    chances, k = membership.means(X[:, 1:].T), np.where(S, 1, A)
    odds = 1 / chances - 1
    weights = S * A * pseudo_weights("elliott", k) * odds / stats.gmean(odds)
    wanted = (weights * (Y - untreated.means(X[:, 1:].T))).sum(axis=1) / weights.sum(axis=1)
    np.testing.assert_allclose(differences(result, "we2"), wanted, rtol=1e-6)
    assert differences(result, "we2").std() > differences(result, "we1").std()


def test_the_predictive_rules_add_the_noise_of_the_imputed_outcomes(posteriors):
    study, options = opened(model=cfsql.Bayes(draws=8000)), {"population": "treated"}
    plain, percentile, predictive = (
        study.effect(1, estimator="pred", interval=rule, **options)
        for rule in ("rubin", "percentile", "rubin_predictive")
    )
    weights = (1 - S) * A * W
    noise = posteriors[0].variances.mean() * (weights**2).sum() / weights.sum() ** 2
    values = differences(percentile, "pred")
    assert values.var() == pytest.approx(differences(plain, "pred").var() + noise, rel=0.05)
    rows = [one(own, metric="difference") for own in (plain, percentile, predictive)]
    ends = [rows[1]["conf_low"], rows[1]["conf_high"]]
    np.testing.assert_allclose(ends, np.quantile(values, [0.025, 0.975]), rtol=1e-12)
    assert rows[2]["std_error"] ** 2 == pytest.approx(
        rows[0]["std_error"] ** 2 + 2 * noise, rel=0.05
    )
    assert [row["se_method"] for row in rows] == ["rubin", "percentile", "rubin_predictive"]


def test_the_finite_population_form_counts_the_trial_once(posteriors):
    result = opened().effect(1, estimator="pred", finite_population=True)
    treated, untreated = (own.means(X[:, 1:].T) for own in posteriors)
    weights = np.where(S, 1, W - S.sum() / (1 - S).sum())
    wanted = np.where(A, Y - untreated, treated - Y) @ weights / weights.sum()
    np.testing.assert_allclose(differences(result, "pred"), wanted, rtol=1e-9)


def test_the_finite_population_mean_needs_no_treatment(posteriors):
    roles = {"treatment": None, "target": survey(SURVEY.drop("a", "y"))}
    result = opened(**roles).mean(estimator="pred", finite_population=True)
    weights = np.where(S, 1, W - S.sum() / (1 - S).sum())
    wanted = np.where(S, Y, posteriors[0].means(X[:, 1:].T)) @ weights / weights.sum()
    np.testing.assert_allclose(result.draws["value"], wanted, rtol=1e-9)


def test_a_target_of_treated_patients_alone():
    options = {"estimator": ["sate", "wvd", "we1", "we2", "pred", "om"], "population": "treated"}
    alone, among = (
        opened(target=cfsql.Source(rows, weights="w")).effect(1, 0, **options)
        for rows in (SURVEY.filter(a=1), SURVEY)
    )
    assert_same(alone, among, ["estimate"], 1e-6)


@pytest.mark.parametrize("model", [None, SMALL])
@pytest.mark.parametrize("binary", [True, False])
def test_row_order_and_the_names_of_arms_do_not_matter(model, binary):
    data = simulate(binary=binary)
    changed = data.reverse().with_columns(pl.col("a").replace_strict({0: "a", 1: "b"}))
    found = opened(data=changed, model=model).effect("b", estimator=EVERY, by="sex")
    assert_same(
        found, opened(data=data, model=model).effect(1, estimator=EVERY, by="sex"), tolerance=1e-5
    )
    found.plot_draws().savefig(io.BytesIO())


def test_swapped_arms_and_scaled_weights():
    estimators, changed = ["sate", "we1", "pred", "om", "dr"], DATA.with_columns(a=1 - pl.col("a"))
    changed = changed.with_columns(pl.col("w") * 7)
    found = opened(data=changed).effect(0, estimator=estimators)
    assert_same(found, opened().effect(1, estimator=estimators), tolerance=1e-6)


def test_the_linear_posterior_is_students():
    x, y = X[:20, 1:].T, Y[:20]
    posterior = BayesianRegression(x, y, np.ones(20), False, 40_000, 1, "")
    beta, (squares,), *_ = np.linalg.lstsq(X[:20], y)
    spread = (squares / 17 * X[30] @ np.linalg.solve(X[:20].T @ X[:20], X[30])) ** 0.5
    values = posterior.means(X[30:31, 1:].T)[:, 0]
    assert stats.kstest((values - X[30] @ beta) / spread, stats.t(17).cdf).statistic < 0.01


@pytest.mark.parametrize("events", [0, 1, 3, 6])
def test_a_skewed_logistic_posterior_matches_quadrature(events):
    x = stats.zscore(X[:40, 1])
    y = 1.0 * (stats.rankdata(x + np.random.default_rng(0).logistic(size=40)) > 40 - events)
    a, b = (own.ravel() for own in np.meshgrid(*[np.linspace(-45, 15, 500)] * 2))
    eta = a[:, None] + b[:, None] * x
    density = np.exp(
        (y * eta - np.logaddexp(0, eta)).sum(axis=1) - (a / 10) ** 2 / 2 - (b / 2.5) ** 2 / 2
    )
    risks = BayesianRegression(x[None], y, np.ones(40), True, 20_000, 1, "").means(np.zeros((1, 1)))
    grid = np.unique(a)
    below = np.cumsum(density.reshape(500, 500).sum(axis=0)) / density.sum()
    found = (np.log(risks / (1 - risks)) <= grid + (grid[1] - grid[0]) / 2).mean(axis=0)
    assert np.abs(found - below).max() < 0.02


@pytest.mark.parametrize("binary", [True, False])
def test_the_boxes_are_stochtrees_predictions(binary):
    rng = np.random.default_rng(0)
    x = np.vstack([rng.normal(size=(2, 1700)), rng.integers(3, size=(1, 1700))])
    y = x[0] * x[2] + np.abs(x[1]) + rng.normal(size=1700)
    model = bart.sample(SMALL, x[:, :300], (y[:300] > 1) * 1.0 if binary else y[:300], binary, 1)
    boxes = bart.compiled(model, SMALL.trees, binary)
    scale = {"scale": "probability"} if binary else {}
    wanted = model.predict(np.ascontiguousarray(x.T), terms="y_hat", **scale).T
    np.testing.assert_allclose(boxes.means(x), wanted, atol=1e-5)
    np.testing.assert_allclose(boxes.some(x, np.array([3, 40])), wanted[[3, 40]], atol=1e-5)
    weights = np.array([rng.random(1700), 2.0 * (x[2] == 1), 0 * y, -1.0 * (x[2] == 1)])
    for sums in (boxes.sums(x, weights), Posterior.sums(boxes, x, weights)):
        np.testing.assert_allclose(sums, wanted @ weights.T, atol=0.005)


def test_chains_that_disagree_are_noticed():
    noise = np.random.default_rng(0).normal(size=1000)
    assert split_r_hat(noise, 4) < 1.01 < 1.1 < split_r_hat(noise + np.arange(1000) // 250, 4)
    assert "split R-hat" in " ".join(opened(model=SMALL).effect(1).notes)
    hasty = cfsql.BART(draws=20, burn_in=0, chains=2, trees=3)
    data = simulate(3000, binary=False).with_columns(y=pl.col("x1") ** 3 * pl.col("x2"))
    assert "not converged" in " ".join(opened(data=data, model=hasty).effect(1).warnings)


def test_bart_finds_what_a_linear_model_misses():
    samples, truths = populations.world(np.random.default_rng(0), curve=1, sign=-1)
    model = cfsql.BART(draws=100, burn_in=100, chains=1, trees=50)
    study = cfsql.Study(**samples, **ROLES, outcome_model=model, selection_model=model)
    table = study.effect(1, estimator=["pred", "om", "dr", "pencomp"]).to_polars()
    table = table.filter(metric="difference")
    assert ((table["estimate"] - truths["target"]).abs() < 3 * table["std_error"]).all()
    linear = one(cfsql.Study(**samples, **ROLES).effect(1, estimator="om"), metric="difference")
    assert abs(linear["estimate"] - truths["target"]) > 3 * linear["std_error"]
    gaps = study.balance().to_polars().filter(metric="smd", versus="target")
    before, after = (gaps.filter(estimator=own)["estimate"].abs() for own in ("naive", "ipw"))
    assert after.max() < before.min() / 2


@pytest.mark.local
def test_the_corrected_effect_runs_from_pred_to_om(study):
    treated = opened(study)
    found = treated.ignorability(1, share=[0, 0.25, 1])
    ends = treated.effect(1, estimator=["pred", "om"], population="treated").to_polars()
    ends, table = ends.filter(metric="difference"), found.to_polars()
    corrected, gap = table.filter(metric="difference"), one(found, metric="gap")
    for column in ("estimate", "std_error"):
        np.testing.assert_allclose(corrected[column][[0, 2]], ends[column], rtol=1e-8)
    assert corrected["estimate"][1] == pytest.approx(ends["estimate"][0] - gap["estimate"] / 4)
    observed = np.average(Y, weights=(1 - S) * A * W)
    assert one(found, metric="observed")["estimate"] == pytest.approx(observed)
    found.plot().savefig(io.BytesIO())


def test_the_p_value_is_that_of_replicated_outcomes(posteriors):
    data = simulate(3000, binary=False)
    rows = data.filter(s=0, a=1).with_columns(pl.col("y") + 0.1)
    model = cfsql.Bayes(draws=4000)
    found = opened(data=data, model=model, target=cfsql.Source(rows, weights="w")).ignorability(1)
    means = posteriors[0].means(rows["x1", "x2"].to_numpy().T)
    noise = (
        np.random.default_rng(0).normal(size=means.shape) * posteriors[0].variances[:, None] ** 0.5
    )
    beyond = np.mean((means + noise - rows["y"].to_numpy()) @ rows["w"].to_numpy() > 0)
    assert one(found, metric="gap")["p_value"] == pytest.approx(
        2 * min(beyond, 1 - beyond), abs=0.03
    )


@pytest.mark.parametrize(("shifts", "share"), [((0, 0.5), 0), ((0.5, 0.5), 1)])
def test_a_planted_shift_is_found_and_removed(shifts, share):
    run = populations.ignorability_run(np.random.default_rng(0), shifts, share)
    assert run["alarms"] and abs(run["bias"]) < 0.25 < abs(run["bias at the other share"])


@pytest.mark.parametrize(
    ("roles", "options", "cause"),
    [
        ({"target": survey(SURVEY.drop("y"))}, {"estimator": "pred"}, "`y` is missing"),
        ({"target": SURVEY}, {"estimator": "wvd"}, "survey `weights`"),
        (
            {"target": survey(weights="w / 50")},
            {"estimator": "pred", "finite_population": True},
            "add up",
        ),
        ({"target": survey(cluster="stratum")}, {"estimator": "pred"}, "one cluster"),
        ({"model": cfsql.GLM()}, {"estimator": "we1"}, "Bayes"),
        ({"model": cfsql.GLM()}, {"interval": "rubin"}, "posterior draws"),
        ({"selection_model": cfsql.Cells(["sex"])}, {"estimator": "we2"}, "draws of"),
        ({}, {"finite_population": True}, "pred"),
        ({}, {"bootstrap": 100}, "bootstrap"),
        ({}, {"tilt": 1}, "tilt"),
        ({"model": SMALL, "trial": TRIAL[:30]}, {}, "BART takes from"),
    ],
)
def test_what_cannot_work_is_refused_by_name(roles, options, cause):
    with pytest.raises(cfsql.Error, match=cause):
        opened(**roles).effect(1, **options)
