"""The terms of a model over a cohort's rows, from which they take their levels and knots."""

from dataclasses import dataclass

from cfsql.builder.compose import both
from cfsql.builder.nodes import ONE, ZERO, Dummy, Node
from cfsql.data import slips
from cfsql.data.cohort import Cohort
from cfsql.data.stack import Stack
from cfsql.data.terms import Part, Term
from cfsql.data.variables import Factor, Variable
from cfsql.engines.quantiles import spline_knots
from cfsql.errors import SpecificationError
from cfsql.nuisance.expansion import Coding, Expansion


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


@dataclass
class Basis(Expansion):
    """With `arm`, the terms are as they would be in that arm."""

    cohort: Cohort
    knots: dict[tuple[Node, Node, int], list[float]]
    # The rows that place the knots.
    where: Node
    arm: int | None = None

    def coding(self, part: Part) -> Coding:
        variable = variable_of(self.cohort.stack, part)
        has_gaps = variable in self.cohort.gaps
        if isinstance(variable, Factor):
            return Coding((*variable.known_levels, *[None] * has_gaps))
        knots = self._knots_of(variable, part.df) if part.form == "spline" else ()
        return Coding(None, tuple(knots), has_gaps)

    def value(self, part: Part) -> Node:
        return variable_of(self.cohort.stack, part, arm=self.arm).node

    def is_present(self, part: Part) -> Node:
        return self.cohort.is_usable(variable_of(self.cohort.stack, part, arm=self.arm))

    def dummy(self, part: Part, level: object) -> Node:
        factor = variable_of(self.cohort.stack, part)
        assert isinstance(factor, Factor)
        code = factor.code(level)
        if factor is self.cohort.stack.treatment and self.arm is not None:
            return ONE if code == self.arm else ZERO
        return Dummy(factor.node, code, factor.missing_code + 1)

    def factors(self, term: Term) -> tuple[Factor, ...]:
        stack = self.cohort.stack
        found = []
        for part in term.parts:
            if isinstance(variable := variable_of(stack, part), Factor):
                found.append(variable)
                if part.form == "plain":
                    slips.require_distinct_levels(stack.catalog, variable)
                    slips.require_no_number(stack.catalog, variable)
        return tuple(found)

    def _knots_of(self, variable: Variable, df: int) -> list[float]:
        """The extremes and evenly spaced quantiles, as R's `ns` has them."""
        x, usable = variable.node, both(self.where, self.cohort.is_usable(variable))
        if (x, usable, df) not in self.knots:
            cohort = self.cohort
            self.knots[x, usable, df] = spline_knots(cohort.rows, x, df, cohort.design.f, usable)
        return self.knots[x, usable, df]
