"""Samples the posterior of a nuisance model, from the rows of a cohort."""

import zlib

import numpy as np
from numpy.typing import NDArray

from cfsql import progress
from cfsql.builder.nodes import ONE, Array, Node, beneath
from cfsql.data.units import ROW
from cfsql.engines.rows import MIN
from cfsql.nuisance import bart, learners
from cfsql.nuisance.bayes import BayesianRegression
from cfsql.nuisance.fitter import Fitter
from cfsql.nuisance.models import BART, Bayes, Model
from cfsql.nuisance.posteriors import Posterior
from cfsql.nuisance.tasks import Task
from cfsql.nuisance.training import resampled

# A BART of who is in a sample or an arm is fitted on at most so many rows of each class.
MOST_OF_A_CLASS = 5_000


def seed_of(fitter: Fitter, y: Array, first: Array | None) -> int:
    """Each arm has its own, which neither the order of the rows nor another sample changes.

    `first` has the number and the sample of an arm's first row. Its place tells like arms apart.
    """
    cohort, place = fitter.cohort, 0
    if first is not None:
        ((start,),) = cohort.rows.aggregate([(MIN, ROW)], where=cohort.having([int(first[1])]))
        place = int(first[0] - start)
    parts = [cohort.stack.roles.seed % 2**63, place, zlib.crc32(y.astype(np.float32).tobytes())]
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def posterior_of(fitter: Fitter, model: Model, task: Task, features: tuple[Node, ...]) -> Posterior:
    """People count alike in an outcome model, whatever their survey weights."""
    assert fitter.units
    cohort, given = fitter.cohort, model.given
    design, is_outcome = cohort.design, model.option == "outcome_model"
    weight = design.f if is_outcome else task.weight or fitter.c
    is_weighted = design.w is not ONE and design.w in beneath([weight])
    key = (model, features, task.response, task.rows.where, weight if is_weighted else None)
    where = task.rows.where
    if isinstance(given, BART) and not is_outcome:
        where = learners.balanced(cohort, task.response, where)
    fitter.notes.add(*learners.leaving_notes(cohort, type(given).__name__, where))
    if key not in fitter.memory.posteriors:
        progress.step(f"sampling {task.description}")
        rows = fitter.units.pull(
            cohort.rows, [task.response, weight, ROW, design.sample, *features], where
        )
        y, weights, x = rows[0], rows[1], rows[4:]
        seed, is_binary = (
            seed_of(fitter, y, rows[2:4, 0] if is_outcome else None),
            task.family == "binomial",
        )
        if isinstance(given, BART):
            drawn = _copies(weights) if is_outcome else _of_each_class(y, weights, seed)
            found: Posterior = bart.posterior(
                given, x[:, drawn], y[drawn], is_binary, seed, task.description
            )
        else:
            draws = given.draws if isinstance(given, Bayes) else Bayes().draws
            found = BayesianRegression(x, y, weights, is_binary, draws, seed, task.description)
        found.seed = seed
        fitter.memory.posteriors[key] = found
    return fitter.memory.posteriors[key]


def _copies(frequencies: Array) -> NDArray[np.intp]:
    if frequencies.sum() > bart.MOST_ROWS:  # enough to be refused
        return np.zeros(bart.MOST_ROWS + 1, np.intp)
    return np.arange(len(frequencies)).repeat(frequencies.astype(np.intp))


def _of_each_class(y: Array, weights: Array, seed: int) -> NDArray[np.intp]:
    """In proportion to their weights. That shifts the log odds, which the caller puts right."""
    rng, drawn = np.random.default_rng(seed), []
    for own in (y > 0.5, y <= 0.5):
        rows = rng.permutation(np.flatnonzero(own))
        drawn.append(rng.permutation(rows[resampled(weights[rows], rng)])[:MOST_OF_A_CLASS])
    return np.concatenate(drawn)
