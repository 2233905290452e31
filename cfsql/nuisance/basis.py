"""Expands terms into the columns of a regression."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

import numpy as np

from cfsql.builder.nodes import (
    EVERYONE,
    ONE,
    ZERO,
    Dummy,
    Node,
    apply,
    number,
    only,
    times,
)
from cfsql.data.cohort import Cohort
from cfsql.data.stack import Stack
from cfsql.data.terms import Part, Term
from cfsql.data.variables import Factor, Variable
from cfsql.engines.quantiles import quantiles
from cfsql.errors import SpecificationError

MOST_COLUMNS = 1_000


@dataclass(frozen=True)
class Regressor:
    """A column of a regression, and the term that it comes from."""

    node: Node
    term: str
    factors: tuple[Factor, ...] = ()
    # Added by cfsql for the question's sake, so nobody need hear that it was redundant.
    is_added: bool = False


INTERCEPT = Regressor(ONE, "the intercept")


def variable_of(
    stack: Stack, part: Part, discrete: bool = False, arm: int | None = None
) -> Variable:
    """The stack's variable for a part: as it is or, with `arm`, as it would be in that arm."""
    catalog = stack.catalog
    if part.form == "plain":
        catalog.require_clear(part.text)
    is_text = part.form == "plain" and catalog.is_categorical(part.text)
    treated = stack.reads_treatment(part.text)
    if discrete or is_text or part.form == "factor":
        if not treated:
            return catalog.factor(part.text)
        if not stack.is_treatment(part.text):
            raise SpecificationError(
                f"`{part.text}` is a factor made from the treatment. Write it as a product, such "
                f"as `factor({stack.roles.treatment}) * factor(x)`."
            )
        assert stack.treatment
        return stack.treatment
    if treated and arm is not None:
        assert stack.treatment
        stack.find_levels()
        return catalog.number_under(part.text, stack.treatment.text, stack.treatment.level(arm))
    return catalog.number(part.text)


class Basis:
    """The regressors of terms, with levels and knots from a cohort's rows."""

    def __init__(self, cohort: Cohort, knots: dict[tuple[Node, Node, int], list[float]]) -> None:
        self.cohort = cohort
        self._knots = knots

    def regressors(
        self, terms: Sequence[Term], arm: int | None = None, is_added: bool = False
    ) -> list[Regressor]:
        stack = self.cohort.stack
        found: list[Regressor] = []
        for term in terms:
            variables = [variable_of(stack, part) for part in term.parts]
            factors = tuple(variable for variable in variables if isinstance(variable, Factor))
            for part, variable in zip(term.parts, variables, strict=True):
                if isinstance(variable, Factor) and part.form == "plain":
                    stack.require_distinct_levels(variable)
            sides = [self._columns(part, arm, alone=len(term.parts) == 1) for part in term.parts]
            if len(found) + prod(map(len, sides)) > MOST_COLUMNS:
                raise SpecificationError(
                    f"With `{term.text}`, a model has over {MOST_COLUMNS:,} columns, which is the "
                    "limit. Merge rare levels, or use fewer terms."
                )
            found += [
                Regressor(times(*nodes), term.text, factors, is_added) for nodes in product(*sides)
            ]
            for part, variable in zip(term.parts, variables, strict=True):
                if variable in self.cohort.gaps and not isinstance(variable, Factor):
                    usable = self.cohort.is_usable(variable_of(stack, part, arm=arm))
                    name = f"{variable.text} IS NULL"
                    found.append(Regressor(only(usable, ZERO, ONE), name, is_added=True))
        return found

    def _columns(self, part: Part, arm: int | None, alone: bool) -> list[Node]:
        stack = self.cohort.stack
        variable = variable_of(stack, part)
        if isinstance(variable, Factor):
            size = variable.missing_code + 1
            # In a product every level has its own column, so that no level is special.
            levels = range(int(alone), size if variable in self.cohort.gaps else size - 1)
            if variable is stack.treatment and arm is not None:
                return [ONE if level == arm else ZERO for level in levels]
            return [Dummy(variable.node, level, size) for level in levels]
        under_arm = variable_of(stack, part, arm=arm)
        x, usable = under_arm.node, self.cohort.is_usable(under_arm)
        columns = [x]
        if part.form == "spline":
            knots = [number(knot) for knot in self._knots_of(variable, part.df)]
            for low, mid, high in zip(knots, knots[1:], knots[2:], strict=False):
                columns.append(apply("models/spline", "basis", x=x, low=low, mid=mid, high=high))
        return [only(usable, column) for column in columns]

    def _knots_of(self, variable: Variable, df: int) -> list[float]:
        """The extremes and evenly spaced quantiles, as R's `ns` has them. Tied knots count once."""
        x, usable = variable.node, self.cohort.is_usable(variable)
        if (x, usable, df) not in self._knots:
            shares = np.linspace(0, 1, df + 1).tolist()
            cohort = self.cohort
            (found,) = quantiles(cohort.rows, x, shares, cohort.design.f, usable, EVERYONE)
            apart = np.diff(found, prepend=-np.inf) > 1e-9 * (found[-1] - found[0])
            self._knots[x, usable, df] = found[apart].tolist()
        return self._knots[x, usable, df]
