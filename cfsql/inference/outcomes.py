"""What the outcome model expects of the target's rows under one arm."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter

from cfsql.builder.compose import add, apply, only, times
from cfsql.builder.nodes import ZERO, Node
from cfsql.data.terms import Term
from cfsql.data.values import Outcome
from cfsql.errors import SpecificationError
from cfsql.inference.censoring import Censoring, Seen
from cfsql.inference.weights import Weighting
from cfsql.nuisance.known import known_value
from cfsql.nuisance.models import GLM, Known, Model
from cfsql.nuisance.tasks import Prediction, Task


def family_of(model: object, outcome: Outcome, text: str) -> str:
    family = "binomial" if outcome.is_binary else "gaussian"
    if isinstance(model, GLM) and model.family:
        family = model.family
    if family == "binomial" and not 0 <= outcome.low <= outcome.high <= 1:
        raise SpecificationError(f"`family='binomial'` needs `{text}` to lie within [0, 1].")
    return family


@dataclass
class Expectations:
    weighting: Weighting
    model: Model
    covariates: tuple[Term, ...]
    outcome: Outcome
    arm: int | None
    censoring: Censoring | None
    # Under a tilt: the mean itself, or else the weights of its regressions.
    known: Node | None = None
    weight: Node | None = None

    @property
    def _fitted_arm(self) -> int | None:
        """None, if one regression serves all arms."""
        is_pooled = not self.model.known_values and self.weighting.fitter.is_pooled(self.model)
        return None if is_pooled else self.arm

    def seen_in(self, arm: int | None) -> Seen:
        assert self.censoring
        return self.censoring.of_arm(self.weighting.source, arm)

    @property
    def seen(self) -> Seen:
        """The rows that its regressions are fitted on."""
        return self.seen_in(self._fitted_arm)

    def next(self, last: Node, expected: Callable[["Expectations"], Node]) -> Node:
        """What is regressed to find the expectation of a value. Visits put others in between."""
        return last

    @cached_property
    def _prediction(self) -> Prediction:
        if self.known:
            return Prediction(self.known, self.known)
        if isinstance(self.model.given, Known):
            mu = known_value(self.weighting.cohort, self.model, self.arm, self.outcome.is_binary)
            return Prediction(mu, mu)
        return self._predict(self.model, self.task()[0])

    def task(self) -> tuple[Task, int | None]:
        """The outcome model's, and the arm to predict under if the model pools them."""
        task = self._task("mu", "the outcome model", self._response, self.family)
        return task, self.arm if self._fitted_arm is None else None

    @property
    def _response(self) -> Node:
        return self.next(self.outcome.node, attrgetter("mu"))

    def refitted(self, weight: Node | None, extra: tuple[tuple[Node, Node], ...]) -> Node:
        """The outcome model with other weights or further columns, as `Task` has them."""
        task = self._task("mu", "the refitted outcome model", self._response, self.family)
        return self._predict(
            self.model, task._replace(weight=weight or task.weight, extra=extra)
        ).node

    @property
    def family(self) -> str:
        return family_of(self.model.given, self.outcome, self.weighting.cohort.stack.outcome.text)

    @property
    def mu(self) -> Node:
        return self._prediction.node

    @cached_property
    def residual_variance(self) -> Node:
        """One for the arm or, under a saturated model, one for each cell."""
        seen = self.seen if self.arm is None else self.seen_in(self.arm)
        rows, cells = seen.rows.where, self._prediction.cells
        squares = apply("losses/squared", "loss", y=only(rows, self._response), g=self.mu)
        later = self.next(ZERO, attrgetter("residual_variance"))
        return self.weighting.fitter.mean(add([squares, later]), rows, cells, self._weight(seen))

    def of_loss(self, loss: Node) -> Node:
        """The expectation of any loss, by regressing it as the outcome is regressed."""
        model = self.model
        if isinstance(model.given, Known):
            model = replace(model, given=GLM(), terms=self.covariates, is_default=True)
        response = self.next(loss, lambda later: later.of_loss(loss))
        task = self._task("expected_loss", "the model of the loss", response, "gaussian")
        return self._predict(model, task).node

    def of_factor(self, factor: Node) -> Node:
        """The expectation of a tilt's factor, which is positive."""
        return self._predict(
            self.model, self._task("s", "the model of the tilt", factor, "poisson")
        ).node

    def _weight(self, seen: Seen) -> Node:
        return times(self.weight or self.weighting.fitter.c, seen.weight)

    def _predict(self, model: Model, task: Task) -> Prediction:
        under = self.arm if self._fitted_arm is None else None
        return self.weighting.fitter.predict(model, task, self.weighting.target, under)

    def _task(self, name: str, what: str, response: Node, family: str) -> Task:
        weighting, arm, seen = self.weighting, self._fitted_arm, self.seen
        if arm is not None:
            what += f" of arm {weighting.cohort.treatment.level(arm)!r}"
        size = weighting.cohort.people(weighting.setting.sources, arm).total()
        return Task(name, what, response, seen.rows, size, family, self._weight(seen))
