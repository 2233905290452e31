"""Expands terms into the columns of a regression, or the features of a learner."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

from cfsql.builder.compose import add, apply, number, only, times
from cfsql.builder.nodes import ONE, ZERO, Node
from cfsql.data.arms import arm_text
from cfsql.data.terms import Part, Term
from cfsql.data.variables import Factor
from cfsql.errors import SpecificationError
from cfsql.nuisance.scoring import Layout

MOST_COLUMNS = 1_000


@dataclass(frozen=True)
class Regressor:
    """A column of a regression, and the term that it comes from."""

    node: Node
    term: str
    factors: tuple[Factor, ...] = ()
    # Added by cfsql for the question's sake, so nobody need hear that it was redundant.
    is_added: bool = False
    name: str = ""


INTERCEPT = Regressor(ONE, "the intercept", name="(Intercept)")


@dataclass(frozen=True)
class Coding:
    """How a part becomes columns. A missing value is the level None or, in a number, a gap."""

    levels: tuple[Any, ...] | None = None
    knots: tuple[float, ...] = ()
    has_gaps: bool = False


def level_name(part: Part, level: object) -> str:
    text = f"({part.text})" if re.search("[<=>]", part.text) else part.text
    return f"{text} IS NULL" if level is None else f"{text} = {arm_text(level)}"


def spline_columns(x: Node, knots: Sequence[float]) -> list[Node]:
    at = [number(knot) for knot in knots]
    return [x] + [
        apply("models/spline", "basis", x=x, low=low, mid=mid, high=high)
        for low, mid, high in zip(at, at[1:], at[2:], strict=False)
    ]


class Expansion(ABC):
    """Subclasses say where the values of each part come from."""

    @abstractmethod
    def coding(self, part: Part) -> Coding: ...

    @abstractmethod
    def value(self, part: Part) -> Node: ...

    @abstractmethod
    def is_present(self, part: Part) -> Node:
        """Where a number has a value."""

    @abstractmethod
    def dummy(self, part: Part, level: object) -> Node: ...

    def factors(self, term: Term) -> tuple[Factor, ...]:
        return ()

    def regressors(self, terms: Sequence[Term], is_added: bool = False) -> list[Regressor]:
        found: list[Regressor] = []
        for term in terms:
            factors = self.factors(term)
            sides = [self._columns(part, alone=len(term.parts) == 1) for part in term.parts]
            if len(found) + prod(map(len, sides)) > MOST_COLUMNS:
                raise SpecificationError(
                    f"With `{term.text}`, a model has over {MOST_COLUMNS:,} columns, which is the "
                    "limit. Merge rare levels, or use fewer terms."
                )
            for columns in product(*sides):
                names, nodes = zip(*columns, strict=True)
                name = " * ".join(names) if prod(map(len, sides)) > 1 or factors else term.text
                found.append(Regressor(times(*nodes), term.text, factors, is_added, name))
            for part in term.parts:
                name = level_name(part, None)
                if self.coding(part).has_gaps and all(other.name != name for other in found):
                    gap = only(self.is_present(part), ZERO, ONE)
                    found.append(Regressor(gap, name, is_added=True, name=name))
        return found

    def _columns(self, part: Part, alone: bool) -> list[tuple[str, Node]]:
        coding = self.coding(part)
        if coding.levels is not None:
            # In a product every level has its own column, so that no level is special.
            levels = coding.levels[int(alone) :]
            return [(level_name(part, level), self.dummy(part, level)) for level in levels]
        columns = spline_columns(self.value(part), coding.knots)
        names = [f"spline({part.text}, {part.df})[{at + 1}]" for at in range(len(columns))]
        present = [only(self.is_present(part), column) for column in columns]
        return list(zip(names if part.form == "spline" else [part.text], present, strict=True))

    def position(self, part: Part) -> Node:
        """The place of a row's level among a factor's levels."""
        levels = enumerate(self.coding(part).levels or ())
        return add(times(number(at), self.dummy(part, level)) for at, level in levels)

    def features(
        self, terms: Sequence[Term], keeps_levels: bool, others: Sequence[Regressor] = ()
    ) -> tuple[list[Node], Layout]:
        """A learner's columns. With `keeps_levels`, a lone factor is one column of its levels."""
        nodes: dict[str, Node] = {}
        levels: dict[str, list[Any]] = {}
        for term in terms:
            part, *rest = term.parts
            own = self.coding(part).levels
            if keeps_levels and own is not None and not rest:
                nodes[part.text], levels[part.text] = self.position(part), list(own)
                continue
            for regressor in self.regressors([term]):
                is_plain = regressor.name == part.text and (
                    keeps_levels or part.text.isidentifier()
                )
                _put(nodes, regressor.name if is_plain else _plain(regressor.name), regressor.node)
        for regressor in others:
            _put(nodes, _plain(regressor.name or regressor.term), regressor.node)
        nodes = nodes or {"one": ONE}
        return list(nodes.values()), Layout(list(nodes), levels, keeps_levels)


def _plain(name: str) -> str:
    """Some learners refuse brackets and other marks in the name of a feature."""
    return re.sub(r"\W+", "_", name).strip("_")[:60] or "x"


def _put(nodes: dict[str, Node], name: str, node: Node) -> None:
    while nodes.get(name, node) is not node:
        name += "_"
    nodes[name] = node
