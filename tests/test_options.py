"""Each cell of the tables in docs/options.md holds, and no option is ignored."""

import warnings
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.tree import DecisionTreeClassifier

import cfsql
from benchmarks import lives

PAGE = Path(__file__).parent.parent / "docs/options.md"
COVARIATES = ["high", "old"]
# For each: the study's arguments, the verb's, and the words of which a refusal must have one.
FEATURES = {
    "`by`": ({}, {"by": "old"}, ["by"]),
    "`trim`": ({}, {"trim": 1.2}, ["trim"]),
    "`common_support`": ({}, {"common_support": True}, ["common_support"]),
    "`tilt`": ({}, {"tilt": 0.3}, ["tilt"]),
    "`bootstrap`": ({}, {"bootstrap": 4}, ["bootstrap"]),
    "`tmle`": ({}, {"estimator": "tmle"}, ["tmle", "estimator"]),
    "joint": ({}, {"setting": "joint"}, ["joint", "setting"]),
    "treated": ({}, {"population": "treated"}, ["treated", "population"]),
    "survey": (
        {"weights": "w", "strata": "stratum", "cluster": "site"},
        {},
        ["weights", "cluster"],
    ),
    "`selection`": ({"selection": "calibration"}, {}, ["selection", "calibration"]),
    "learner": ({"outcome_model": DecisionTreeClassifier(max_depth=1)}, {}, ["earner", "model"]),
    "`Bayes`": ({"outcome_model": cfsql.Bayes(draws=40)}, {}, ["Bayes", "draws", "model"]),
    "`Event`": ({"outcome": cfsql.Event("time", "status = 1", 1.0)}, {}, ["Event", "censor"]),
    "missing outcome": ({"missing_outcome": "weight"}, {}, ["missing_outcome"]),
    "`Uptake`": ({}, {"under": cfsql.Uptake(0.6)}, ["Uptake", "uptake"]),
    "`Strategy`": (
        {"id": "id", "visit": "visit"},
        {"under": cfsql.Strategy("high = 1")},
        ["Strategy", "strateg", "visit"],
    ),
}
SCORE = {"predictions": "g", "under": 0}
VERBS = {
    "effect": {"under": 1, "versus": 0},
    "evaluate": SCORE,
    "calibration": SCORE | {"bins": 2},
    "fit": {"predictors": ["high"], "under": 0},
    "cross_validate": {"candidates": {"a": ["high"]}, "under": 0, "folds": 2},
    "benchmark": {"under": 1, "versus": 0},
    "hazard_ratio": {"under": 1, "versus": 0},
    "ignorability": {"under": 1, "versus": 0},
    "balance": {"under": 1},
}
NEEDS = {"hazard_ratio": ["`Event`"], "ignorability": ["`Bayes`"]}


@cache
def people():
    """One visit each. A few in the target lie beyond the trial, for `common_support` to drop."""
    rng = np.random.default_rng(0)
    table = lives.censored(rng, size := 1200, step=0.25).with_row_index("id")
    return table.with_columns(
        high=(pl.col("x1") > 0).cast(int),
        old=(pl.col("x2") > 0).cast(int),
        load=pl.Series(rng.integers(4, size=size))
        + 3 * (1 - pl.col("s")) * (pl.col("id") % 9 == 0),
        y=((pl.col("status") == 1) & (pl.col("time") <= 1)).cast(int),
        g=pl.col("g").round(1).clip(0.1, 0.9),
        w=pl.when(s=0).then(pl.Series(rng.integers(5, 20, size))).otherwise(1),
        stratum=pl.col("id") % 2,
        site=pl.col("id") % 100,
        visit=0,
    )


@cache
def answer(verb, *features):
    """The numbers, or the refusal."""
    roles = {"outcome": "y", "treatment": "a", "source": "s", "covariates": [*COVARIATES, "load"]}
    arguments, data = dict(VERBS[verb]), people()
    if verb == "hazard_ratio" and "`Strategy`" in features:
        arguments["versus"] = cfsql.Strategy("0")
    for name in [*NEEDS.get(verb, []), *features]:
        roles |= FEATURES[name][0]
        arguments |= FEATURES[name][1]
    if {"joint", "`common_support`"} <= set(features):
        data = data.filter((pl.col("load") < 4) | (pl.col("a") == 1))
    if "missing outcome" in features:
        data = data.with_columns(pl.when(pl.col("id") % 7 > 0).then(pl.col("y", "status")))
    try:
        with (
            warnings.catch_warnings(action="ignore", category=cfsql.AnalysisWarning),
            cfsql.Study(data, **roles) as study,
        ):
            result = getattr(study, verb)(**arguments)
    except cfsql.SpecificationError as error:
        return str(error)
    table = (result.coefficients if verb == "fit" else result).to_polars()
    return table.select(pl.selectors.float()).to_numpy().ravel()


def cells(heading):
    """The row's name, the column's, and whether the two work together."""
    part = PAGE.read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    lines = [line for line in part.splitlines() if line.startswith("|")]
    names, _, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return [
        (row[0], name, cell == "✓")
        for row in rows
        for name, cell in zip(names, row, strict=True)
        if cell in ("✓", "no")
    ]


def check(verb, features, works):
    found = answer(verb, *features)
    if not works:
        assert isinstance(found, str)
        assert any(word in found for name in features for word in FEATURES[name][2]), found
        return
    assert not isinstance(found, str), found
    assert np.isfinite(found).any()
    for name in features:
        without = answer(verb, *(other for other in features if other != name))
        is_alike = not isinstance(without, str) and found.shape == without.shape
        is_same = is_alike and np.allclose(found, without, rtol=1e-9, equal_nan=True)
        assert not is_same, f"{name} is ignored"


@pytest.mark.parametrize(("feature", "verb", "works"), cells("With each verb"))
def test_an_option_with_a_verb(feature, verb, works):
    check(verb.strip("`"), [feature], works)


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second", "works"), cells("With each other"))
def test_two_options_together(first, second, works):
    check("effect", [first, second], works)


def test_the_tables_have_every_option():
    assert {name for name, _, _ in cells("With each verb")} == set(FEATURES)
    assert {name for cell in cells("With each other") for name in cell[:2]} == set(FEATURES)
