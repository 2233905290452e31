"""Density integration: the outcome model, averaged over draws of the other covariates.

Those are modelled one after another in the target, each given the predictors and the ones before
it. A number is normal about a linear regression, and each level is a logistic regression among
the rows that no earlier level has taken.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from cfsql import progress
from cfsql.analyses.answer import Answer
from cfsql.analyses.freezing import freeze
from cfsql.analyses.question import Question
from cfsql.analyses.stages import Draft, require_few
from cfsql.builder.compose import apply, both, combine, is_in, number, only
from cfsql.builder.nodes import EVERYONE, ONE, TRUE, Array, Fit, Node
from cfsql.data import expressions
from cfsql.data.terms import Part, Term, columns_of
from cfsql.data.variables import UNKNOWN, Factor, Variable
from cfsql.engines.arrays import Vector, evaluate
from cfsql.engines.quantiles import quantiles
from cfsql.engines.rows import COUNT_IF
from cfsql.errors import SpecificationError
from cfsql.inference.estimates import Estimand
from cfsql.inference.intervals import critical_value
from cfsql.inference.masses import Masses
from cfsql.nuisance import glm
from cfsql.nuisance.basis import variable_of
from cfsql.nuisance.expansion import INTERCEPT, Regressor
from cfsql.nuisance.models import GLM
from cfsql.nuisance.moments import Regression
from cfsql.nuisance.support import Group
from cfsql.nuisance.tasks import Task
from cfsql.prediction.encoding import Encoding
from cfsql.prediction.reading import read_columns
from cfsql.prediction.surfaces import Grid, Surface

DRAWS = 1024
MOST_POINTS, _POINTS_ON_AN_AXIS = 5_000, (5, 41)
_POINTS_AT_ONCE = 64


@dataclass(frozen=True)
class Density:
    """As the predictors of `fit`: integrate the outcome model over the other covariates.

    Args:
        terms: The predictors.
    """

    terms: Sequence[str] | None = None


def own_columns(names: Sequence[str], terms: Sequence[Term]) -> list[Term]:
    """The columns that some terms read, as terms. They are the axes of the grid."""
    parts = [part for term in terms for part in term.parts]
    factors = {expressions.find_name(p.text, names) for p in parts if p.form == "factor"}
    return [
        Term(name, (Part(name, "factor" if name in factors else "plain"),))
        for name in columns_of(names, terms)
    ]


class Step(NamedTuple):
    """The model of a number, with its variance; or of one level, against the later ones."""

    variable: Variable
    fit: glm.FittedGLM
    variance: Node | None = None
    level: int = 0


class Variables(NamedTuple):
    """Those of the outcome model."""

    # The ones that the predictors settle, at each point of the grid.
    settled: dict[Node, Vector]
    drawn: list[Variable]
    # Numbers that are computed from other columns, with their SQL; and the drawn columns.
    derived: dict[Variable, str]
    columns: dict[str, Variable]


def integrated(question: Question, terms: Sequence[Term], sides: list[Masses]) -> Draft:
    has_gaps = question.cohort.gaps - {question.stack.outcome}
    if not isinstance(question.specification.outcome_model.given, GLM) or has_gaps:
        raise SpecificationError(
            "`Density` needs a regression as its `outcome_model`, and no missing covariates."
        )
    encoding = freeze(
        question, own_columns(question.stack.catalog.names, terms), question.weighting.target.where
    )
    axes, points = _grid(question, encoding)
    variables = _variables(question, terms, points)
    steps, last_levels = _steps(question, terms, variables.drawn)
    by_block: dict[Node, glm.FittedGLM] = {
        fit.own: fit for fit in question.weighting.fitter.memory.fits.values()
    }
    mus = [mu for masses in sides if isinstance(mu := masses.expectations.mu, Fit)]
    fits = [by_block[mu.origin] for mu in mus] + [step.fit for step in steps]
    parameters = [
        Estimand(glm.coefficient([fit], row)) for fit in fits for row in np.eye(len(fit.centre))
    ] + [Estimand(step.variance) for step in steps if step.variance]
    require_few(len(parameters))
    progress.step("integrating the outcome model")
    integral = _Integral(question, points, variables, steps, last_levels, mus)
    size = len(next(iter(points.values())))
    found = [integral(slice(at, at + _POINTS_AT_ONCE)) for at in range(0, size, _POINTS_AT_ONCE)]
    estimates, slopes = (np.concatenate(own, axis=1) for own in zip(*found, strict=True))
    is_risk = by_block[mus[0].origin].regression.family == "binomial"

    def finish(answer: Answer | None) -> Surface:
        if answer is None:
            return Grid(axes, estimates, None, 0, is_risk)
        variance = ((answer.covariance(parameters) @ slopes) * slopes).sum(axis=0)
        critical = critical_value(question.choices.confidence, answer.freedom(answer.lines[0]))
        return Grid(axes, estimates, np.sqrt(np.maximum(variance, 0)), critical, is_risk)

    return Draft(encoding, [], parameters, finish)


def _grid(question: Question, encoding: Encoding) -> tuple[list[Array], dict[str, list[Any]]]:
    """Each axis, and each column's value at every point. Numbers have even steps and quantiles."""
    cohort, target = question.cohort, question.weighting.target.where
    values: dict[str, list[Any]] = {}
    for part, coding in encoding.codings.items():
        x = variable_of(question.stack, part).node
        is_flag = coding.levels is None and _is_flag(question, x)
        values[part.text] = list(coding.levels or (encoding.usual[part.text] if is_flag else ()))
    smooth = [part for part in encoding.codings if not values[part.text]]
    room = MOST_POINTS / np.prod([len(own) or 1 for own in values.values()], dtype=float)
    each = min(int(room ** (1 / max(len(smooth), 1))), _POINTS_ON_AN_AXIS[1])
    if not values or each < (_POINTS_ON_AN_AXIS[0] if smooth else 1):
        raise SpecificationError(
            f"`Density` needs one predictor or more, on a grid of at most {MOST_POINTS:,} points. "
            "Use fewer predictors, or a regression."
        )
    for part in smooth:
        shares, x = np.linspace(0, 1, each), variable_of(question.stack, part).node
        (own,) = quantiles(cohort.rows, x, shares.tolist(), cohort.design.f, target, EVERYONE)
        values[part.text] = np.unique((own + own[0] + shares * (own[-1] - own[0])) / 2).tolist()
    axes = [
        np.array(range(len(coding.levels)) if coding.levels else values[part.text], float)
        for part, coding in encoding.codings.items()
    ]
    points = list(product(*values.values()))
    return axes, {name: [point[at] for point in points] for at, name in enumerate(values)}


def _is_flag(question: Question, x: Node) -> bool:
    others = [(COUNT_IF, combine("x <> 0 AND x <> 1", x=x))]
    return not question.cohort.rows.aggregate(others, where=question.weighting.target.where)[0][0]


def _variables(
    question: Question, terms: Sequence[Term], points: dict[str, list[Any]]
) -> Variables:
    stack, names = question.stack, question.stack.catalog.names
    texts: dict[Variable, str] = {}
    for term, arm in product(
        [*terms, *question.specification.outcome_model.terms], question.levels
    ):
        for part in term.parts:
            variable, text = variable_of(stack, part, arm=arm), part.text
            if stack.treatment and arm is not None and stack.reads_treatment(text):
                level = stack.treatment.level(arm)
                text = expressions.with_treatment(text, stack.treatment.text, level, names)
            if variable is not stack.treatment:
                texts[variable] = text
    reads = {v: expressions.columns_of(text, names) for v, text in texts.items()}
    settled = [v for v in texts if reads[v] <= set(points)]
    columns = {
        n: v for v in texts if (n := expressions.find_name(texts[v], names)) and v not in settled
    }
    derived = {}
    for v in (v for v in texts if v not in (*settled, *columns.values())):
        is_tied = reads[v] & set(points) or any(reads[v] & reads[o] for o in texts if o is not v)
        if is_tied and not isinstance(v, Factor) and not _is_flag(question, v.node):
            derived[v] = texts[v]
            for name in sorted(reads[v] - set(points) - set(columns)):
                raise SpecificationError(
                    f"`Density` draws `{name}` to compute `{v.text}`, so `{name}` must be a term "
                    "of the outcome model too."
                )
    drawn = [v for v in texts if v not in settled and v not in derived]
    drawn.sort(key=lambda v: (v not in columns.values(), v.text, v.name))
    return Variables(_computed({v: texts[v] for v in settled}, points), drawn, derived, columns)


def _computed(texts: Mapping[Variable, str], columns: Mapping[str, Any]) -> dict[Node, Vector]:
    wanted = [(text, isinstance(variable, Factor)) for variable, text in texts.items()]
    found = {}
    for variable, column in zip(texts, read_columns(columns, None, wanted)[0][1:], strict=True):
        is_factor = isinstance(variable, Factor)
        own = np.array([*map(variable.code, column)] if isinstance(variable, Factor) else column)
        if column.has_nulls() or not np.isfinite(own).all() or (is_factor and UNKNOWN in own):
            raise SpecificationError(
                f"`{variable.text}` has no known value at some of the points or draws of "
                "`Density`. Make it a column, or use a regression."
            )
        found[variable.node] = own
    return found


def _steps(
    question: Question, terms: Sequence[Term], others: Sequence[Variable]
) -> tuple[list[Step], dict[Node, int]]:
    """The regressions in order, and the level that each discrete variable has if it takes none."""
    fitter, target = question.weighting.fitter, question.weighting.target.where
    regressors = [INTERCEPT, *fitter.basis.regressors(terms)]
    size = question.cohort.people(question.setting.targets).total()
    steps, last_levels = [], {}

    def fitted(text: str, family: str, response: Node, where: Node) -> glm.FittedGLM:
        columns = tuple(regressor.node for regressor in regressors)
        task = Task("x", f"the model of `{text}`", response, Group(where, "row"), size)
        fit = fitter.fitted(Regression(family, columns, response, fitter.c, where), task)
        if not fit.solution.converged:
            fitter.require_stable(fit, regressors, task)
        return fit

    for variable in others:
        x, columns = variable.node, [variable.node]
        if isinstance(variable, Factor) or _is_flag(question, x):
            found = question.cohort.rows.aggregate([(COUNT_IF, TRUE)], [x], target)
            *levels, last_levels[x] = sorted(int(code) for code, _ in found)
            columns = [only(is_in(x, [level]), ONE) for level in levels]
            for at, level in enumerate(levels):
                rest = both(target, combine("x >= level", x=x, level=number(level)))
                steps.append(
                    Step(
                        variable, fitted(variable.text, "binomial", columns[at], rest), None, level
                    )
                )
        else:
            fit = fitted(variable.text, "gaussian", x, target)
            squares = apply("losses/squared", "loss", y=x, g=fit.own)
            steps.append(Step(variable, fit, fitter.mean(squares, target, EVERYONE)))
        regressors += [Regressor(column, variable.text) for column in columns]
    return steps, last_levels


class _Integral:
    """At some points: each side's mean, and the slopes of their difference in every parameter."""

    def __init__(
        self,
        question: Question,
        points: Mapping[str, list[Any]],
        variables: Variables,
        steps: list[Step],
        last_levels: dict[Node, int],
        mus: list[Fit],
    ) -> None:
        from scipy.special import ndtri
        from scipy.stats import qmc

        self._steps, self._last_levels, self._mus = steps, last_levels, mus
        self._points, self._variables = points, variables
        sobol = qmc.Sobol(max(len(steps), 1), rng=question.stack.roles.seed % 2**63)
        self._uniform = sobol.random(DRAWS).T.clip(1e-12)
        self._normal = ndtri(self._uniform)
        self._variances = {
            step.variance: question.cohort.rows.value(step.variance).item()
            for step in steps
            if step.variance
        }

    def _derived(self, points: slice, known: Mapping[Node, Vector]) -> dict[Node, Vector]:
        columns = {
            name: pl.Series(own[points]).gather(np.arange(len(own[points])).repeat(DRAWS))
            for name, own in self._points.items()
        }
        for name, variable in self._variables.columns.items():
            columns[name] = pl.Series(known[variable.node])
            if isinstance(variable, Factor):
                columns[name] = pl.Series(variable.known_levels).gather(columns[name])
        return _computed(self._variables.derived, columns)

    def __call__(self, points: slice) -> tuple[Array, Array]:
        size = len(next(iter(self._points.values()))[points])
        known = {node: own[points].repeat(DRAWS) for node, own in self._variables.settled.items()}
        known |= {node: np.full(size * DRAWS, level) for node, level in self._last_levels.items()}

        def values(*nodes: Node) -> Array:
            return np.array(evaluate(nodes, known, size * DRAWS), float).reshape(-1, size, DRAWS)

        # The slopes of each draw's log density: in a step's linear predictor, and in its variance.
        scores, spreads = [], []
        for step, uniform, normal in zip(self._steps, self._uniform, self._normal, strict=False):
            x, (mean,) = step.variable.node, values(step.fit.own)
            if step.variance:
                variance = max(self._variances[step.variance], 1e-24 * (1 + mean.var()))
                known[x] = (mean + normal * variance**0.5).ravel()
                scores.append(normal / variance**0.5)
                spreads.append((normal**2 - 1) / (2 * variance))
            else:
                is_open = known[x].reshape(size, DRAWS) == self._last_levels[x]
                known[x][(is_open & (uniform < mean)).ravel()] = step.level
                scores.append(is_open * ((uniform < mean) - mean))
        known |= self._derived(points, known) if self._variables.derived else {}
        sides = values(*self._mus)
        gap = sides[0] - sides[1:].sum(axis=0)
        gap -= gap.mean(axis=1, keepdims=True)
        slopes = [
            (values(*mu.columns) * values(mu.variance)).mean(axis=2) * (-1) ** at
            for at, mu in enumerate(self._mus)
        ]
        for step, score in zip(self._steps, scores, strict=True):
            slopes.append((values(*step.fit.own.columns) * (gap * score)).mean(axis=2))
        slopes += [(gap * spread).mean(axis=1)[None] for spread in spreads]
        return sides.mean(axis=2), np.concatenate(slopes)
