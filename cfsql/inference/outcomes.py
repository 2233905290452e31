"""What the outcome model expects of the target's rows under one arm."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from cfsql.builder.nodes import Node, apply, only
from cfsql.data.terms import Term
from cfsql.data.values import Outcome
from cfsql.errors import SpecificationError
from cfsql.inference.weights import Weighting
from cfsql.nuisance.fitter import Prediction, Task
from cfsql.nuisance.known import known_value
from cfsql.nuisance.models import GLM, Known, Model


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
    # Under a tilt: the mean itself, or else the weights of its regressions.
    known: Node | None = None
    weight: Node | None = None

    @cached_property
    def _prediction(self) -> Prediction:
        if self.known:
            return Prediction(self.known, self.known)
        if isinstance(self.model.given, Known):
            mu = known_value(self.weighting.cohort, self.model, self.arm, self.outcome.is_binary)
            return Prediction(mu, mu)
        return self._regress(
            self.model, "mu", "the outcome model", self.outcome.node, self.family, self.weight
        )

    def refitted(self, weight: Node | None, extra: tuple[tuple[Node, Node], ...]) -> Node:
        """The outcome model with other weights or further columns, as `Task` has them."""
        what, y = "the refitted outcome model", self.outcome.node
        return self._regress(self.model, "mu", what, y, self.family, weight, extra).node

    @property
    def family(self) -> str:
        return family_of(self.model.given, self.outcome, self.weighting.cohort.stack.outcome.text)

    @property
    def mu(self) -> Node:
        return self._prediction.node

    @cached_property
    def residual_variance(self) -> Node:
        """One for the arm or, under a saturated model, one for each cell."""
        rows = self.weighting.source(self.arm).where
        squares = apply("losses/squared", "loss", y=only(rows, self.outcome.node), g=self.mu)
        return self.weighting.fitter.mean(squares, rows, self._prediction.cells, self.weight)

    def of_loss(self, loss: Node) -> Node:
        """The expectation of any loss, by regressing it as the outcome is regressed."""
        model = self.model
        if isinstance(model.given, Known):
            model = replace(model, given=GLM(), terms=self.covariates, is_default=True)
        return self._regress(
            model, "expected_loss", "the model of the loss", loss, "gaussian", self.weight
        ).node

    def of_factor(self, factor: Node) -> Node:
        """The expectation of a tilt's factor, which is positive."""
        return self._regress(self.model, "s", "the model of the tilt", factor, "poisson").node

    def _regress(
        self, model: Model, name: str, what: str, response: Node, family: str, *changes: Any
    ) -> Prediction:
        task, under = self._task(model, name, what, response, family, *changes)
        return self.weighting.fitter.predict(model, task, self.weighting.target, under)

    def task(self) -> tuple[Task, int | None]:
        """The outcome model's, and the arm to predict under if the model pools them."""
        return self._task(self.model, "mu", "the outcome model", self.outcome.node, self.family)

    def _task(
        self, model: Model, name: str, what: str, response: Node, family: str, *changes: Any
    ) -> tuple[Task, int | None]:
        weighting = self.weighting
        pooled = weighting.fitter.is_pooled(model)
        arm = None if pooled else self.arm
        if arm is not None:
            what += f" of arm {weighting.cohort.treatment.level(arm)!r}"
        size = weighting.cohort.people(weighting.setting.sources, arm).total()
        task = Task(name, what, response, weighting.source(arm), size, family, *changes)
        return task, self.arm if pooled else None
