"""scikit-learn estimators as nuisance models, as the model itself, and under evaluation."""

import numpy as np
import polars as pl
import pytest
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC

import cfsql
from benchmarks import worlds
from cfsql.analyses import answer
from cfsql.data.units import FOLD
from tests.helpers import ESTIMATORS, ROLES, assert_same, numbers, one, simulate
from tests.reference import Reference, expit, regress, solve

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")


def logistic():
    return LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12)


LEARNED = {name: logistic() for name in ("outcome_model", "treatment_model", "selection_model")}


@pytest.fixture
def folds(monkeypatch):
    """Gives the fold of each row in the latest question, by its value of x1."""
    seen, start = {}, answer.Answer.__init__

    def capture(self, question, *rest):
        x1 = question.stack.catalog.number("x1").node
        seen.update(question.units.pull(question.cohort.rows, [x1, FOLD]).T)
        start(self, question, *rest)

    monkeypatch.setattr(answer.Answer, "__init__", capture)
    return lambda data: np.array([seen[x] for x in data["x1"]])


def test_cross_fitting_equals_the_reference(study, folds):
    data = simulate(400).drop("f", "stratum", "site")
    result = study(data, source="s", weights="w", **ROLES, **LEARNED).mean(0)
    arrays, fold = {name: data[name].to_numpy() for name in data.columns}, folds(data)
    reference = Reference(arrays, setting="transport")
    s, a, y, x = arrays["s"] == 1, arrays["a"], arrays["y"], reference.x[:, :3]
    c = reference.case_weights(np.ones(len(y)))

    def crossed(response, rows):
        each = [regress(x, response, c, rows & (fold != k), True) * (fold == k) for k in range(5)]
        return np.sum(each, axis=0)

    mu, scores = crossed(y, s & (a == 0)), [crossed(s, s | ~s), crossed(a, s)]
    p_link, e_link = (np.column_stack([x[:, 0], np.log(own / (1 - own))]) for own in scores)

    def mean(k):
        c = reference.case_weights(k)
        p, e = regress(p_link, s, c, s | ~s, True), 1 - regress(e_link, a, c, s, True)
        r = c * s * (a == 0) * (1 - p) / (p * e)
        return {"dr": (c * ~s) @ mu / (c * ~s).sum() + r @ (y - mu) / r.sum()}

    _, (estimate,), z = reference.influence(mean)
    assert one(result)["estimate"] == pytest.approx(estimate, rel=1e-7)
    assert one(result)["std_error"] == pytest.approx(reference.standard_errors(z)[0], rel=1e-5)


@pytest.mark.parametrize("design", [{"cluster": "site"}, {"id": "site"}])
def test_folds_keep_clusters_and_people_whole(folds, design):
    data = simulate()
    cfsql.Study(data, outcome_model=logistic(), **ROLES, **design).mean(0)
    sites = data.with_columns(fold=folds(data)).unique(["site", "fold"])
    assert (sites.height, sites["fold"].n_unique()) == (8, 5)


class Memoriser(RegressorMixin, BaseEstimator):
    """Knows the rows that it was trained on, and predicts 0 for any other."""

    def fit(self, x, y):
        self.seen_ = dict(zip(x["x1"], y, strict=True))
        return self

    def predict(self, x):
        return np.array([self.seen_.get(value, 0.0) for value in x["x1"]])


def test_no_row_is_predicted_by_a_fit_that_saw_it():
    opened = cfsql.Study(simulate(binary=False), outcome_model=Memoriser(), **ROLES)
    assert one(opened.mean(0, estimator="om"))["estimate"] == 0
    result = opened.cross_validate({"m": cfsql.Learner(Memoriser(), ["x1"])}, 0, estimator="naive")
    assert one(result)["estimate"] == pytest.approx((simulate(binary=False)["y"] ** 2).mean())


@pytest.mark.local
def test_row_order_engine_and_weight_scale_change_nothing(study):
    forest = {"outcome_model": RandomForestClassifier(5, min_samples_leaf=9)}
    roles = ROLES | LEARNED | forest | {"source": "s", "covariates": ["x1", "ward"]}
    data, options = simulate(), {"estimator": ["dr", "tmle"], "setting": "joint"}
    wanted = cfsql.Study(data, weights="w", **roles).effect(1, **options)
    found = study(data.reverse(), weights="w * 1024", **roles).effect(1, **options)
    assert_same(found, wanted, tolerance=1e-6)
    assert not hasattr(forest["outcome_model"], "estimators_")


@pytest.mark.local
def test_a_warehouse_says_which_rows_came_out(study, engine):
    result = study(simulate(), outcome_model=logistic(), **ROLES).mean(0)
    untreated = simulate().filter(a=0).height
    said = any(f"of {untreated} rows came out of PostgreSQL" in note for note in result.notes)
    assert said == (engine == "postgres")
    assert "stand here as numbers" in result.sql


def test_only_dr_has_an_analytic_error():
    opened = cfsql.Study(
        simulate(300), **ROLES, outcome_model=logistic(), treatment_model=logistic()
    )
    result = opened.mean(0, estimator=ESTIMATORS)
    assert result.to_polars()["std_error"].is_null().to_list() == [False, True, True, False]
    assert any("`om` and `ipw` cannot have a valid analytic" in text for text in result.warnings)
    model = opened.fit(["x1"], 0, estimator="om")
    assert model.coefficients.to_polars()["std_error"].is_null().all()
    with pytest.raises(cfsql.SpecificationError, match="need `bootstrap=`"):
        model.predict({"x1": 0}, interval=True)
    resampled = opened.mean(0, estimator=["om", "ipw"], bootstrap=60)
    plain = cfsql.Study(simulate(300), **ROLES).mean(0, estimator=["om", "ipw"])
    assert_same(resampled, plain, ["std_error"], 0.3)  # three Monte Carlo errors


def test_a_pipeline_gets_columns_by_name():
    encode = (OneHotEncoder(drop="first"), make_column_selector(dtype_exclude="number"))
    columns = make_column_transformer(encode, (StandardScaler(), ["x1"]), remainder="passthrough")
    roles = ROLES | {"covariates": ["x1", "ward", "spline(x2, 2)"], "weights": "w"}
    found, wanted = (
        cfsql.Study(simulate(), outcome_model=model, **roles).evaluate("h", 0, by="sex")
        for model in (make_pipeline(columns, logistic()), logistic())
    )
    assert_same(found, wanted, tolerance=1e-6)
    dropping = make_pipeline(columns.set_params(remainder="drop"), logistic())
    result = cfsql.Study(simulate(), outcome_model=dropping, **roles).evaluate("h", 0)
    assert any("remainder='passthrough'" in warning for warning in result.warnings)


def test_a_learner_may_pool_the_arms():
    data = simulate(4000, binary=False)
    pooled = cfsql.Learner(LinearRegression(), ["a", "x1", "x2"])
    found = cfsql.Study(data, outcome_model=pooled, **ROLES).effect(1, estimator="om")
    wanted = cfsql.Study(data, outcome_model=pooled.terms, **ROLES).effect(1, estimator="om")
    assert_same(found, wanted, ["estimate"], 1e-2)


def test_a_small_trial_beside_a_large_target():
    trial, target = worlds.shifted(np.random.default_rng(0), 1000, 100_000, 0.3)
    forest = RandomForestClassifier(20)  # which gives chances of exactly 0
    roles = {"trial": trial, "target": target, "selection_model": forest, **ROLES}
    row = one(cfsql.Study(**roles).effect(1), metric="difference")
    assert abs(row["estimate"] - 1.15) < 3 * row["std_error"] < 0.3
    assert row["ess"] > 350


@pytest.mark.local
@pytest.mark.parametrize("estimator", ["naive", "om", "ipw"])
def test_a_logistic_learner_is_the_regression(study, estimator):
    data, terms = simulate(), ["spline(x1, 2)", "ward"]
    opened = study(data, source="s", weights="w", **ROLES)
    model = opened.fit(terms, 0, estimator=estimator, learner=logistic())
    wanted = opened.fit(terms, 0, estimator=estimator).predict(data)
    np.testing.assert_allclose(model.predict(data), wanted, rtol=1e-6)
    np.testing.assert_allclose(
        model.learner.predict_proba(model.features(data))[:, 1], wanted, 1e-6
    )


@pytest.mark.parametrize("binary", [True, False])
def test_a_doubly_robust_learner_adds_a_regression_of_residuals(binary):
    data = simulate(binary=binary).filter(s=0).drop("w", "f")
    reference = Reference({name: data[name].to_numpy() for name in data.columns})
    reference.x = reference.x[:, :3]
    masses, x = reference.masses(np.ones(data.height), 0), reference.x[:, :2]
    r, residual = masses["ipw"][1], masses["dr"][0] - masses["om"][0]
    wanted = x @ (solve(x, *masses["om"][:2], False) + solve(x, residual, r, False))
    if binary:
        correction = 2 * expit(x @ solve(x, (residual + r) / 2, r, True)) - 1
        wanted = (expit(x @ solve(x, *masses["om"][:2], True)) + correction).clip(0, 1)
    learner = logistic() if binary else LinearRegression()
    found = cfsql.Study(data, **ROLES).fit(["x1"], 0, learner=learner).predict(data)
    np.testing.assert_allclose(found, wanted, rtol=1e-6)


def test_a_learner_without_weights_gets_resampled_rows():
    rng = np.random.default_rng(0)
    x1, x2 = rng.normal(size=(2, 20_000))
    data = pl.DataFrame({"x1": x1, "x2": x2, "a": rng.random(20_000) < expit(x2), "y": x1 + x2})
    learner = KNeighborsRegressor(2000)
    model = cfsql.Study(data, **ROLES).fit(["x1"], 1, estimator="ipw", learner=learner)
    assert abs(model.predict({"x1": 0})) < 0.1  # unweighted, it would be 0.41
    assert any("resampled in proportion" in note for note in model.notes)


@pytest.mark.parametrize("seed", range(3))
def test_a_classifier_without_weights_learns_chances(seed):
    data = simulate(4000)
    opened = cfsql.Study(data, seed=seed, **ROLES)
    found = opened.fit(["x1"], 0, estimator="om", learner=LinearDiscriminantAnalysis()).predict(
        data
    )
    assert np.abs(found - opened.fit(["x1"], 0, estimator="om").predict(data)).mean() < 0.02


def test_rows_reach_a_learner_in_no_order():
    data, opened = simulate(), cfsql.Study(simulate(binary=False), **ROLES)
    seen = list(opened.fit(["x1"], estimator="naive", learner=Memoriser()).learner.seen_)
    assert abs(np.corrcoef(seen, np.arange(data.height))[0, 1]) < 0.15


def test_a_learner_that_refuses_a_row_is_named():
    encode = make_column_transformer((OneHotEncoder(), ["site"]))
    data = simulate().with_columns(
        site=pl.when(pl.col("x1") == pl.max("x1")).then(99).otherwise("site")
    )
    roles = ROLES | {
        "covariates": ["site"],
        "outcome_model": make_pipeline(encode, LogisticRegression()),
    }
    with pytest.raises(cfsql.DataError, match=r"Pipeline, as the outcome model.*unknown categ"):
        cfsql.Study(data, **roles).mean(0)


@pytest.mark.local
def test_a_fitted_estimator_is_evaluated_as_its_column(study):
    train, test = simulate(seed=1).to_pandas(), simulate(seed=2)
    encode = make_column_transformer((OneHotEncoder(), ["ward", "site"]), remainder="passthrough")
    named = make_pipeline(encode, LogisticRegression()).fit(train[["x2", "ward", "site"]], train.y)
    bare = logistic().fit(train[["x2", "x1"]].to_numpy(), train.y)
    test = test.with_columns(
        named=named.predict_proba(test.to_pandas())[:, 1],
        bare=bare.predict_proba(test["x2", "x1"].to_numpy())[:, 1],
    )
    models = {"named": named, "bare": cfsql.Learner(bare, ["x2", "x1"])}
    opened = study(test, **ROLES)
    assert_same(opened.evaluate(models, 0), opened.evaluate(list(models), 0))


def fitted(y):
    return logistic().fit(simulate()[["x1"]], y)


@pytest.mark.parametrize(
    ("roles", "ask", "message"),
    [
        ({"treatment_model": LinearRegression()}, None, "no `predict_proba`"),
        ({"outcome_model": LinearSVC()}, None, "no `predict_proba`"),
        ({"outcome": "w", "outcome_model": logistic()}, None, "Use a regressor"),
        ({"outcome_model": LogisticRegression}, None, "needs a scikit-learn estimator"),
        ({"outcome_model": LogisticRegression(C=-1)}, None, "could not be trained"),
        ({"outcome_model": logistic(), "frequency": "f"}, None, "rows that have a `frequency`"),
        ({"outcome_model": logistic(), "cluster": "ward"}, None, "has 3 clusters"),
        ({"outcome_model": logistic()}, lambda s: s.mean(0, estimator="wreg"), "a regression"),
        ({}, lambda s: s.fit(["x1"], 0, learner=logistic(), bootstrap=9), "no valid interval"),
        ({}, lambda s: s.fit(logistic(), 0), "goes beside them"),
        ({}, lambda s: s.fit(["x1"], 0, learner="forest"), "needs a scikit-learn estimator"),
        ({}, lambda s: s.evaluate(logistic(), 0), "has not been fitted"),
        ({}, lambda s: s.evaluate(fitted(simulate()["sex"]), 0), "which is the event"),
        ({}, lambda s: s.evaluate(logistic().fit([[0], [1], [0], [1]], [0, 1, 1, 0]), 0), "names"),
    ],
)
def test_bad_learners(roles, ask, message):
    with pytest.raises(cfsql.Error, match=message):
        (ask or (lambda s: s.mean(0)))(cfsql.Study(simulate(), **ROLES | roles))


def test_a_level_that_the_source_lacks_is_refused():
    data = simulate().filter((pl.col("s") == 0) | (pl.col("ward") != "medical"))
    opened = cfsql.Study(data, **ROLES | LEARNED | {"source": "s", "covariates": ["x1", "ward"]})
    for estimator in ("om", "ipw"):
        with pytest.raises(cfsql.PositivityError, match="`ward` = 'medical' occurs in"):
            opened.mean(0, estimator=estimator)


def test_a_later_question_trains_nothing_again(monkeypatch):
    opened = cfsql.Study(simulate(), source="s", **ROLES, **LEARNED)
    first = opened.effect(1)
    monkeypatch.setattr(LogisticRegression, "fit", lambda self, x, y, sample_weight=None: 1 / 0)
    np.testing.assert_array_equal(numbers(opened.mean([1, 0])), numbers(first)[:2])
