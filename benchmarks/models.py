"""Fitted models, targeted means, calibration and learners, against simulated truth.

python -m benchmarks.models [--runs 1000] [study ...]
"""

from functools import cache
from itertools import product

import numpy as np
import polars as pl
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression

import cfsql
from benchmarks import worlds
from benchmarks.data import expit
from benchmarks.simulations import generators, main, pooled, summarise, with_truth

SETTINGS = ["observational", "transport", "joint"]
PREDICTORS, COVARIATES = ["x1", "male"], ["x1", "male", "x2"]
POINTS = pl.DataFrame({"x1": [-1.0, 0.8], "male": [0, 1]})
TARGETED = ["tmle", "wreg", "bang_robins"]


def boyer_run(rng):
    train, test = worlds.boyer_first(rng, 1000), worlds.boyer_first(rng, 1000)
    roles = {"outcome": "y", "treatment": "a", "covariates": ["x"], "outcome_model": []}
    first, second = (cfsql.Study(data, treatment_model=["x"], **roles) for data in (train, test))
    for (name, terms), fit in product([("x, x²", ["x", "x * x"]), ("x", ["x"])], ["naive", "ipw"]):
        model = first.fit(terms, 0, estimator=fit)
        found = second.evaluate(model, 0, estimator=["naive", "ipw"]).to_polars()["estimate"]
        truth = ((test["untreated"] - model.predict(test)) ** 2).mean()
        yield {"model": name, "fit": fit, "naive": found[0], "ipw": found[1], "truth": truth}


def boyer(runs):
    """Experiment 1 of Boyer, Dahabreh and Steingrimsson: the mean of each squared error."""
    found = pl.DataFrame(row for rng in generators(runs) for row in boyer_run(rng))
    return found.group_by("model", "fit", maintain_order=True).mean()


def projection(x, mean, weights, binary):
    if not binary:
        return LinearRegression().fit(x, mean, weights)
    model = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12)
    return model.fit(
        np.r_[x, x], np.repeat([1, 0], len(x)), np.r_[weights * mean, weights * (1 - mean)]
    )


@cache
def _population(binary):
    """A fine grid over the target's predictors: its points, weights and means under each arm."""
    x = np.array(list(product(np.linspace(-1.5, 1.5, 4001)[1::2], [0, 1])))
    weights = np.where(x[:, 1], 0.45, 0.55)
    return x, weights / weights.sum(), [worlds.clinic_risk(*x.T, a, binary) for a in (0, 1)]


@cache
def _truths(binary):
    x, weights, means = _population(binary)
    fits = [projection(x, mean, weights, binary) for mean in means]
    untreated, treated = (np.r_[fit.intercept_, np.ravel(fit.coef_)] for fit in fits)
    cells = [np.average(means[0], weights=weights * (x[:, 1] == male)) for male in (0, 1)]
    points = worlds.clinic_risk(POINTS["x1"], POINTS["male"], 0, binary)
    return {"coefficient": untreated, "effect": treated - untreated, "cell": cells, "point": points}


def _clinic(data, wrong):
    """A wrong model lacks the confounder."""
    names = {"outcome": ["outcome_model"], "weights": ["treatment_model", "selection_model"]}
    models = dict.fromkeys(names.get(wrong, []), PREDICTORS)
    return cfsql.Study(
        data, outcome="y", treatment="a", source="s", covariates=COVARIATES, **models
    )


def fit_run(rng, setting, binary):
    data, truths = worlds.clinic(rng, 3000, binary), _truths(binary)

    def rows(table, method, kind):
        return table.select("estimate", "conf_low", "conf_high").with_columns(
            truth=np.array(truths[kind]),
            method=pl.lit(method),
            quantity=pl.format(kind + " {}", pl.int_range(pl.len())),
        )

    with _clinic(data, "neither") as study:
        for estimator in ("om", "ipw", "dr"):
            model = study.fit(PREDICTORS, 0, estimator=estimator, setting=setting)
            yield rows(model.coefficients.to_polars(), estimator, "coefficient")
            yield rows(model.predict(POINTS, interval=True), estimator, "point")
        model = study.fit(PREDICTORS, 1, versus=0, setting=setting)
        yield rows(model.coefficients.to_polars(), "dr, of the effect", "effect")
        model = study.fit(cfsql.Cells(["male"]), 0, estimator="om", setting=setting)
        yield rows(model.coefficients.to_polars(), "cell means", "cell")
        model = study.fit(cfsql.Density(PREDICTORS), 0, setting=setting)
        yield rows(model.predict(POINTS, interval=True), "density", "point")
    for wrong in ("outcome", "weights"):
        model = _clinic(data, wrong).fit(PREDICTORS, 0, setting=setting)
        yield rows(model.coefficients.to_polars(), f"dr, {wrong} wrong", "coefficient")


def fits(runs):
    """Coefficients and predictions of each method in each setting. One setting is continuous."""
    found = [
        summarise(
            [t for rng in generators(runs) for t in fit_run(rng, setting, binary)],
            ["method", "quantity"],
        ).with_columns(setting=pl.lit(setting), binary=binary)
        for setting, binary in [*product(SETTINGS, [True]), ("transport", False)]
    ]
    return pooled(pl.concat(found), ["method"])


def targeted_run(rng, setting, binary):
    data, (_, weights, means) = worlds.clinic(rng, 3000, binary), _population(binary)
    truth = {"difference": weights @ (means[1] - means[0])}
    for wrong in ("outcome", "weights"):
        result = _clinic(data, wrong).effect(1, estimator=TARGETED, setting=setting)
        yield with_truth(result, truth, wrong=wrong, binary=binary)


def targeted(runs):
    """The effect by each targeted estimator, with either model wrong."""
    cells = zip(SETTINGS, [False, True, True], strict=True)
    found = [
        table for cell in cells for rng in generators(runs) for table in targeted_run(rng, *cell)
    ]
    return pooled(summarise(found, ["setting", "wrong", "estimator"]), ["estimator"])


def calibration_run(rng, setting):
    """The prediction's log odds are the true ones less 0.3, over 0.7."""
    data = worlds.clinic(rng, 3000, True)
    true = worlds.risk(*(data[name].to_numpy() for name in COVARIATES), 0, True)
    data = data.with_columns(g=expit((np.log(true / (1 - true)) - 0.3) / 0.7))
    result = _clinic(data, "neither").calibration("g", 0, bins=1, setting=setting)
    table = result.to_polars()
    curve = table.filter(metric="smooth")[[4, 12, 20]]
    odds = pl.col("threshold") / (1 - pl.col("threshold"))
    yield curve.with_columns(
        truth=1 / (1 + (-0.3 - 0.7 * odds.log()).exp()), metric=pl.Series(["low", "middle", "high"])
    )
    yield with_truth(result, _calibration_truth())


@cache
def _calibration_truth():
    from scipy.optimize import brentq

    data = worlds.clinic(np.random.default_rng(0), 8_000_000, True).filter(s=False)
    true = worlds.risk(*(data[name].to_numpy() for name in COVARIATES), 0, True)
    link = (np.log(true / (1 - true)) - 0.3) / 0.7
    intercept = brentq(lambda shift: (expit(link + shift) - true).mean(), -3, 3)
    ici = np.abs(true - expit(link)).mean()
    return {"calibration_slope": 0.7, "calibration_intercept": intercept, "ici": ici}


def calibration(runs):
    """The doubly robust intercept, slope and ICI, and the smooth curve at three points."""
    found = [t for own in SETTINGS for rng in generators(runs) for t in calibration_run(rng, own)]
    return pooled(summarise(found, ["setting", "metric"]), ["metric"])


def _boosted(**settings):
    weights = HistGradientBoostingClassifier(**settings)
    return {"outcome_model": HistGradientBoostingRegressor(**settings), "treatment_model": weights}


def _learner_run(samples, cases):
    for name, models in cases.items():
        roles = {"outcome": "y", "treatment": "a", "covariates": ["x1", "x2", "x3"]}
        with cfsql.Study(**samples, **roles, **models) as study:
            result = study.effect(1)
        yield with_truth(result, {"difference": worlds.NONLINEAR_EFFECT}, models=name)


def boosting(runs):
    """The effect in 2,000 observational rows with nonlinear truth. Boosting that stops too soon has
    a quarter of the runs."""
    cases = {"main effects": {}, "200 trees": _boosted(max_depth=3, max_iter=200)}
    short = {"60 trees": _boosted(max_depth=3, max_iter=60)}
    found = [
        table
        for at, rng in enumerate(generators(runs))
        for table in _learner_run(
            {"data": worlds.nonlinear(rng, 2000)}, cases | (short if at < runs // 4 else {})
        )
    ]
    return summarise(found, ["models", "estimator"])


def registry(runs):
    """The same effect, carried from a trial of 1,000 to 1.5 million rows. One run in 50."""
    models = _boosted(max_depth=3, max_iter=60)
    models["selection_model"], models["treatment_model"] = models["treatment_model"], []
    found = []
    for rng in generators(runs // 50):
        trial, target = worlds.nonlinear(rng, 1000, s=True), worlds.nonlinear(rng, 1_500_000)
        samples = {"trial": trial, "target": target.drop("a", "y")}
        found += _learner_run(samples, {"main effects": {}, "boosting": models})
    return summarise(found, ["models", "estimator"])


if __name__ == "__main__":
    main(__doc__, boyer, fits, targeted, calibration, boosting, registry)
