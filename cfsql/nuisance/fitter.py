"""Gives each nuisance model's predictions for one question, fitting only what is new."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from cfsql import progress
from cfsql.builder.compose import apply, combine, implies, only, per_part
from cfsql.builder.nodes import ONE, TRUE, ZERO, Array, Key, Named, Node, Refitted, Total, beneath
from cfsql.data.cohort import Cohort, key_of
from cfsql.data.terms import Part, Term
from cfsql.data.units import COUNT, Units
from cfsql.data.variables import Factor
from cfsql.errors import ConvergenceError, SpecificationError, count
from cfsql.notes import Notes
from cfsql.nuisance import cox, glm, support
from cfsql.nuisance.basis import Basis, variable_of
from cfsql.nuisance.expansion import INTERCEPT, Regressor
from cfsql.nuisance.models import Cells, Model
from cfsql.nuisance.moments import Regression
from cfsql.nuisance.posteriors import Posterior
from cfsql.nuisance.support import MOST_CELLS, Group
from cfsql.nuisance.tasks import Prediction, Task

_MOST_SCORE_LEVELS = 100


@dataclass
class Memory:
    """What a study has learned about one set of rows."""

    fits: dict[Regression, glm.FittedGLM] = field(default_factory=dict)
    aliases: dict[Regression, tuple[dict[int, Array], Array]] = field(default_factory=dict)
    knots: dict[tuple[Node, Node, int], list[float]] = field(default_factory=dict)
    posteriors: dict[object, Posterior] = field(default_factory=dict)


@dataclass
class Conditions:
    """What a question conditions on beside its `by` columns, which the default models then get."""

    # The predictors of a model that is being fitted.
    terms: Sequence[Term] = ()
    # The predictions that are evaluated, on the scale of the link; and the parts that they read.
    scores: Mapping[str, Node] = field(default_factory=dict)
    parts: Sequence[Part] = ()


class Fitter:
    """Of regressions and cell means. `FlexibleFitter` adds learners and BART."""

    def __init__(
        self,
        cohort: Cohort,
        samples: Sequence[int],
        c: Node,
        conditions: Conditions,
        memory: Memory,
        notes: Notes,
    ) -> None:
        self.cohort, self.c, self.notes = cohort, c, notes
        self.conditions, self.memory = conditions, memory
        self.basis = Basis(cohort, memory.knots, cohort.having(samples))
        self.units: Units | None = None
        self.notes_aliases = True
        self._supported: list[tuple[set[Node], Node, Node]] = []
        self._factors: dict[Model, list[Factor]] = {}
        self._regressors: dict[tuple[object, ...], list[Regressor]] = {}
        self.everyone = cohort.people(cohort.design.samples).total()

    def is_pooled(self, model: Model) -> bool:
        """Whether one regression serves all arms. Cells are the same either way."""
        mentioned = any(self.cohort.stack.reads_treatment(text) for text in model.texts)
        return mentioned and not isinstance(model.given, Cells)

    def conditioned_on(self) -> list[Regressor]:
        by = [Term(factor.text, (Part(factor.text, "factor"),)) for factor in self.cohort.by]
        scores = self.conditions.scores.items()
        found = self.basis.regressors([*by, *self.conditions.terms], is_added=True)
        return found + [Regressor(node, text, is_added=True) for text, node in scores]

    def regressors(self, model: Model, arm: int | None = None) -> list[Regressor]:
        if (key := (model.terms, arm)) not in self._regressors:
            self._regressors[key] = replace(self.basis, arm=arm).regressors(model.terms)
        found = [INTERCEPT, *self._regressors[key]]
        return found + self.added(model, found)

    def added(self, model: Model, own: Sequence[Regressor]) -> list[Regressor]:
        wanted = {added.node: added for added in self.conditioned_on()} if model.is_default else {}
        have = {regressor.node for regressor in own}
        return [added for node, added in wanted.items() if node not in have]

    def factors(self, model: Model) -> list[Factor]:
        """The columns that make the cells of a saturated model. The arm is never one of them."""
        stack = self.cohort.stack
        if model not in self._factors:
            found = [variable_of(stack, part, True) for term in model.terms for part in term.parts]
            found += self.cohort.by * model.is_default
            factors = [f for f in found if isinstance(f, Factor) and f is not stack.treatment]
            if model.is_default and self.conditions.parts:
                read = {p.text: variable_of(stack, p).node for p in self.conditions.parts}
                columns = [Regressor(node, text) for text, node in read.items()]
                for column in self.varying_in_cells(columns, list(dict.fromkeys(factors))):
                    ((values,),) = self.cohort.rows.aggregate([("COUNT(DISTINCT {})", column.node)])
                    if values > _MOST_SCORE_LEVELS:
                        raise SpecificationError(
                            f"`{column.term}` takes {values:,} values and varies within cells, "
                            f"which is too fine for `Cells` in `{model.option}`. Round it, or use "
                            "a regression."
                        )
                    factors.append(stack.catalog.factor(column.term))
                stack.snapshot()
                self.cohort.rows.table = self.units.table if self.units else stack.table
            self._factors[model] = list(dict.fromkeys(factors))
        return self._factors[model]

    def predict(
        self, model: Model, task: Task, target: Group | None = None, arm: int | None = None
    ) -> Prediction:
        """With `target`, the fitted rows must support it. With `arm`, predict under that arm."""
        if isinstance(model.given, Cells):
            return self._cell_means(model, task, target)
        regressors, wanted = (
            self.regressors(model, under)
            + [Regressor(pair[at], "the weights", is_added=True) for pair in task.extra]
            for at, under in enumerate([None, arm])
        )
        return self.regress(regressors, wanted, task, target)

    def fitted(self, regression: Regression, task: Task) -> glm.FittedGLM:
        if regression not in self.memory.fits:
            progress.step(f"fitting {task.description}")
            fit = cox.fit if isinstance(regression, cox.Hazards) else glm.fit
            self.memory.fits[regression] = fit(
                self.cohort.rows, regression, task.size, task.name, task.description
            )
        return self.memory.fits[regression]

    def regress(
        self,
        regressors: list[Regressor],
        wanted: list[Regressor],
        task: Task,
        target: Group | None,
        offset: Node = ZERO,
    ) -> Prediction:
        columns = tuple(regressor.node for regressor in regressors)
        weight = task.weight or self.c
        regression = Regression(
            task.family, columns, task.response, weight, task.rows.where, offset
        )
        fitted = self.fitted(regression, task)
        solution = fitted.solution
        if target is not None:
            support.require_aliases_hold(
                self.cohort, wanted, solution.aliases, fitted.centre, task.rows, target
            )
            self._supported.append((set(columns), task.rows.where, target.where))
        self.note_aliases(regressors, solution.aliases, task)
        if not solution.converged or (target and solution.is_perfect):
            self.require_stable(fitted, regressors, task)
        suspects = [] if solution.drift is None else fitted.drifting(regressors)
        node = fitted.at(tuple(regressor.node for regressor in wanted))
        return Prediction(node, fitted.limit(), tuple(regressor.term for regressor in suspects))

    def note_aliases(
        self, regressors: Sequence[Regressor], aliases: Mapping[int, Array], task: Task
    ) -> None:
        used = {regressor.term for at, regressor in enumerate(regressors) if at not in aliases}
        for regressor in regressors:
            if self.notes_aliases and regressor.term not in used and not regressor.is_added:
                self.notes.add(
                    f"`{regressor.term}` is aliased (constant, or given by other terms), and was "
                    f"dropped from {task.description}."
                )

    def require_stable(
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

    def mean(self, response: Node, rows: Node, cells: Key, weight: Node | None = None) -> Node:
        """A cell that a bootstrap replicate leaves empty keeps its mean."""
        mean = apply(
            "models/cells", "mean", fitted=rows, c=weight or self.c, y=response, cell=cells
        )
        if COUNT not in beneath([self.c]):
            return mean
        is_drawn = combine("size > 0", size=Total(only(rows, self.c), cells))
        return Refitted(mean, only(is_drawn, mean, per_part(cells, self.cohort.rows.value(mean))))

    def _cell_means(self, model: Model, task: Task, target: Group | None) -> Prediction:
        factors = self.factors(model)
        cells = self.cells(factors)
        if target is not None:
            self.require_support(model, task.rows, target, task.size)
        mean = self.mean(task.response, task.rows.where, cells, task.weight)
        node = Named(mean, task.name, f"The cell means of {task.description}.")
        return Prediction(node, node, tuple(factor.text for factor in factors), cells)

    def require_support(
        self, model: Model, source: Group, target: Group, size: float, arm: int | None = None
    ) -> None:
        """Refuse a target that differs from the source in a way that the model cannot bridge."""
        if isinstance(model.given, Cells):
            if factors := self.factors(model):
                support.require_cells(self.cohort, factors, source, target)
            return
        regressors = self.regressors(model)
        columns = {regressor.node for regressor in regressors}
        rows = (source.where, target.where)
        if len(columns) > 1 and not any(
            columns <= c and implies(s, source.where) and t is target.where
            for c, s, t in self._supported
        ):
            aliases, centre = self.aliases(regressors, source.where, size)
            wanted = self.regressors(model, arm)
            support.require_aliases_hold(self.cohort, wanted, aliases, centre, source, target)
            self._supported.append((columns, *rows))

    def aliases(
        self, regressors: Sequence[Regressor], where: Node, size: float
    ) -> tuple[dict[int, Array], Array]:
        columns = tuple(regressor.node for regressor in regressors)
        regression = Regression("gaussian", columns, ZERO, ONE, where)
        if regression not in self.memory.aliases:
            self.memory.aliases[regression] = glm.aliases_of(self.cohort.rows, regression, size)
        return self.memory.aliases[regression]

    def varying_in_cells(
        self, columns: Sequence[Regressor], factors: Sequence[Factor]
    ) -> list[Regressor]:
        measures = [("MAX({0}) - MIN({0})", column.node) for column in columns]
        found = self.cohort.rows.aggregate(measures, [f.node for f in factors], limit=MOST_CELLS)
        return [c for at, c in enumerate(columns, len(factors)) if any(r[at] > 1e-9 for r in found)]
