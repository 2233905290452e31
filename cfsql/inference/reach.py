"""Where the target has rows and a source arm has none: by level, by range and by score."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from math import comb
from typing import NamedTuple

from cfsql.builder import text
from cfsql.builder.compose import both, combine, is_in, negation, number, only
from cfsql.builder.nodes import TRUE, Node
from cfsql.data.cohort import Cohort
from cfsql.data.terms import Part
from cfsql.data.variables import Factor, Variable
from cfsql.engines.rows import COUNT_IF, MAX, MIN, MOST_OUTPUTS, SUM
from cfsql.nuisance.expansion import level_name
from cfsql.nuisance.support import MOST_CELLS, Group

# Combinations of three variables or more are searched while they make no more sets than this.
_MOST_SETS = 150
_SETS_IN_A_QUERY = 30
# Of the empty combinations, so many are kept: those with most people.
MOST_COMBINATIONS = 100


class Gap(NamedTuple):
    """Some of the target that no row of the source arm is like."""

    kind: str  # "level", "combination", "range" or "score"
    term: str
    # As a message has it, after "rows".
    words: str
    where: Node
    people: float
    column: str | None = None


def all_measures(cohort: Cohort, measures: Sequence[tuple[str, Node]], where: Node) -> list[float]:
    starts = range(0, len(measures), MOST_OUTPUTS)
    return [
        v
        for at in starts
        for v in cohort.rows.aggregate(measures[at : at + MOST_OUTPUTS], (), where)[0]
    ]


class Reach:
    def __init__(self, cohort: Cohort, variables: Sequence[Variable], target: Group) -> None:
        """A number that is only ever 0 or 1 counts as a factor."""
        self._cohort, self._target = cohort, target
        numbers = [v for v in variables if not isinstance(v, Factor)]
        others = [
            (COUNT_IF, combine("COALESCE(x <> 0 AND x <> 1, FALSE)", x=self._x(v))) for v in numbers
        ]
        self._numbers = [
            v
            for v, n in zip(numbers, all_measures(cohort, others, TRUE), strict=True)
            if n or v in cohort.gaps
        ]
        self._discrete = [v for v in variables if v not in self._numbers]

    def _x(self, variable: Variable) -> Node:
        return only(self._cohort.is_usable(variable), variable.node)

    def _people(self, conditions: Sequence[Node]) -> list[float]:
        measures = [(SUM, only(own, self._cohort.design.f)) for own in conditions]
        return all_measures(self._cohort, measures, self._target.where)

    def gaps(self, source: Group, most_together: int | None = None) -> list[Gap]:
        if source.where is self._target.where:
            return []
        return [*self._cells(source, most_together), *self._ranges(source)]

    def _sets(self, most_together: int | None) -> list[tuple[int, ...]]:
        size, sets = len(self._discrete), list[tuple[int, ...]]()
        for order in range(1, (most_together or size) + 1):
            if order > 2 and len(sets) + comb(size, order) > _MOST_SETS:
                break
            sets += combinations(range(size), order)
        return sets

    def _cells(self, source: Group, most_together: int | None) -> list[Gap]:
        """A combination is named only if no part of it is empty too."""
        cohort, sets, f = self._cohort, self._sets(most_together), self._cohort.design.f
        empty: dict[frozenset[tuple[int, int]], float] = {}
        for start in range(0, len(sets), _SETS_IN_A_QUERY):
            some = sets[start : start + _SETS_IN_A_QUERY]
            used = sorted({at for own in some for at in own})
            columns = {f"c{at}": self._discrete[at].node for at in used}
            sizes = {"have": only(source.where, f), "wanted": only(self._target.where, f)}
            names = [[f"c{at}" for at in own] for own in some]
            query = text.empty_cells(
                cohort.rows.select(columns | sizes), list(columns), names, MOST_CELLS
            )
            for *codes, people in cohort.stack.engine.query(query):
                cell = [
                    (at, int(code))
                    for at, code in zip(used, codes, strict=True)
                    if code is not None
                ]
                empty[frozenset(cell)] = people
        least = [
            cell
            for cell in sorted(empty, key=lambda cell: (-empty[cell], sorted(cell)))
            if not any(
                frozenset(p) in empty for n in range(1, len(cell)) for p in combinations(cell, n)
            )
        ]
        several = [cell for cell in least if len(cell) > 1][:MOST_COMBINATIONS]
        return [
            self._cell(sorted(cell), empty[cell])
            for cell in [*(c for c in least if len(c) == 1), *several]
        ]

    def _cell(self, cell: Sequence[tuple[int, int]], people: float) -> Gap:
        terms, words, conditions = [], [], []
        for at, code in cell:
            variable = self._discrete[at]
            level = variable.level(code) if isinstance(variable, Factor) else code
            terms.append(level_name(Part(variable.text), level))
            words.append(
                f"a missing `{variable.text}`"
                if level is None
                else f"`{variable.text}` = {level!r}"
            )
            conditions.append(is_in(variable.node, [code]))
        kind = "combination" if cell[1:] else "level"
        return Gap(
            kind,
            " and ".join(terms),
            f"have {' and '.join(words)}",
            both(*conditions),
            people,
            variable.text,
        )

    def _ranges(self, source: Group) -> Iterator[Gap]:
        cohort, measures = self._cohort, []
        for variable in self._numbers:
            x = combine(
                "CASE WHEN usable THEN x END", usable=cohort.is_usable(variable), x=variable.node
            )
            measures += [(MIN, x), (MAX, x)]
        ends = all_measures(cohort, measures, source.where)
        found = []
        for variable, low, high in zip(self._numbers, ends[::2], ends[1::2], strict=True):
            for sign, word, end in [("<", "below", low), (">", "above", high)]:
                if end is not None and end == end:
                    beyond = combine(f"x {sign} y", x=variable.node, y=number(end))
                    words = f"have `{variable.text}` {word} {end:,.6g}"
                    where = both(cohort.is_usable(variable), beyond)
                    found.append(
                        Gap(
                            "range",
                            f"{variable.text} {sign} {end:.6g}",
                            words,
                            where,
                            0,
                            variable.text,
                        )
                    )
            if variable in cohort.gaps:
                absent, name = negation(cohort.is_usable(variable)), variable.text
                if not cohort.rows.aggregate([(COUNT_IF, absent)], where=source.where)[0][0]:
                    words = f"have a missing `{name}`"
                    found.append(Gap("level", level_name(Part(name), None), words, absent, 0, name))
        people = self._people([gap.where for gap in found])
        return (gap._replace(people=n) for gap, n in zip(found, people, strict=True) if n)

    def score_gap(self, source: Group, score: Node) -> list[Gap]:
        """`score` rises with a row's chance to be in the source arm."""
        ((least,),) = self._cohort.rows.aggregate([(MIN, score)], where=source.where)
        where = combine("x < y", x=score, y=number(least * (1 - 1e-9)))
        (people,) = self._people([where])
        words = "have a lower chance to be in that arm, by the fitted scores, than any that are"
        return [Gap("score", "the score", words, where, people)] * bool(people)
