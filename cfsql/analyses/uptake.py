"""Reads an `Uptake`: the arms that it mixes, and each one's share of a row."""

from collections.abc import Mapping, Sequence

from cfsql.analyses.policies import Uptake
from cfsql.analyses.specification import Specification
from cfsql.builder.compose import add, combine, number
from cfsql.builder.nodes import TRUE, Node
from cfsql.data.arms import find_arm, treated_arm
from cfsql.data.cohort import Cohort, Needs
from cfsql.data.terms import Part, Term
from cfsql.data.values import check_probability
from cfsql.engines.rows import LARGEST
from cfsql.errors import SpecificationError
from cfsql.inference.selection import rest


class Mix:
    def __init__(
        self, specification: Specification, uptake: Uptake, needs: Needs, samples: Sequence[int]
    ) -> None:
        stack = specification.stack
        assert stack.treatment
        self._texts = [value for value in uptake.values if isinstance(value, str)]
        stack.catalog.open(self._texts)
        for text in self._texts:
            specification.require_baseline(text, "Uptake")
            needs.add(stack.catalog.number(text), samples)
        # The models must know what the uptake depends on.
        self.terms = [
            Term(t, (Part(t),)) for t in self._texts if specification.beyond_covariates(t)
        ]

        def node(value: float | str) -> Node:
            return stack.catalog.number(value).node if isinstance(value, str) else number(value)

        if isinstance(uptake.chance, Mapping):
            given = {
                find_arm(stack.treatment, level, "Uptake"): v for level, v in uptake.chance.items()
            }
            self.shares = {arm: node(value) for arm, value in given.items() if value != 0}
            return
        treated = treated_arm(stack.treatment, specification.treated)
        others = [arm for arm in range(stack.treatment.missing_code) if arm != treated]
        if len(others) != 1:
            raise SpecificationError(
                f"One chance is for two arms, and `{stack.treatment.text}` has {len(others) + 1}. "
                "Give each its own, as `Uptake({level: chance})`."
            )
        chance = node(uptake.chance)
        shares = [(treated, chance, 0), (others[0], rest(chance), 1)]
        self.shares = {arm: share for arm, share, never in shares if uptake.chance != never}

    def check(self, cohort: Cohort) -> None:
        for text in self._texts:
            node = cohort.stack.catalog.number(text).node
            check_probability(cohort, node, TRUE, text, "the chance of `Uptake`")
        gap = combine("total - 1", total=add(self.shares.values()))
        if cohort.rows.aggregate([(LARGEST, gap)])[0][0] > 1e-6:
            raise SpecificationError("The chances of `Uptake` must add up to 1 on every row.")
