"""Some replicates, found together. Subclasses say where the rows are summed."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from cfsql.builder.nodes import Array, Coefficient, Fit, Node, Total
from cfsql.engines.arrays import Vector
from cfsql.inference.bootstrap.plan import Plan

_MOST_STEPS = 60
# A replicate has converged when a step gains this share of what its first did.
_TOLERANCE = 1e-6
# As a share of the full sample's information. It holds a column with no rows where it was.
_RIDGE = 1e-9
# A coefficient is lost when its variance is this many times the full sample's.
_LOST = 1e3


class Batch(ABC):
    def __init__(self, plan: Plan, size: int) -> None:
        self.plan, self.size = plan, size
        # Replicates x parts, and replicates x centred columns.
        self.totals: dict[Node, Array] = {}
        self.coefficients: dict[Node, Array] = {}
        # For each fit or learner, the replicates in which it failed.
        self.failures: dict[Node, Vector] = {}
        self._inverses: dict[Node, Vector] = {}

    @abstractmethod
    def sum(self, totals: Sequence[Total]) -> None: ...

    @abstractmethod
    def find(self, node: Node) -> None:
        """A running sum, a least value or a learner's predictions."""

    @abstractmethod
    def move(self, fit: Fit, coefficients: Array) -> None:
        """Make these the coefficients of the fit's predictions."""

    @abstractmethod
    def moments(self, fit: Fit) -> tuple[Array, Array]:
        """Each replicate's gradient and information."""

    def run(self) -> None:
        fits = [node for stage in self.plan.stages for node in stage if isinstance(node, Fit)]
        within_fits = {node for fit in fits for node in self.plan.risk_sets(fit)}
        for stage in self.plan.stages:
            if totals := [node for node in stage if isinstance(node, Total)]:
                self.sum(totals)
            for node in stage:
                if isinstance(node, Fit):
                    self._refit(node)
                elif not isinstance(node, Total) and node not in within_fits:
                    self.find(node)

    def _refit(self, fit: Fit) -> None:
        """Newton's method from the full sample's fit, in units of that fit's information."""
        fitted = self.plan.fits[fit]
        start, root = fitted.solution.coefficients, fitted.solution.root
        ridge = _RIDGE * np.eye(root.shape[1])
        place, step = np.zeros((2, self.size, root.shape[1]))
        gain, tolerance = np.zeros((2, self.size))
        is_open, is_broken = np.ones(self.size, bool), np.zeros(self.size, bool)
        self.move(fit, start[None])
        risk_sets = self.plan.risk_sets(fit)
        for steps in range(_MOST_STEPS):
            for node in risk_sets:
                self.find(node)
            gradient, information = self.moments(fit)
            is_broken |= ~np.isfinite(information.sum(axis=(1, 2)) + gradient.sum(axis=1))
            gradient[is_broken], information[is_broken] = 0, 0
            gradient = gradient @ root
            inverse = np.linalg.inv(root.T @ information @ root + ridge)
            # A step that passed far over the top is taken half back.
            passed = is_open & ((gradient * step).sum(axis=1) < -0.7 * gain)
            newton = np.einsum("bij,bj->bi", inverse, gradient)
            step = np.where(passed[:, None], step / 2, newton) * is_open[:, None]
            place += np.where(passed[:, None], -step, step)
            gain = np.where(passed, gain / 2, (gradient * step).sum(axis=1))
            tolerance = tolerance if steps else _TOLERANCE * gain + 1e-20
            self.move(fit, start + place @ root.T)
            is_open &= (passed | (gain > tolerance)) & (fitted.regression.family != "gaussian")
            if not is_open.any():
                break
        self._inverses[fit], self.failures[fit] = inverse, is_open | is_broken

    @property
    def thinned(self) -> Vector:
        """The replicates in which some column of a fit lost its rows, or all of their events."""
        lost = [np.einsum("bii->bi", own).max(axis=1) > _LOST for own in self._inverses.values()]
        return np.asarray(np.any([np.zeros(self.size, bool), *lost], axis=0))

    def coefficient(self, node: Coefficient) -> Array:
        values = np.full((self.size, len(node.fits)), np.nan)
        for part, fit in enumerate(node.fits):
            if fit:
                fitted = self.plan.fits[fit]
                loadings = node.loadings @ fitted.uncentre
                unit = loadings @ fitted.solution.root
                is_kept = unit @ self._inverses[fit] @ unit <= _LOST * (unit @ unit)
                is_kept &= ~self.failures[fit]
                values[is_kept, part] = (self.coefficients[fit] @ loadings)[is_kept]
        return values
