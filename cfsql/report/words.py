"""What a report calls things."""

from collections.abc import Iterable

from cfsql.analyses.metrics import METRICS

ESTIMATORS = {
    "naive": "an unadjusted comparison",
    "om": "outcome modelling (standardization)",
    "ipw": "inverse probability weighting",
    "dr": "a doubly robust estimator (augmented inverse probability weighting)",
    "tmle": "targeted maximum likelihood",
    "wreg": "weighted outcome regression",
    "bang_robins": "the estimator of Bang and Robins",
    "sate": "the trial's own effect, from posterior draws",
    **dict.fromkeys(["wvd", "we1", "we2"], "posterior draws under pseudo-weights"),
    "pred": "posterior prediction",
    "pencomp": "a spline of the propensity score",
}
SOURCES = {
    "transport": "the trial",
    "observational": "the observational sample",
    "joint": "both samples together",
    "published": "the published estimate",
}
POPULATIONS = {
    "target": "the target population",
    "trial": "the trial's population",
    "all": "all the samples together",
    "treated": "the treated",
}


def joined(texts: Iterable[str]) -> str:
    *others, last = list(dict.fromkeys(texts)) or [""]
    return f"{', '.join(others)} and {last}" if others else last


def metric_name(metric: str, is_binary: bool) -> str:
    of_risks = {
        "mean": "risk",
        "difference": "risk difference",
        "ratio": "risk ratio",
        "mse": "Brier score",
    }
    words = {name: own.words for name, own in METRICS.items()} | {"ici": "ICI"}
    return (words | (of_risks if is_binary else {})).get(metric) or metric.replace("_", " ")
