"""Refuses a target that reaches where the source has no rows."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cfsql.builder.compose import both, combine, dot, number, only
from cfsql.builder.nodes import ONE, TRUE, Array, Node
from cfsql.data.cohort import Cohort, describe_part
from cfsql.data.variables import Factor
from cfsql.engines.rows import LARGEST, SUM
from cfsql.errors import PositivityError, count, plural
from cfsql.nuisance.expansion import Regressor
from cfsql.nuisance.moments import uncentred

MOST_CELLS = 10_000


class Group(NamedTuple):
    """Some rows, and what messages call one of them."""

    where: Node
    noun: str

    @property
    def plural(self) -> str:
        return plural(self.noun)


def occupied_cells(
    cohort: Cohort, factors: Sequence[Factor], source: Group, target: Group
) -> dict[tuple[int, ...], tuple[float, float]]:
    """The people of the source and of the target in each combination of levels that occurs."""
    measures = [(SUM, only(group.where, cohort.design.f)) for group in (source, target)]
    found = cohort.rows.aggregate(measures, [f.node for f in factors], limit=MOST_CELLS + 1)
    return {row[:-2]: row[-2:] for row in found}


def is_few(size: float, everyone: float) -> bool:
    """Whether so few people could lack a match by chance alone, and hardly move an estimate."""
    return size < 10 and size <= 0.05 * everyone


def require_chance(
    cohort: Cohort, chance: Node, rows: Group, did: Node, what: str, terms: Sequence[str] = ()
) -> None:
    """Refuse more than a few rows that had no chance to do something, and any that `did` it."""
    f, is_none = cohort.design.f, combine("chance < 1e-12", chance=chance)
    measures = [(SUM, only(own, f)) for own in (TRUE, is_none, both(is_none, did))]
    ((everyone, without, anyway),) = cohort.rows.aggregate(measures, where=rows.where)
    if anyway or not is_few(without, everyone):
        by = f", by {' and '.join(f'`{term}`' for term in terms[:4])}" if terms else ""
        raise PositivityError(
            f"Positivity fails: {count(without, rows.noun)} had no chance to {what}{by}. Coarsen "
            "the terms, or restrict the population with `where=`."
        )


def require_cells(
    cohort: Cohort,
    factors: Sequence[Factor],
    source: Group,
    target: Group,
    spares_few: bool = False,
) -> None:
    cells = occupied_cells(cohort, factors, source, target)
    empty = sorted((-wanted, cell) for cell, (have, wanted) in cells.items() if wanted and not have)
    everyone = sum(wanted for _, wanted in cells.values())
    if empty and not (spares_few and is_few(-sum(size for size, _ in empty), everyone)):
        raise lacking(factors, [(cell, -people) for people, cell in empty], source, target)


def lacking(
    factors: Sequence[Factor],
    cells: Sequence[tuple[Sequence[int], float]],
    source: Group,
    target: Group,
) -> PositivityError:
    (cell, people), *others = cells
    more = ""
    if others:
        kind = "other level" if len(factors) == 1 else "other combination"
        more = f" So do {count(len(others), kind)}, in {count(sum(n for _, n in others), 'row')}."
        more = more.replace("So do 1 ", "So does 1 ")
    return PositivityError(
        f"{describe_part(factors, cell)} occurs in {count(people, target.noun)} and no "
        f"{source.noun}.{more} Merge the level, or restrict the target with `where=`."
    )


def require_aliases_hold(
    cohort: Cohort,
    regressors: Sequence[Regressor],
    aliases: Mapping[int, Array],
    centre: Array,
    source: Group,
    target: Group,
) -> None:
    """A relation among the columns that holds in the source must hold in the target too.

    If not, the source cannot say what the column does, and the target needs to know.
    """
    if not aliases:
        return
    columns = [regressor.node for regressor in regressors]
    measures = []
    for at, combination in aliases.items():
        gap = dot(columns, uncentred(centre) @ combination)
        own = dot([columns[at], ONE], np.array([1, -centre[at]]))
        measures += [(LARGEST, gap), (LARGEST, own)]
    largest = [
        value
        for start in range(0, len(measures), 200)
        for value in cohort.rows.aggregate(measures[start : start + 200], where=target.where)[0]
    ]
    for (at, combination), (_, gap), found, size in zip(
        aliases.items(), measures[::2], largest[::2], largest[1::2], strict=True
    ):
        allowed = 1e-4 * size + 1e-12 * abs(centre[at])
        if found <= allowed:
            continue
        involved = np.flatnonzero(np.abs(combination[1:]) > 1e-6) + 1
        for factors in dict.fromkeys(regressors[k].factors for k in (at, *involved)):
            covariates = [factor for factor in factors if factor is not cohort.stack.treatment]
            if covariates:
                require_cells(cohort, covariates, source, target)
        apart = combine("ABS(gap) > allowed", gap=gap, allowed=number(allowed))
        ((people,),) = cohort.rows.aggregate(
            [(SUM, only(apart, cohort.design.f))], where=target.where
        )
        state = "is constant" if set(involved) == {at} else "follows from other terms"
        if any(one.is_means for one in cohort.stack.inputs):
            raise PositivityError(
                f"`{regressors[at].term}` {state} in the {source.plural}, and its mean in `Means` "
                "departs from that. Check its spelling and its value, or leave it out."
            )
        raise PositivityError(
            f"`{regressors[at].term}` {state} in the {source.plural}, and "
            f"departs from that in {count(people, target.noun)}. Remove the term, or restrict the "
            "target with `where=`."
        )
