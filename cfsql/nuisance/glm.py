"""Fits a regression, and turns it into a value for each row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cfsql.builder.compose import apply
from cfsql.builder.nodes import Array, Block, Coefficient, Fit, Named, Node, beneath
from cfsql.engines.rows import Rows
from cfsql.nuisance import moments, newton
from cfsql.nuisance.expansion import Regressor
from cfsql.nuisance.moments import Regression

# Far enough along the drift that every separated row is at its bound.
_DRIFT_STEPS = 1e3
# No fit that has a solution moves the log odds so far over a standard deviation of a column.
_VAST = 1e4


@dataclass(eq=False)
class FittedGLM:
    regression: Regression
    solution: newton.Solution
    centre: Array
    name: str
    description: str

    def __post_init__(self) -> None:
        self.uncentre = moments.uncentred(self.centre)
        self.coefficients = self.uncentre @ self.solution.coefficients
        self.blocks: dict[tuple[Node, ...], Fit] = {}
        self.own = self.at(self.regression.columns)
        self.own.summand = self.regression.score(self.own)

    def at(self, columns: tuple[Node, ...]) -> Fit:
        """The prediction from these columns: the fitted ones, or those under a set treatment."""
        if columns not in self.blocks:
            prediction = self._predict(columns, self.coefficients)
            terms = [*zip(columns, self.coefficients, strict=True), (self.regression.offset, 1.0)]
            block = Fit(
                Named(prediction, self.name, f"The prediction of {self.description}."),
                self._solve,
                columns,
                self.blocks.get(self.regression.columns),
                moving=tuple(term for term in terms if _is_estimated(term[0])),
            )
            block.variance = apply(f"models/{self.regression.family}", "variance", mu=block)
            self.blocks[columns] = block
        return self.blocks[columns]

    def _predict(self, columns: Sequence[Node], coefficients: Array) -> Node:
        regression = self.regression
        return moments.predicted(regression.family, columns, coefficients, regression.offset)

    def _solve(self, sums: Array) -> Array:
        root = self.solution.root
        return self.uncentre @ (root @ (root.T @ (self.uncentre.T @ sums)))

    def limit(self) -> Node:
        """The prediction that the fit tends to: 0 or 1 on the rows that it separates."""
        drift = self.solution.drift
        if drift is None:
            return self.own
        far = self.solution.coefficients + _DRIFT_STEPS * drift
        return self._predict(self.regression.columns, self.uncentre @ far)

    @property
    def is_bounded(self) -> bool:
        """Whether the loss has a least value. With negative masses, it may fall for ever."""
        solution = self.solution
        sizes = np.abs(solution.coefficients * solution.spreads)
        is_vast = self.regression.family == "binomial" and not sizes.max() < _VAST
        return solution.converged and not is_vast

    @property
    def is_one_sided(self) -> bool:
        """Whether a logistic regression has no events, or nothing else."""
        intercept = abs(self.solution.coefficients[0])
        return (
            self.regression.family == "binomial" and self.solution.drift is None and intercept > 30
        )

    def is_drifting(self, column: int) -> bool:
        """Whether the coefficient would grow for ever."""
        if self.solution.drift is None:
            return False
        sizes = np.abs(self.uncentre @ self.solution.drift) * self.solution.spreads
        return bool(sizes[column] > 1e-3 * sizes.max())

    def drifting(self, regressors: Sequence[Regressor]) -> list[Regressor]:
        """A column of each term that does most of the separating."""
        solution = self.solution
        direction = solution.coefficients if solution.drift is None else solution.drift
        sizes = np.abs(direction * solution.spreads)[1:]
        if not sizes.any():
            return []
        order = [at for at in np.argsort(-sizes) if sizes[at] > 0.3 * sizes.max()]
        return list({regressors[at + 1].term: regressors[at + 1] for at in order}.values())[:3]


def _is_estimated(node: Node) -> bool:
    return bool(node.inputs) and any(isinstance(below, Block) for below in beneath([node]))


def coefficient(fits: Sequence[FittedGLM | None], loadings: Array) -> Node:
    """A weighted sum of the coefficients, for each group that has a fit."""
    values = [np.nan if fit is None else loadings @ fit.coefficients for fit in fits]
    blocks = tuple(fit.own if fit else None for fit in fits)
    return Coefficient(blocks, loadings, np.array(values))


def fit(rows: Rows, regression: Regression, size: float, name: str, description: str) -> FittedGLM:
    passes = moments.passes(rows, regression, size)
    return FittedGLM(regression, newton.solve(passes), passes.centre, name, description)


def aliases_of(rows: Rows, regression: Regression, size: float) -> tuple[dict[int, Array], Array]:
    """The aliases among a linear regression's columns, and their centre, without a fit."""
    passes = moments.passes(rows, regression, size)
    gram = passes(np.zeros(len(regression.columns))).information
    return newton.find_aliases(gram), passes.centre
