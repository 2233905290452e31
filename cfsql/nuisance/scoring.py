"""Fitted scikit-learn estimators as functions of a matrix of features x rows.

Spark sends this module to its executors, so it imports nothing of cfsql.
"""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

Matrix = NDArray[np.float64]


class Layout:
    """The names of a learner's features, and the levels of those that are coded by position."""

    def __init__(
        self,
        names: list[str],
        levels: dict[str, list[Any]],
        by_name: bool,
        is_nameless: bool = False,
    ) -> None:
        self.names, self.levels = names, levels
        # Whether the estimator picks columns by name, or was fitted on a bare array.
        self.by_name, self.is_nameless = by_name, is_nameless

    def frame(self, matrix: Matrix) -> Any:
        columns = [
            pl.Series(name, self.levels[name]).gather(values.astype(np.int64))
            if name in self.levels
            else pl.Series(name, values)
            for name, values in zip(self.names, matrix, strict=True)
        ]
        frame = pl.DataFrame(columns)
        if self.is_nameless:
            return frame.to_numpy()
        # Some of scikit-learn's ways to choose columns work with pandas alone.
        return frame.to_pandas() if self.by_name and find_spec("pandas") else frame


def predict(estimator: Any, features: Any) -> Matrix:
    """A regressor's prediction, or a classifier's chance of the later of its two classes."""
    if hasattr(estimator, "predict_proba"):
        return np.asarray(estimator.predict_proba(features), float)[:, 1]
    return np.asarray(estimator.predict(features), float).reshape(-1)


class Corrected:
    """A doubly robust fit: `main` predicts the outcome model, and `correction` its residual.

    A classifier learns a residual r as the chance (r + 1) / 2.
    """

    def __init__(self, main: Any, correction: Any, is_risk: bool) -> None:
        self.main, self.correction, self.is_risk = main, correction, is_risk

    def predict(self, features: Any) -> Matrix:
        residual = predict(self.correction, features)
        if hasattr(self.correction, "predict_proba"):
            residual = 2 * residual - 1
        total: Matrix = predict(self.main, features) + residual
        return total.clip(0, 1) if self.is_risk else total


class Scorer:
    """One estimator's predictions or, with two, the first's less the second's."""

    def __init__(self, layout: Layout, estimators: Sequence[Any], is_risk: bool) -> None:
        self.layout, self.estimators, self.is_risk = layout, estimators, is_risk

    def __call__(self, matrix: Matrix) -> Matrix:
        features = self.layout.frame(matrix)
        sides = [predict(estimator, features) for estimator in self.estimators]
        first, *others = [side.clip(0, 1) if self.is_risk else side for side in sides]
        return first - others[0] if others else first


class ByFold:
    """Scores each row with the estimator that did not see its fold, which is the first feature."""

    def __init__(self, scorers: Sequence[Scorer]) -> None:
        self.scorers = scorers

    def __call__(self, matrix: Matrix) -> Matrix:
        values = np.zeros(matrix.shape[1])
        for fold, scorer in enumerate(self.scorers):
            if (rows := matrix[0] == fold).any():
                values[rows] = scorer(matrix[1:, rows])
        return values


class Interpolator:
    """Straight lines between the points of a grid, and beyond them, on the scale of the link."""

    def __init__(self, axes: Sequence[Matrix], sides: Matrix, is_risk: bool) -> None:
        self.axes, self.sides, self.is_risk = axes, sides, is_risk

    def __call__(self, matrix: Matrix) -> Matrix:
        from scipy.interpolate import RegularGridInterpolator
        from scipy.special import expit, logit

        sides = logit(self.sides.clip(1e-15, 1 - 1e-15)) if self.is_risk else self.sides
        wide = [at for at, axis in enumerate(self.axes) if len(axis) > 1]
        values = sides.T.reshape(*(len(self.axes[at]) for at in wide), len(sides))
        if wide:
            axes = [self.axes[at] for at in wide]
            values = RegularGridInterpolator(axes, values, "linear", False, None)(matrix[wide].T)
        found = np.broadcast_to(values, (matrix.shape[1], len(sides))).T
        first, *others = expit(found) if self.is_risk else found
        return np.array(first - others[0] if others else first)
