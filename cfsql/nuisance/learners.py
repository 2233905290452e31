"""Cross-fits a scikit-learn estimator: no row is predicted by a fit that saw its fold."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cfsql.builder.compose import both, combine, either, number
from cfsql.builder.nodes import TRUE, Array, Node
from cfsql.data.cohort import Cohort
from cfsql.data.units import COUNT, DRAW, FOLD, FOLDS, Units
from cfsql.engines.rows import COUNT_IF, MAX, MIN
from cfsql.errors import count
from cfsql.nuisance.scoring import ByFold, Layout, Scorer
from cfsql.nuisance.training import predicting, train, weight_argument

# A model of who is in a sample or an arm sees at most so many of the commoner class for each of
# the rarer. Trees cannot learn chances of one in a thousand, and recalibration restores the odds.
MOST_IMBALANCE = 5
_ENGINE_NAMES = {"postgres": "PostgreSQL", "spark": "Spark"}


@dataclass(frozen=True)
class Lesson:
    """What is learned, and from which rows."""

    estimator: int  # its identity
    features: tuple[Node, ...]
    response: Node
    weight: Node
    where: Node
    cohort: Node


@dataclass(eq=False)
class CrossFit:
    estimator: Any
    lesson: Lesson
    layout: Layout
    # The features to predict from: those that were fitted, or those under a set treatment.
    wanted: tuple[Node, ...]
    balances: bool
    is_risk: bool
    seed: int
    description: str
    scorer: ByFold | None = None

    @property
    def training_nodes(self) -> list[Node]:
        lesson = self.lesson
        return [COUNT, FOLD, lesson.response, lesson.weight, *lesson.features]

    def train(self, rows: Array) -> ByFold:
        """From `training_nodes` x the training rows."""
        counts = rows[0]
        if (counts == counts.round()).all():  # whole copies, as any estimator takes
            rows = rows.repeat(counts.astype(np.intp), axis=1)
            rows[3] /= rows[0]
        _, folds, y, weight, *_ = rows
        if self.balances:
            weight = weight / np.where(y > 0.5, _mean(weight[y > 0.5]), _mean(weight[y <= 0.5]))
        fits = [
            train(
                self.estimator,
                self.layout,
                rows[4:],
                y,
                weight * (folds != fold),
                self.seed,
                self.description,
            )
            for fold in range(FOLDS)
        ]
        return ByFold([Scorer(self.layout, [fit], self.is_risk) for fit in fits])


def _mean(values: Array) -> float:
    return float(values.sum() / max(len(values), 1))


def balanced(cohort: Cohort, response: Node, where: Node) -> Node:
    """The rows to train on: all of the rarer class, and a seeded share of the commoner."""
    is_case = combine("y > 0.5", y=response)
    ((everyone, cases),) = cohort.rows.aggregate(
        [(COUNT_IF, TRUE), (COUNT_IF, is_case)], where=where
    )
    rare, common = sorted([cases, everyone - cases])
    if common <= MOST_IMBALANCE * rare:
        return where
    is_rare = is_case if cases == rare else combine("y <= 0.5", y=response)
    drawn = combine("draw < share", draw=DRAW, share=number(MOST_IMBALANCE * rare / common))
    return both(where, either(is_rare, drawn))


def cross_fit(cohort: Cohort, units: Units, new: CrossFit) -> tuple[Node, list[str]]:
    """The column of predictions, and notes on how it was made."""
    alike = {
        node: old
        for node, old in units.learned.items()
        if isinstance(old, CrossFit) and old.lesson == new.lesson
    }
    column = next((node for node, old in alike.items() if old.wanted == new.wanted), None)
    if column is None:
        new.scorer = next((old.scorer for old in alike.values()), None) or new.train(
            units.pull(cohort.rows, new.training_nodes, new.lesson.where)
        )
        with predicting(f"{type(new.estimator).__name__}, as {new.description},"):
            column = units.attach(cohort.rows, [FOLD, *new.wanted], new.scorer)
        units.learned[column] = new
    name = type(new.estimator).__name__
    how = f"{name} is {new.description}, cross-fitted over {FOLDS} folds"
    notes = [f"{how}{', and its log odds are recalibrated' * new.balances}."]
    notes += training_notes(cohort, new.estimator, new.lesson.weight, new.lesson.where)
    return column, notes + scoring_notes(cohort)


def training_notes(cohort: Cohort, estimator: Any, weight: Node, where: Node) -> list[str]:
    name, notes = type(estimator).__name__, []
    if not weight_argument(estimator):
        ((low, high),) = cohort.rows.aggregate([(MIN, weight), (MAX, weight)], where=where)
        if high - low > 1e-12 * high:
            notes.append(
                f"{name} takes no weights, so its rows were resampled in proportion to them."
            )
    return notes + leaving_notes(cohort, name, where)


def leaving_notes(cohort: Cohort, name: str, where: Node) -> list[str]:
    if not (engine := _ENGINE_NAMES.get(cohort.stack.engine.dialect)):
        return []
    ((rows,),) = cohort.rows.aggregate([(COUNT_IF, TRUE)], where=where)
    return [
        f"To train {name}, the features, response and weight of {count(rows, 'row')} came out of "
        f"{engine}."
    ]


def scoring_notes(cohort: Cohort, in_place: bool = True) -> list[str]:
    engine = cohort.stack.engine
    if engine.dialect not in _ENGINE_NAMES:
        return []
    if engine.runs_python and in_place:
        return [f"Rows were scored inside {_ENGINE_NAMES[engine.dialect]}."]
    return [
        f"The features of every analysed row came out of {_ENGINE_NAMES[engine.dialect]} in "
        "batches to be scored, and the predictions went back."
    ]
