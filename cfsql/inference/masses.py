"""A pseudo-population: the target as it would be under one arm, by one estimator."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from cfsql.builder.compose import add, apply, either, only
from cfsql.builder.nodes import FALSE, Key, Node
from cfsql.inference.outcomes import Expectations
from cfsql.inference.targeting import TARGETED
from cfsql.inference.tilt import Tilt
from cfsql.nuisance.support import Group

# Each estimator's file in sql/masses. The naive one weights its own rows by their case weights.
# One that imputes is doubly robust in form: r is t on the rows whose outcomes it keeps.
IMPUTING = ("sate", "wvd", "we1", "we2", "pred")
OF_DRAWS = (*IMPUTING, "pencomp")
ESTIMATORS = {
    "naive": "ipw",
    "om": "om",
    "ipw": "ipw",
    "dr": "dr",
    "pencomp": "om",
    **dict.fromkeys(TARGETED, "om"),
    **dict.fromkeys(IMPUTING, "dr"),
}


class Stretch(NamedTuple):
    """The follow-up from one visit to the next."""

    # The weights at its end, the rows that are followed within it, and those that go on.
    r: Node
    within: Node
    goes_on: Node


@dataclass(eq=False)
class Masses:
    estimator: str
    t: Node
    r: Node
    # r before it is normalised.
    unscaled: Node
    # The rows whose outcomes are used.
    source: Group
    f: Node
    groups: Key
    expectations: Expectations
    # In each group: the people analysed, and those of them whose outcomes are used.
    people: Counter[int]
    sources: Counter[int]
    # The outcome model, where the estimator has changed it or it is a posterior draw.
    targeted: Node | None = None
    tilt: Tilt | None = None
    visits: Sequence[Stretch] = ()

    @property
    def in_arm(self) -> Node:
        return self.source.where

    @property
    def stretches(self) -> Sequence[Stretch]:
        """Without visits, follow-up is all one."""
        return self.visits or [Stretch(self.r, self.in_arm, FALSE)]

    def under(self, tilt: Tilt, normalize: bool) -> "Masses":
        """A continuous outcome's tilt can leave few rows with any weight, as `ess` shows. Its
        weights are normalised again, or the estimate would depend on where the outcome's 0 is."""
        r = tilt.apply("r")
        if self.expectations.outcome.is_binary:
            return replace(self, r=r, tilt=tilt)
        if normalize and self.file == "ipw":
            r = apply("weights/normalize", "r", r=r, t=self.t, grp=self.groups)
        return replace(self, r=r, unscaled=r, tilt=tilt)

    @property
    def is_weighted(self) -> bool:
        """Whether fitted or known chances weight its outcomes."""
        return self.estimator not in ("om", *OF_DRAWS) and self.r is not self.t

    @property
    def y(self) -> Node:
        return self.expectations.outcome.node

    @property
    def file(self) -> str:
        """Where the source is the target, a doubly robust estimator's outcome model cancels."""
        cancels = self.estimator not in ("om", "pencomp") and self.r is self.t
        return "ipw" if cancels else ESTIMATORS[self.estimator]

    @property
    def total(self) -> Node:
        """The mass of cases and non-cases together."""
        return self.r if self.file == "ipw" else self.t

    @property
    def rows(self) -> Node:
        """Those that have any mass."""
        target = self.expectations.weighting.target.where
        return {"ipw": self.in_arm, "om": target, "dr": either(target, self.in_arm)}[self.file]

    @property
    def size(self) -> int:
        """About how many they are."""
        return (self.sources if self.file == "ipw" else self.people).total()

    def _mu(self, model: Expectations) -> Node:
        return self.targeted or model.mu

    @cached_property
    def m1(self) -> Node:
        return self._mass("m1", self.y, self._mu)

    @cached_property
    def m0(self) -> Node:
        return self._mass("m0", self.y, self._mu)

    def of_value(self, value: Node, expected: Callable[[Expectations], Node]) -> Node:
        """The mass of any value of the outcome, such as a loss. It takes the place of m1."""
        return self._mass("m1", only(self.in_arm, value), expected)

    def _mass(self, name: str, value: Node, expected: Callable[[Expectations], Node]) -> Node:
        if self.tilt and self.file != "ipw":
            m1 = self.tilt.mass(
                self.file, value, *map(expected, (self.expectations, self.tilt.tilted))
            )
            return m1 if name == "m1" else self.tilt.apply(name, m1=m1)
        model = {} if self.file == "ipw" else {"mu": expected(self.expectations)}
        return apply(f"masses/{self.file}", name, t=self.t, r=self.r, y=value, **model)

    @cached_property
    def ess(self) -> Node:
        return apply("weights/effective_size", "ess", r=self.unscaled, f=self.f, grp=self.groups)


@dataclass(eq=False)
class Mixture(Masses):
    """Under an uptake: the sum of the arms' masses, each on its share of every row."""

    sides: Sequence[Masses] = ()

    def _mass(self, name: str, value: Node, expected: Callable[[Expectations], Node]) -> Node:
        return add(
            replace(side, estimator=self.estimator)._mass(name, only(side.in_arm, value), expected)
            for side in self.sides
        )


def mean_of(masses: Masses, mass: Node | None = None) -> Node:
    return apply("metrics/mean", "mean", m1=mass or masses.m1, t=masses.t, grp=masses.groups)
