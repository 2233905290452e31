"""Gives each nuisance model's predictions for one question, fitting only what is new."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from operator import attrgetter
from typing import NamedTuple

from cfsql import progress
from cfsql.builder.nodes import EVERYONE, ONE, TRUE, ZERO, Array, Key, Named, Node, apply
from cfsql.data.cohort import Cohort, key_of
from cfsql.data.terms import Part, Term
from cfsql.data.variables import Factor
from cfsql.errors import ConvergenceError, SpecificationError, count
from cfsql.notes import Notes
from cfsql.nuisance import glm, support
from cfsql.nuisance.basis import INTERCEPT, Basis, Regressor, variable_of
from cfsql.nuisance.models import Cells, Model
from cfsql.nuisance.moments import Regression
from cfsql.nuisance.support import MOST_CELLS, Group

_MOST_SCORE_LEVELS = 100


@dataclass
class Memory:
    """What a study has learned about one set of rows."""

    fits: dict[Regression, glm.FittedGLM] = field(default_factory=dict)
    aliases: dict[Regression, tuple[dict[int, Array], Array]] = field(default_factory=dict)
    knots: dict[tuple[Node, Node, int], list[float]] = field(default_factory=dict)


class Task(NamedTuple):
    """What a model is asked to predict, and from which rows."""

    name: str
    description: str
    response: Node
    rows: Group
    size: float
    family: str = "binomial"


class Prediction(NamedTuple):
    node: Node
    # What it tends to under separation, and the terms that would then be to blame.
    limit: Node
    suspects: tuple[str, ...] = ()
    cells: Key = EVERYONE


class Fitter:
    def __init__(
        self, cohort: Cohort, c: Node, scores: Mapping[str, Node], memory: Memory, notes: Notes
    ) -> None:
        """`scores` holds each prediction that the question evaluates, on the scale of the link."""
        self.cohort, self.c, self.notes = cohort, c, notes
        self._scores, self._memory = scores, memory
        self._basis = Basis(cohort, memory.knots)
        self._supported: list[tuple[set[Node], Node, Node]] = []
        self._factors: dict[Model, list[Factor]] = {}
        self._everyone = cohort.people(cohort.design.samples).total()

    def is_pooled(self, model: Model) -> bool:
        """Whether one regression serves all arms. Cells are the same either way."""
        mentioned = any(self.cohort.stack.reads_treatment(text) for text in model.texts)
        return mentioned and not isinstance(model.given, Cells)

    def _conditioned_on(self) -> list[Regressor]:
        by = [Term(factor.text, (Part(factor.text, "factor"),)) for factor in self.cohort.by]
        scores = [Regressor(node, text, is_added=True) for text, node in self._scores.items()]
        return self._basis.regressors(by, is_added=True) + scores

    def regressors(self, model: Model, arm: int | None = None) -> list[Regressor]:
        found = [INTERCEPT, *self._basis.regressors(model.terms, arm)]
        if not model.is_default:
            return found
        own = {regressor.node for regressor in found}
        return found + [added for added in self._conditioned_on() if added.node not in own]

    def factors(self, model: Model) -> list[Factor]:
        """The columns that make the cells of a saturated model. The arm is never one of them."""
        stack = self.cohort.stack
        if model not in self._factors:
            found = [variable_of(stack, part, True) for term in model.terms for part in term.parts]
            found += self.cohort.by * model.is_default
            factors = [f for f in found if isinstance(f, Factor) and f is not stack.treatment]
            if model.is_default and self._scores:
                scores = [Regressor(node, text) for text, node in self._scores.items()]
                varying = self._varying_in_cells(scores, list(dict.fromkeys(factors)))
                for score in varying:
                    ((values,),) = self.cohort.rows.aggregate([("COUNT(DISTINCT {})", score.node)])
                    if values > _MOST_SCORE_LEVELS:
                        raise SpecificationError(
                            f"`{score.term}` takes {values:,} values and varies within cells, "
                            f"which is too fine for `Cells` in `{model.option}`. Round it, or use "
                            "a regression."
                        )
                    factors.append(stack.catalog.factor(score.term))
                stack.snapshot()
                self.cohort.rows.table = stack.table
            self._factors[model] = list(dict.fromkeys(factors))
        return self._factors[model]

    def predict(
        self, model: Model, task: Task, target: Group | None = None, arm: int | None = None
    ) -> Prediction:
        """With `target`, the fitted rows must support it. With `arm`, predict under that arm."""
        if isinstance(model.given, Cells):
            return self._cell_means(model, task, target)
        regressors = self.regressors(model)
        columns = tuple(regressor.node for regressor in regressors)
        regression = Regression(task.family, columns, task.response, self.c, task.rows.where)
        if regression not in self._memory.fits:
            progress.step(f"fitting {task.description}")
            self._memory.fits[regression] = glm.fit(
                self.cohort.rows, regression, task.size, task.name, task.description
            )
        fitted = self._memory.fits[regression]
        solution = fitted.solution
        wanted = regressors if arm is None else self.regressors(model, arm)
        if target is not None:
            support.require_aliases_hold(
                self.cohort, wanted, solution.aliases, fitted.centre, task.rows, target
            )
            self._supported.append((set(columns), task.rows.where, target.where))
        self._note_aliases(regressors, solution.aliases, task)
        if not solution.converged or (target and solution.is_perfect):
            self._require_stable(fitted, regressors, task)
        suspects = [] if solution.drift is None else fitted.drifting(regressors)
        node = fitted.at(tuple(regressor.node for regressor in wanted))
        return Prediction(node, fitted.limit(), tuple(regressor.term for regressor in suspects))

    def _note_aliases(
        self, regressors: Sequence[Regressor], aliases: Mapping[int, Array], task: Task
    ) -> None:
        used = {regressor.term for at, regressor in enumerate(regressors) if at not in aliases}
        for regressor in regressors:
            if regressor.term not in used and not regressor.is_added:
                self.notes.add(
                    f"`{regressor.term}` is aliased (constant, or given by other terms), and was "
                    f"dropped from {task.description}."
                )

    def _require_stable(
        self, fitted: glm.FittedGLM, regressors: Sequence[Regressor], task: Task
    ) -> None:
        """A perfect fit has definite predictions only if two-valued columns make it."""
        suspects = fitted.drifting(regressors) if len(regressors) > 1 else []
        if fitted.solution.converged:
            measures = [("COUNT(DISTINCT {})", regressor.node) for regressor in suspects]
            if max(self.cohort.rows.aggregate(measures)[0]) <= 2:
                return
        names = ", ".join(f"`{regressor.term}`" for regressor in suspects) or "its terms"
        cause = (
            "predict the response perfectly" if fitted.solution.is_perfect else "are too extreme"
        )
        raise ConvergenceError(
            f"The fit of {task.description} does not converge on {count(task.size, 'row')}: the "
            f"values of {names} {cause}. Use fewer or coarser terms, or rescale them."
        )

    def cells(self, factors: Sequence[Factor]) -> Key:
        everyone = Group(TRUE, "row")
        occupied = (
            support.occupied_cells(self.cohort, factors, everyone, everyone) if factors[1:] else {}
        )
        if len(occupied) > MOST_CELLS:
            raise SpecificationError(
                f"`Cells` would have over {MOST_CELLS:,} cells, which is the limit. Use fewer "
                "terms, or a regression."
            )
        return key_of(factors, occupied)

    def mean(self, response: Node, rows: Node, cells: Key) -> Node:
        return apply("models/cells", "mean", fitted=rows, c=self.c, y=response, cell=cells)

    def _cell_means(self, model: Model, task: Task, target: Group | None) -> Prediction:
        factors = self.factors(model)
        cells = self.cells(factors)
        if target is not None:
            self.require_support(model, task.rows, target, task.size)
        node = Named(
            self.mean(task.response, task.rows.where, cells),
            task.name,
            f"The cell means of {task.description}.",
        )
        return Prediction(node, node, tuple(factor.text for factor in factors), cells)

    def require_support(self, model: Model, source: Group, target: Group, size: float) -> None:
        """Refuse a target that differs from the source in a way that the model cannot bridge."""
        if isinstance(model.given, Cells):
            if factors := self.factors(model):
                support.require_cells(self.cohort, factors, source, target)
            return
        regressors = self.regressors(model)
        columns = {regressor.node for regressor in regressors}
        rows = (source.where, target.where)
        if len(columns) > 1 and not any(
            columns <= c and rows == (s, t) for c, s, t in self._supported
        ):
            aliases, centre = self._aliases(regressors, source.where, size)
            support.require_aliases_hold(self.cohort, regressors, aliases, centre, source, target)
            self._supported.append((columns, *rows))

    def _aliases(
        self, regressors: Sequence[Regressor], where: Node, size: float
    ) -> tuple[dict[int, Array], Array]:
        columns = tuple(regressor.node for regressor in regressors)
        regression = Regression("gaussian", columns, ZERO, ONE, where)
        if regression not in self._memory.aliases:
            self._memory.aliases[regression] = glm.aliases_of(self.cohort.rows, regression, size)
        return self._memory.aliases[regression]

    def warn_if_lacking(self, model: Model) -> None:
        """A model given as terms is used as it is, even if it ignores what the question reads."""
        stack = self.cohort.stack
        named = {part.text for term in model.terms for part in term.parts}
        wanted = [added for added in self._conditioned_on() if added.term not in named]
        if model.is_default or not wanted or model.known_values:
            return
        if isinstance(model.given, Cells):
            lacking = self._varying_in_cells(wanted, self.factors(model))
        else:
            terms = [
                t for t in model.terms if not any(stack.reads_treatment(p.text) for p in t.parts)
            ]
            own = [INTERCEPT, *self._basis.regressors(terms)]
            # Columns span no more than their number, which spares a wide pass for a fine `by`.
            terms_wanted = groupby(wanted, attrgetter("term"))
            wanted = [
                added for _, columns in terms_wanted for added in islice(columns, 2 * len(own))
            ]
            aliases, _ = self._aliases(own + wanted, TRUE, self._everyone)
            lacking = [added for at, added in enumerate(wanted, len(own)) if at not in aliases]
        if lacking:
            names = ", ".join(dict.fromkeys(f"`{added.term}`" for added in lacking))
            self.notes.warn(
                f"`{model.option}` lacks {names}, which the question conditions on, so the "
                "estimates may be biased. Add it to the model's terms."
            )

    def _varying_in_cells(
        self, columns: Sequence[Regressor], factors: Sequence[Factor]
    ) -> list[Regressor]:
        measures = [("MAX({0}) - MIN({0})", column.node) for column in columns]
        found = self.cohort.rows.aggregate(measures, [f.node for f in factors], limit=MOST_CELLS)
        return [c for at, c in enumerate(columns, len(factors)) if any(r[at] > 1e-9 for r in found)]
