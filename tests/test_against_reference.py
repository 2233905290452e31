"""Estimates equal the NumPy reference, and errors equal its finite differences."""

from functools import cache

import numpy as np
import polars as pl
import pytest

import cfsql
from cfsql.analyses import evaluation
from cfsql.analyses.answer import Answer
from tests.helpers import ESTIMATORS, ROLES, on_spark, simulate
from tests.reference import Reference, expit

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")

DESIGN = {"weights": "w", "strata": "stratum", "cluster": "site", "frequency": "f"}
CASES = {
    "observational": {},
    "transport": {"setting": "transport"},
    "joint": {"setting": "joint"},
    "observational-treated": {"population": "treated"},
    "observational-trial": {"population": "trial"},
    "observational-all": {"population": "all", "design": ["weights"]},
    "transport-treated": {"setting": "transport", "population": "treated", "binary": False},
    "transport-trial": {"setting": "transport", "population": "trial"},
    "transport-all": {"setting": "transport", "population": "all", "design": ["weights"]},
    "joint-treated": {"setting": "joint", "population": "treated"},
    "joint-trial": {"setting": "joint", "population": "trial", "normalize": False},
    "joint-all": {"setting": "joint", "population": "all", "binary": False},
    "no-treatment": {"setting": "transport", "treatment": False},
    "continuous": {"binary": False},
    "continuous-unnormalized": {"binary": False, "setting": "transport", "normalize": False},
    "three-arms": {"arms": 3, "setting": "joint"},
    "three-samples": {"samples": 3},
    "three-samples-joint": {"samples": 3, "setting": "joint"},
    "three-samples-all": {"samples": 3, "setting": "transport", "population": "all"},
    "by": {"by": "sex", "setting": "transport"},
    "by-continuous-trimmed": {"by": "sex", "binary": False, "trim": 1.3},
    "trimmed": {"trim": 1.4, "setting": "transport", "design": ["weights", "frequency"]},
    "survey": {"setting": "joint", "design": ["weights", "strata", "cluster"]},
    "survey-strata": {"setting": "transport", "design": ["weights", "strata", "frequency"]},
    "frequency-in-clusters": {"design": ["frequency", "cluster"], "binary": False},
    "pooled": {"pooled": True, "setting": "transport"},
    "pooled-continuous": {"pooled": True, "binary": False},
    "cells": {"cells": True, "setting": "joint", "design": ["weights"]},
    "cells-continuous": {"cells": True, "binary": False},
    "known": {"known": True, "setting": "transport", "population": "all"},
}
REFERENCE_OPTIONS = ("setting", "population", "normalize", "trim", "trim_quantile", "by")


def build(case, n=200):
    """The data, the study's arguments, the verb's, and the reference."""
    binary = case.get("binary", True)
    data = simulate(n, 1, binary, case.get("arms", 2), case.get("samples", 2))
    design = {option: DESIGN[option] for option in case.get("design", [])}
    data = data.drop(set(DESIGN.values()) - set(design.values()))
    arguments, known = ROLES | design, {}
    if not case.get("treatment", True):
        data, arguments["treatment"] = data.drop("a"), None
    if case.get("pooled"):
        link = "ln(g / (1 - g))" if binary else "g"
        arguments["outcome_model"] = ["x1", "x2", link, "a", "a * x1"]
    if case.get("cells"):
        data = data.with_columns(cell=2 * (pl.col("x1") > 0) + (pl.col("sex") == "F"))
        data = data.with_columns(g=0.3 + pl.col("cell") / 10)
        arguments["covariates"] = ["x1 > 0", "sex"]
        arguments |= {
            f"{name}_model": cfsql.Cells() for name in ("outcome", "treatment", "selection")
        }
    if case.get("known"):
        x1, x2 = data["x1"].to_numpy(), data["x2"].to_numpy()
        known = {"mu": expit(0.5 * x1), "e": expit(0.2 * x2), "p": expit(0.3 * x1)}
        data = data.with_columns(**known)
        names = {"outcome_model": "mu", "treatment_model": "e", "selection_model": "p"}
        arguments |= {option: cfsql.Known(column) for option, column in names.items()}
    if case.get("samples") == 3:
        parts = {"observational": 0, "trial": 1, "target": 2}
        arguments |= {role: data.filter(s=s) for role, s in parts.items()}
        arguments["target"] = arguments["target"].drop("a", "y")
    else:
        arguments |= {"data": data, "source": "s"}
    options = {"setting": "observational"} | {k: case[k] for k in REFERENCE_OPTIONS if k in case}
    arrays = {name: data[name].to_numpy() for name in data.columns}
    kinds = {"cells": case.get("cells", False), "pooled": case.get("pooled", False)}
    return arguments, options, Reference(arrays, known=known, **kinds, **options)


@cache
def expected(name):
    _, options, reference = build(CASES[name])
    ignores_arm = options["setting"] == "observational"
    keys, values, z = reference.influence(lambda k: reference.estimates(k, 0, ignores_arm))
    return dict(zip(keys, zip(values, reference.standard_errors(z), z.T, strict=True), strict=True))


def evaluate(study, case, metrics):
    arguments, options, reference = build(case)
    options |= {"threshold": reference.threshold} if reference.binary else {}
    under = 0 if arguments["treatment"] else None
    return study(**arguments).evaluate("g", under, metrics=metrics, estimator=ESTIMATORS, **options)


def key(row):
    return row["estimator"], row["metric"], row.get("sex", 0)


ON_SPARK = ["observational-treated", "joint-all", "three-samples-joint", "by-continuous-trimmed"]
ON_SPARK += ["survey", "frequency-in-clusters", "cells", "known"]


@pytest.mark.local
@pytest.mark.parametrize("name", on_spark(CASES, ON_SPARK))
def test_every_metric_and_its_error(study, name):
    wanted = expected(name)
    metrics = list(dict.fromkeys(metric for _, metric, _ in wanted))
    rows = evaluate(study, CASES[name], metrics).to_polars().to_dicts()
    assert len(rows) == len(wanted)
    for row in rows:
        estimate, error, _ = wanted[key(row)]
        assert row["estimate"] == pytest.approx(estimate, rel=1e-8), key(row)
        # Where the error is 0, finite differences give rounding noise of about 1e-10.
        assert row["std_error"] == pytest.approx(error, rel=1e-5, abs=1e-9), key(row)


@pytest.mark.local
@pytest.mark.parametrize("name", on_spark(["joint", "joint-all", "trimmed"], ["trimmed"]))
def test_influence_values_are_finite_differences(study, name, monkeypatch):
    seen = {}

    def capture(question, lines):
        answer = Answer(question, lines)
        estimation = answer.estimation
        x1 = question.stack.catalog.number("x1").node
        values = {
            f"z{at}": estimation.influence_values([(line.estimand, 0)])[0]
            for at, line in enumerate(lines)
        }
        rows = np.array(
            sorted(question.stack.engine.query(question.cohort.rows.select({"x": x1} | values)))
        )
        for line, z in zip(lines, rows.T[1:], strict=True):
            seen[line.masses[0].estimator, line.labels["metric"], 0] = z
        return answer.result()

    monkeypatch.setattr(evaluation, "answer", capture)
    wanted = expected(name)
    evaluate(study, CASES[name], list(dict.fromkeys(metric for _, metric, _ in wanted)))
    order = np.argsort(build(CASES[name])[2].data["x1"])
    assert seen.keys() == wanted.keys()
    for labels, z in seen.items():
        np.testing.assert_allclose(z, wanted[labels][2][order], rtol=1e-4, atol=1e-9)


@pytest.mark.local
@pytest.mark.parametrize("name", on_spark(["by", "survey", "three-arms", "pooled"], ["three-arms"]))
def test_contrasts_of_arms(study, name):
    arguments, options, reference = build(CASES[name])

    def contrasts(k):
        treated, untreated = reference.estimates(k, 1), reference.estimates(k, 0)
        found = {}
        for (estimator, metric, group), one in treated.items():
            if metric == "mean":
                other = untreated[estimator, metric, group]
                found[estimator, "difference", group] = one - other
                found[estimator, "ratio", group] = one / other
                found[estimator, "odds_ratio", group] = one / (1 - one) / (other / (1 - other))
        return found

    keys, values, z = reference.influence(contrasts)
    wanted = dict(zip(keys, zip(values, reference.standard_errors(z), strict=True), strict=True))
    arguments["covariates"] = ["x1", "x2", "ln(g / (1 - g))"]
    result = study(**arguments).effect(1, versus=0, estimator=ESTIMATORS, **options)
    rows = result.to_polars().filter(versus="0").to_dicts()
    assert len(rows) == len(wanted)
    for row in rows:
        assert (row["estimate"], row["std_error"]) == pytest.approx(wanted[key(row)], rel=1e-5)


def test_paired_differences_of_models(study):
    data = simulate(200, 1).filter(s=0).drop(DESIGN.values())
    arrays = {name: data[name].to_numpy() for name in data.columns}
    first, second = Reference(arrays), Reference(arrays | {"g": arrays["h"]})
    first.x = second.x = np.column_stack([first.x, second.x[:, -1]])

    def differences(k):
        one, other = first.estimates(k, 0), second.estimates(k, 0)
        return {metric: other["dr", metric, 0] - one["dr", metric, 0] for metric in ("mse", "auc")}

    _, values, z = first.influence(differences)
    result = study(data, **ROLES).evaluate({"old": "g", "new": "h"}, under=0)
    paired = result.to_polars().filter(model="new", versus="old")
    np.testing.assert_allclose(paired["estimate"], values, rtol=1e-8)
    np.testing.assert_allclose(paired["std_error"], first.standard_errors(z), rtol=1e-5)


@pytest.mark.parametrize("design", [[], ["frequency"]])
def test_trimming_at_a_quantile(study, design):
    case = {"trim_quantile": 0.8, "setting": "transport", "by": "sex", "design": design}
    reference = build(case)[2]
    wanted = reference.estimates(np.ones(len(reference.y)), 0)
    for row in evaluate(study, case, ["mse", "sensitivity"]).to_polars().to_dicts():
        assert row["estimate"] == pytest.approx(wanted[key(row)], rel=1e-8)
