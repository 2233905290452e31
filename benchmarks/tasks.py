"""One question for each verb, as Python, as a study file and, where there is one, as a macro."""

import json
from typing import NamedTuple

import cfsql
from benchmarks.data import COVARIATES

FEW = COVARIATES[:5]
_SCORE = {"predictions": "g", "under": 0}
# Macros fit cell means, so theirs are the three binary covariates.
_CELLS = "covariates := (x7, x8, x9)"


class Task(NamedTuple):
    verb: str
    arguments: dict
    # The metric that is compared with the peer's, and the functions in `peers.py`.
    metric: str = ""
    peers: tuple[str, ...] = ()
    macro: str = ""
    roles: dict = {}  # noqa: RUF012


TASKS = {
    "check": Task("check", {}),
    "balance": Task(
        "balance",
        {},
        peers=("balance", "causallib_balance"),
        macro=f"cf_balance({{}}, {{{{'x0': x0, 'x1': x1}}}}, treatment := a, under := 0, {_CELLS})",
    ),
    "overlap": Task("overlap", {}, peers=("overlap",)),
    "mean": Task(
        "mean",
        {"under": 0},
        "mean",
        ("mean",),
        f"cf_mean({{}}, y, treatment := a, under := 0, {_CELLS})",
    ),
    "effect": Task(
        "effect",
        {"under": 1},
        "difference",
        ("effect", "causallib", "doubleml", "delicatessen"),
        f"cf_effect({{}}, y, a, under := 1, versus := 0, {_CELLS})",
    ),
    "tmle": Task("effect", {"under": 1, "estimator": "tmle"}, "difference", ("tmle",)),
    "brier": Task("evaluate", _SCORE | {"metrics": "mse"}, "mse", ("brier",)),
    "auc": Task(
        "evaluate",
        _SCORE | {"metrics": ["mse", "auc"]},
        "auc",
        ("auc",),
        f"cf_metrics({{}}, y, if(g > 0.4, 0.6, 0.2), treatment := a, under := 0, {_CELLS})",
    ),
    "tilts": Task(
        "evaluate",
        _SCORE | {"metrics": "mse", "tilt": [at / 10 for at in range(-10, 11)]},
        peers=("tilts",),
    ),
    "fit": Task("fit", {"predictors": FEW, "under": 0}, peers=("fit",)),
    "cross_validate": Task(
        "cross_validate",
        {"candidates": {"few": FEW, "all": COVARIATES}, "under": 0},
        peers=("cross_validate",),
    ),
    "calibration": Task("calibration", _SCORE, peers=("calibration",)),
    "roc": Task("roc", _SCORE, "auc", ("roc",)),
    "decision_curve": Task("decision_curve", _SCORE, peers=("decision_curve",)),
    "benchmark": Task(
        "benchmark", {"under": 1, "versus": 0}, peers=("benchmark",), roles={"source": "s"}
    ),
    "ignorability": Task(
        "ignorability", {"under": 1}, roles={"source": "s", "outcome_model": {"Bayes": {}}}
    ),
    "hazard_ratio": Task(
        "hazard_ratio",
        {"under": 1},
        "hazard_ratio",
        ("lifelines",),
        roles={"outcome": {"time": "time", "status": "y", "horizon": 2}},
    ),
}
# From a trial to a target, which is not in the grid.
CARRIED = Task("effect", {"under": 1}, "difference", roles={"source": "s"})


def _roles(task, covariates):
    return {"outcome": "y", "treatment": "a", "covariates": covariates} | task.roles


def open_study(task, data, covariates=COVARIATES, **options):
    roles = _roles(task, covariates)
    if isinstance(roles["outcome"], dict):
        roles["outcome"] = cfsql.Event(**roles["outcome"])
    if "outcome_model" in roles:
        roles["outcome_model"] = cfsql.Bayes()
    return cfsql.Study(data, **roles, **options)


def ask(study, task):
    """The estimate of the task's metric, if it has one."""
    result = getattr(study, task.verb)(**task.arguments)
    if not task.metric:
        return float("nan")
    return result.to_polars().filter(metric=task.metric)["estimate"].item()


def answer(task, data, covariates=COVARIATES, options=None):
    """From the data to the estimate, in a new study."""
    with open_study(task, data, covariates, **options or {}) as study:
        return ask(study, task)


def _toml(value):
    if not isinstance(value, dict):
        return json.dumps(value)
    return "{ " + ", ".join(f"{key} = {_toml(own)}" for key, own in value.items()) + " }"


def study_file(task, path, covariates):
    top = {"format_version": 1, "data": path} | _roles(task, covariates)
    lines = [
        [f"{key} = {_toml(own)}" for key, own in part.items()] for part in (top, task.arguments)
    ]
    return "\n".join([*lines[0], f"[{task.verb}]", *lines[1], ""])
