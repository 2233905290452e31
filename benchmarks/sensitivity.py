"""Tilts and benchmarks, against simulated truth.

python -m benchmarks.sensitivity [--runs 1000] [study ...]
"""

from functools import cache
from itertools import product

import numpy as np
import polars as pl

import cfsql
from benchmarks import worlds
from benchmarks.data import expit
from benchmarks.models import COVARIATES, projection
from benchmarks.simulations import ESTIMATORS, generators, main, pooled, summarise, with_truth

ROLES = {"outcome": "y", "treatment": "a", "source": "s", "covariates": COVARIATES}
TILTS = {0: 0.5, 1: -0.3}


def _score(data, binary):
    return worlds.risk(*(data[name].to_numpy() for name in COVARIATES), 0, binary)


def tilted_outcomes(rng, data, arm, setting, binary):
    """Each target row's outcome under an arm. Where that is unseen, it is drawn under the tilt."""
    mean = worlds.risk(*(data[name].to_numpy() for name in COVARIATES), arm, binary)
    eta = TILTS[arm] * ((data["a"].to_numpy() != arm) | (setting == "transport"))
    if binary:
        return (rng.random(len(mean)) < expit(np.log(mean / (1 - mean)) + eta)).astype(float)
    return rng.normal(mean + eta)


@cache
def tilted_truth(setting, binary):
    rng = np.random.default_rng(0)
    data = worlds.clinic(rng, 8_000_000, binary).filter(s=False)
    untreated, treated = (tilted_outcomes(rng, data, arm, setting, binary) for arm in (0, 1))
    cells = (
        data.with_columns(pl.col("x1").round(2), y=untreated)
        .group_by("x1")
        .agg(pl.mean("y"), pl.len())
    )
    slope = projection(
        cells["x1"].to_numpy()[:, None], cells["y"].to_numpy(), cells["len"].to_numpy(), binary
    )
    return {
        "mean": untreated.mean(),
        "mse": ((untreated - _score(data, binary)) ** 2).mean(),
        "difference": (treated - untreated).mean(),
        "coefficient": slope.coef_.item(),
    }


def tilt_run(rng, setting, binary):
    data, truth = worlds.clinic(rng, 3000, binary), tilted_truth(setting, binary)
    options = {"setting": setting, "estimator": ESTIMATORS}
    with cfsql.Study(data.with_columns(g=_score(data, binary)), **ROLES) as study:
        found = study.evaluate("g", 0, metrics=["mean", "mse"], tilt=TILTS[0], **options)
        yield with_truth(found, truth, binary=binary)
        found = study.effect(1, tilt=TILTS, **options)
        yield with_truth(found, {"difference": truth["difference"]}, binary=binary)
        model = study.fit(["x1"], 0, tilt=TILTS[0], setting=setting)
        yield with_truth(model.coefficients, truth, binary=binary).filter(term="x1")


def tilts(runs):
    """The mean, squared error, effect and a fitted slope, under the tilts that made the data."""
    cells = product(["observational", "transport"], [True, False])
    found = [table for cell in cells for rng in generators(runs) for table in tilt_run(rng, *cell)]
    return pooled(
        summarise(found, ["setting", "binary", "estimator", "metric"]), ["binary", "estimator"]
    )


def benchmark_run(rng, confounding):
    """Outside the trial, a hidden cause of the outcome raises the log odds of treatment."""
    data = worlds.clinic(rng, 3000, binary=False)
    hidden, x2 = rng.normal(size=data.height), data["x2"].to_numpy()
    chance = np.where(data["s"], 0.5, expit(-0.3 + 0.6 * x2 + confounding * hidden))
    a = (rng.random(data.height) < chance).astype(int)
    y = worlds.risk(*(data[name].to_numpy() for name in COVARIATES), a, False) + hidden
    with cfsql.Study(data.with_columns(a=a, y=y), **ROLES) as study:
        effect = study.benchmark(1, 0, metrics="difference").to_polars()
        curve = study.benchmark(0, predictors=["x1"]).to_polars()
        joint = study.effect(1, setting="joint")
    estimates = dict(effect["setting", "estimate"].rows())
    return {
        "confounding": confounding,
        "effect rejects": effect.filter(setting="difference")["p_value"].item() < 0.05,
        "Wald rejects": curve["p_value"][0] < 0.05,
        "band leaves 0": curve["verdict"][0] == "disagree",
        "joint warns": any("disagree" in warning for warning in joint.warnings),
        **{f"SD, {name}": estimates[name] for name in ("transport", "observational", "joint")},
    }


def benchmarks(runs):
    """How often each test finds a difference, in percent; and the spread of each estimate."""
    rows = [
        benchmark_run(rng, confounding) for confounding in (0.0, 0.4) for rng in generators(runs)
    ]
    groups = pl.DataFrame(rows).group_by("confounding", maintain_order=True)
    return groups.agg(pl.col(pl.Boolean).mean() * 100, pl.col("^SD.*$").std())


if __name__ == "__main__":
    main(__doc__, tilts, benchmarks)
