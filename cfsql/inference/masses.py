"""A pseudo-population: the target as it would be under one arm, by one estimator."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from cfsql.builder.nodes import Key, Node, apply, only
from cfsql.inference.outcomes import Expectations

# Each estimator's file in sql/masses. The naive one weights its own rows by their case weights.
ESTIMATORS = {"naive": "ipw", "om": "om", "ipw": "ipw", "dr": "dr"}


@dataclass(eq=False)
class Masses:
    estimator: str
    t: Node
    r: Node
    # r before it is normalised.
    unscaled: Node
    in_arm: Node
    f: Node
    groups: Key
    expectations: Expectations
    # In each group: the people analysed, and those of them whose outcomes are used.
    people: Counter[int]
    sources: Counter[int]

    @property
    def is_weighted(self) -> bool:
        """Whether fitted or known chances weight its outcomes."""
        return self.estimator != "om" and self.r is not self.t

    @property
    def y(self) -> Node:
        return self.expectations.outcome.node

    @cached_property
    def m1(self) -> Node:
        return self._mass("m1", self.y, lambda: self.expectations.mu)

    @cached_property
    def m0(self) -> Node:
        return self._mass("m0", self.y, lambda: self.expectations.mu)

    def of_value(self, value: Node, expected: Callable[[], Node]) -> Node:
        """The mass of any value of the outcome, such as a loss. It takes the place of m1."""
        return self._mass("m1", only(self.in_arm, value), expected)

    def _mass(self, name: str, value: Node, expected: Callable[[], Node]) -> Node:
        file = ESTIMATORS[self.estimator]
        if file == "dr" and self.r is self.t:  # the outcome model would cancel
            file = "ipw"
        model = {} if file == "ipw" else {"mu": expected()}
        return apply(f"masses/{file}", name, t=self.t, r=self.r, y=value, **model)

    @cached_property
    def ess(self) -> Node:
        return apply("weights/effective_size", "ess", r=self.unscaled, f=self.f, grp=self.groups)
