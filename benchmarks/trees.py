"""Standardizes 1,000 BART draws over a registry, against stochtree's own prediction.

Sampling is left out of both times. stochtree predicts a slice, and its time is scaled up.
"""

from unittest import mock

import numpy as np

import cfsql
from benchmarks.data import COVARIATES, cohort
from benchmarks.timing import peak_megabytes, timed
from cfsql.nuisance import bart

SLICE = 3000


def measure(rows, is_binary):
    """stochtree's seconds, cfsql's, the gap between their draws, and the peak megabytes."""
    trial, target = cohort(1000, clinical=True), cohort(rows, clinical=True, seed=1)[COVARIATES]
    if not is_binary:
        trial = trial.with_columns(y=4 * trial["g"] + trial["y"])
    roles = {"outcome": "y", "covariates": COVARIATES, "outcome_model": cfsql.BART()}
    sample = bart.sample

    def draws(own, keep):
        """The draws of the mean, and what `keep` takes of the sampling's seconds and its model."""
        kept = []

        def sampled(*arguments):
            seconds, model = timed(sample, *arguments)
            kept.append(keep(seconds, model))
            return model

        with (
            mock.patch.object(bart, "sample", sampled),
            cfsql.Study(trial=trial, target=own, **roles) as study,
        ):
            return study.mean(estimator="om").draws["value"].to_numpy(), *kept

    # The study frees stochtree's model, so the peak is taken before one is kept.
    whole, (_, sampling) = timed(draws, target, lambda seconds, model: seconds)
    peak = peak_megabytes()
    found, model = draws(target[:SLICE], lambda seconds, model: model)
    scale = {"scale": "probability"} if is_binary else {}
    x = target[:SLICE].to_numpy(order="c")
    theirs, wanted = timed(lambda: model.predict(x, terms="y_hat", **scale).mean(axis=0))
    return theirs * rows / SLICE, whole - sampling, np.abs(found - wanted).max(), peak
