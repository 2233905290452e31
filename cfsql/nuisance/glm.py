"""Fits a regression, and turns it into a value for each row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cfsql.builder.nodes import Array, Fit, Named, Node, apply
from cfsql.engines.rows import Rows
from cfsql.nuisance import moments, newton
from cfsql.nuisance.basis import Regressor
from cfsql.nuisance.moments import Regression

# Far enough along the drift that every separated row is at its bound.
_DRIFT_STEPS = 1e3


@dataclass(eq=False)
class FittedGLM:
    regression: Regression
    solution: newton.Solution
    centre: Array
    name: str
    description: str

    def __post_init__(self) -> None:
        self._uncentre = moments.uncentred(self.centre)
        self._blocks: dict[tuple[Node, ...], Fit] = {}
        fit = self.regression
        own = self.at(fit.columns)
        values = {"fitted": fit.where, "c": fit.weight, "y": fit.response, "mu": own}
        own.summand = apply("models/score", "score", **values)

    def at(self, columns: tuple[Node, ...]) -> Fit:
        """The prediction from these columns: the fitted ones, or those under a set treatment."""
        if columns not in self._blocks:
            prediction = self._predict(columns, self.solution.coefficients)
            origin = self._blocks.get(self.regression.columns)
            block = Fit(
                Named(prediction, self.name, f"The prediction of {self.description}."),
                self._solve,
                columns,
                origin,
            )
            block.variance = apply(f"models/{self.regression.family}", "variance", mu=block)
            self._blocks[columns] = block
        return self._blocks[columns]

    def _predict(self, columns: Sequence[Node], coefficients: Array) -> Node:
        return moments.predicted(self.regression.family, columns, self._uncentre @ coefficients)

    def _solve(self, sums: Array) -> Array:
        return self._uncentre @ (self.solution.inverse_information @ (self._uncentre.T @ sums))

    def limit(self) -> Node:
        """The prediction that the fit tends to: 0 or 1 on the rows that it separates."""
        drift = self.solution.drift
        if drift is None:
            return self.at(self.regression.columns)
        return self._predict(
            self.regression.columns, self.solution.coefficients + _DRIFT_STEPS * drift
        )

    def drifting(self, regressors: Sequence[Regressor]) -> list[Regressor]:
        """A column of each term that does most of the separating."""
        solution = self.solution
        direction = solution.coefficients if solution.drift is None else solution.drift
        sizes = np.abs(direction * solution.spreads)[1:]
        order = [at for at in np.argsort(-sizes) if sizes[at] > 0.3 * sizes.max()]
        return list({regressors[at + 1].term: regressors[at + 1] for at in order}.values())[:3]


def fit(rows: Rows, regression: Regression, size: float, name: str, description: str) -> FittedGLM:
    passes = moments.passes(rows, regression, size)
    return FittedGLM(regression, newton.solve(passes), passes.centre, name, description)


def aliases_of(rows: Rows, regression: Regression, size: float) -> tuple[dict[int, Array], Array]:
    """The aliases among a linear regression's columns, and their centre, without a fit."""
    passes = moments.passes(rows, regression, size)
    gram = passes(np.zeros(len(regression.columns))).information
    return newton.find_aliases(gram), passes.centre
