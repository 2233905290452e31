"""Censoring, uptake and strategies, against simulated truth.

python -m benchmarks.follow_up [--runs 1000] [study ...]
"""

from functools import cache

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score

import cfsql
from benchmarks import lives
from benchmarks.data import expit
from benchmarks.simulations import generators, main, pooled, show, summarise, with_truth

EVENT = cfsql.Event("time", "status", lives.HORIZON, competing=2)
ROLES = {"treatment": "a", "source": "s", "covariates": ["x1", "x2"]}
UPTAKE = cfsql.Uptake("CASE WHEN x1 > 0 THEN 0.8 ELSE 0.4 END")
# Each strategy, and the same as a function of this and the last `l`, and the last treatment.
STRATEGIES = {
    cfsql.Strategy(1): lambda high, before, a: high | True,
    cfsql.Strategy(0): lambda high, before, a: high & False,
    cfsql.Strategy("l = 1 AND lag(l) = 1", stay=True): lambda high, before, a: high & before | a,
}
NEVER = cfsql.Strategy(0)
OF_VISITS = {"treatment": "a", "id": "id", "visit": "visit", "covariates": ["z", "l"]}


def _performance(table):
    y, g = table["y"].to_numpy(), table["g"].to_numpy()
    return {"mean": y.mean(), "mse": np.mean((y - g) ** 2), "auc": roc_auc_score(y, g)}


@cache
def truth(arm):
    return _performance(
        lives.uncensored((lambda x1: 0.4 + 0.4 * (x1 > 0)) if arm == UPTAKE else arm)
    )


@cache
def followed(strategy):
    """A row for each of many people, who all follow it."""
    table = lives.visits(np.random.default_rng(1), 4_000_000, STRATEGIES[strategy])
    return table.filter(visit=0).select("z", "g", "time", y="status")


@cache
def truth_under(strategy):
    return _performance(followed(strategy))


def models_with(wrong, *weights):
    return {"outcome": {"outcome_model": []}, "weights": dict.fromkeys(weights, ())}.get(wrong, {})


def censoring_run(rng, setting, wrong):
    models = models_with(wrong, "treatment_model", "selection_model")
    options = {"estimator": ["naive", "om", "ipw", "dr"] if wrong == "neither" else "dr"}
    options["setting"], labels = setting, {"wrong": wrong}
    effect = {"difference": truth(1)["mean"] - truth(0)["mean"]}
    with cfsql.Study(lives.censored(rng, 3000), outcome=EVENT, **ROLES, **models) as study:
        yield with_truth(study.effect(1, **options), effect, **labels)
        for arm in (0, UPTAKE):
            result = study.evaluate("g", arm, metrics=["mean", "mse", "auc"], **options)
            yield with_truth(result, truth(arm), **labels)


def _valid(tables, by):
    found = summarise(tables, [*by, "wrong", "estimator", "under", "metric"])
    show(found.filter(estimator="naive"))
    return pooled(found.filter(pl.col("estimator") != "naive"), [*by, "estimator", "wrong"])


def censoring(runs):
    """Informative censoring and a competing event, under an arm and under an uptake."""
    cells = [("transport", "neither"), ("observational", "outcome"), ("observational", "weights")]
    tables = [t for cell in cells for rng in generators(runs) for t in censoring_run(rng, *cell)]
    return _valid(tables, ["setting"])


def missing_run(rng, wrong):
    x1, x2, noise = rng.normal(size=(3, 2000))
    a = rng.random(2000) < expit(0.5 * x1 - 0.3 * x2)
    y = np.where(
        rng.random(2000) < expit(1.2 - 0.7 * x1 * a + 0.4 * x2), x1 + x2 + a + noise, np.nan
    )
    data = pl.DataFrame({"x1": x1, "x2": x2, "a": a, "y": y})
    roles = {
        "outcome": "y",
        "treatment": "a",
        "covariates": ["x1", "x2"],
        "missing_outcome": "weight",
    }
    with cfsql.Study(data, **roles, **models_with(wrong, "treatment_model")) as study:
        result = study.effect(
            True, estimator=["naive", "om", "ipw", "dr"] if wrong == "neither" else "dr"
        )
    return with_truth(result, {"difference": 1.0}, wrong=wrong)


def missing(runs):
    """Outcomes that are missing at random."""
    cells = ("neither", "outcome", "weights")
    return _valid([missing_run(rng, wrong) for wrong in cells for rng in generators(runs)], [])


def strategy_run(rng, wrong):
    options = {"estimator": ["naive", "om", "ipw", "dr"] if wrong == "neither" else "dr"}
    event, models = (
        cfsql.Event("time", "status", lives.VISITS),
        models_with(wrong, "treatment_model"),
    )
    with cfsql.Study(lives.visits(rng, 4000), outcome=event, **OF_VISITS, **models) as study:
        means = study.mean(list(STRATEGIES), **options).to_polars()
        risks = {str(own): truth_under(own)["mean"] for own in STRATEGIES}
        yield means.with_columns(truth=pl.col("under").replace_strict(risks), wrong=pl.lit(wrong))
        yield with_truth(study.evaluate("g", NEVER, **options), truth_under(NEVER), wrong=wrong)
        if wrong == "neither":
            low, high = (followed(NEVER).filter(z=z)["y"].mean() for z in (0, 1))
            slope = {"coefficient": np.log(high / (1 - high) / (low / (1 - low)))}
            yield with_truth(study.fit(["z"], NEVER).coefficients, slope, wrong=wrong).filter(
                term="z"
            )


def strategies(runs):
    """Sustained and dynamic strategies, with feedback and informative censoring."""
    cells = ("neither", "outcome", "weights")
    return _valid([t for w in cells for rng in generators(runs) for t in strategy_run(rng, w)], [])


@cache
def true_hazard_ratio():
    """Of the same Cox model, had everyone followed each strategy to the end."""
    arms = [followed(cfsql.Strategy(a)).with_columns(a=a) for a in (1, 0)]
    study = cfsql.Study(pl.concat(arms), outcome=cfsql.Event("time", "y"), treatment="a")
    return {"hazard_ratio": study.hazard_ratio(1).to_polars()["estimate"].item()}


def hazards(runs):
    """The hazard ratio per protocol, with the weights of censoring."""
    event, tables = cfsql.Event("time", "status", lives.VISITS), []
    for rng in generators(runs):
        data = lives.visits(rng, 4000)
        with cfsql.Study(data, outcome=event, **OF_VISITS, censoring_model=["l"]) as study:
            result = study.hazard_ratio(cfsql.Strategy(1), NEVER, estimator=["naive", "ipw"])
        tables.append(with_truth(result, true_hazard_ratio()))
    return summarise(tables, "estimator")


if __name__ == "__main__":
    main(__doc__, censoring, missing, strategies, hazards)
