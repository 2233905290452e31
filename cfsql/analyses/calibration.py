"""Regressions of the outcome on a prediction, within a pseudo-population."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cfsql.analyses.question import Question
from cfsql.analyses.reading import Scored
from cfsql.builder.compose import apply, both, by_part, combine, in_part
from cfsql.builder.nodes import ONE, ZERO, Array, Column, Node
from cfsql.engines.arrays import evaluate
from cfsql.engines.quantiles import spline_knots
from cfsql.inference.estimates import Estimand
from cfsql.inference.masses import Masses
from cfsql.nuisance import glm
from cfsql.nuisance.expansion import spline_columns
from cfsql.nuisance.moments import mean_at, on_masses
from cfsql.nuisance.support import Group
from cfsql.nuisance.tasks import Task

FITTED = ("calibration_intercept", "calibration_slope", "ici")
SPLINE_DF = 3


@dataclass
class Calibration:
    """Each group has its own fits, or None where a fit has no finite solution."""

    question: Question
    masses: Masses
    score: Scored

    def __post_init__(self) -> None:
        self._family = "binomial" if self.question.outcome.is_binary else "gaussian"
        if self.score.certain:
            self.question.notes.warn(
                f"`{self.score.label}` is exactly 0 or 1 in {self.score.certain:,.0f} rows. Their "
                "log odds are set just past all others, and the calibration fits depend on that."
            )

    def _fits(self, columns: Sequence[Node], offset: Node = ZERO) -> list[glm.FittedGLM | None]:
        masses, groups = self.masses, self.question.cohort.groups
        fits: list[glm.FittedGLM | None] = [None] * len(groups.parts)
        for group in self.question.groups:
            rows = both(masses.rows, in_part(groups, group))
            size = masses.size * masses.people[group] / masses.people.total()
            task = Task("calibrated", "the calibration model", masses.m1, Group(rows, "row"), size)
            regression = on_masses(self._family, columns, masses.m1, masses.total, rows, offset)
            fit = self.question.weighting.fitter.fitted(regression, task)
            if fit.is_bounded and fit.solution.drift is None and not fit.is_one_sided:
                fits[group] = fit
        return fits

    @cached_property
    def _knots(self) -> list[float]:
        cohort, target = self.question.cohort, self.question.weighting.target.where
        return spline_knots(cohort.rows, self.score.link, SPLINE_DF, cohort.design.f, target)

    @cached_property
    def smooth(self) -> list[glm.FittedGLM | None]:
        return self._fits([ONE, *spline_columns(self.score.link, self._knots)])

    def metric(self, name: str) -> Estimand:
        if name == "calibration_intercept":
            return Estimand(glm.coefficient(self._fits([ONE], self.score.link), np.ones(1)))
        if name == "calibration_slope":
            fits = self._fits([ONE, self.score.link])
            varying = [fit if fit and not fit.solution.aliases else None for fit in fits]
            return Estimand(glm.coefficient(varying, np.array([0.0, 1.0])))
        groups = self.question.cohort.groups
        smooth = by_part(groups, [fit.own if fit else ZERO for fit in self.smooth])
        node = apply(
            "metrics/ici", "ici", smooth=smooth, g=self.score.g, t=self.masses.t, grp=groups
        )
        first = glm.coefficient(self.smooth, np.eye(len(self._knots) + (len(self._knots) < 2))[0])
        self.question.notes.add(
            "Noise alone makes the ICI positive, so its interval is no test of perfect calibration."
        )
        return Estimand(node, shares=(combine("1 + ABS(b)", b=first),))

    def point(self, link: float, within: Array) -> Estimand:
        """The smooth curve at a prediction, in the groups whose predictions reach it."""
        x = Column("x")
        columns = evaluate([ONE, *spline_columns(x, self._knots)], {x: np.array([link])}, 1)
        fits = [fit if inside else None for fit, inside in zip(self.smooth, within, strict=True)]
        node = mean_at(self._family, glm.coefficient(fits, np.ravel(columns)))
        return Estimand(node, "logit" if self._family == "binomial" else "linear")
