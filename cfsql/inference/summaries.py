"""Means and variances of the covariates in several weighted groups, from one pass."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from cfsql.builder.compose import add, apply, both, combine, number, only, times
from cfsql.builder.formulas import formula
from cfsql.builder.nodes import ONE, TRUE, Array, Node, Total, walk
from cfsql.data.terms import Part, Term
from cfsql.engines.rows import Cross
from cfsql.nuisance.basis import Basis
from cfsql.nuisance.expansion import MOST_COLUMNS, level_name


class Described(NamedTuple):
    """A number, or a level as 0 and 1. It is 0 where it is not present."""

    name: str
    node: Node
    is_present: Node = TRUE


def described(basis: Basis, terms: Sequence[Term]) -> list[Described]:
    """Each variable of some terms, with every level and any gaps; and then their products."""

    def columns(part: Part) -> list[Described]:
        part = Part(part.text) if part.form == "spline" else part
        coding = basis.coding(part)
        if coding.levels is not None:
            return [
                Described(level_name(part, own), basis.dummy(part, own)) for own in coding.levels
            ]
        present = basis.is_present(part)
        return [Described(part.text, only(present, basis.value(part)), present)]

    found: dict[str, Described] = {}
    for part in (part for term in terms for part in term.parts):
        for own in columns(part):
            found[own.name] = own
            if own.is_present is not TRUE:
                name = level_name(part, None)
                found[name] = Described(name, combine("1 - x", x=only(own.is_present, ONE)))
    for term in (term for term in terms if term.parts[1:]):
        for _, sides in zip(range(MOST_COLUMNS), product(*map(columns, term.parts)), strict=False):
            names, nodes, presents = zip(*sides, strict=True)
            found[" * ".join(names)] = Described(" * ".join(names), times(*nodes), both(*presents))
    return list(found.values())


class Summary(NamedTuple):
    """The first two are groups x columns, and `ess` is groups x 1."""

    mean: Array
    variance: Array
    ess: Array

    def against(self, name: str, other: "Summary", scale: Array | None = None) -> Array:
        others = {f"other_{field}": values for field, values in other._asdict().items()}
        return _apply(name, **self._asdict(), **others, scale=scale)


@np.errstate(all="ignore")
def _apply(name: str, **values: Array | None) -> Array:
    found: Array = formula("diagnostics/balance", name).function(values)
    return found


def summarise(basis: Basis, columns: Sequence[Described], weights: Sequence[Node]) -> list[Summary]:
    """A column that lies far from 0, as a date does, takes a second pass about its middle."""
    found = _summarise(basis, columns, weights)
    means, variances = (np.nan_to_num([own[at] for own in found]) for at in (0, 1))
    is_far = (means**2 > 1e5 * variances.max(axis=(0, 1))) & (np.abs(means) > 1)
    if not is_far.any():
        return found
    centres = np.where(is_far, means, 0).sum(axis=(0, 1)) / is_far.sum(axis=(0, 1)).clip(1)
    centred = [
        own._replace(node=only(own.is_present, add([own.node, number(-centre)])))
        for own, centre in zip(columns, centres.tolist(), strict=True)
    ]
    return [own._replace(mean=own.mean + centres) for own in _summarise(basis, centred, weights)]


def _summarise(
    basis: Basis, columns: Sequence[Described], weights: Sequence[Node]
) -> list[Summary]:
    cohort, distinct = basis.cohort, tuple(dict.fromkeys(weights))
    presents = list(dict.fromkeys(only(column.is_present, ONE) for column in columns))
    x = (ONE, *(column.node for column in columns))
    sizes = [
        apply("weights/effective_size", "ess", r=weight, f=cohort.design.f, grp=cohort.groups)
        for weight in distinct
    ]
    crosses = [
        Cross(own, distinct, ONE)
        for own in (x, tuple(times(n, n) for n in x), tuple(presents) or (ONE,))
    ]
    totals = [
        node
        for node in walk(sizes, lambda n: () if isinstance(n, Total) else n.inputs)
        if isinstance(node, Total)
    ]
    parts, sums = cohort.rows.measure(totals, crosses, [cohort.groups])
    total, squares, size = (np.zeros((len(cohort.groups.parts), *own.shape[1:])) for own in sums)
    for whole, own in zip((total, squares, size), sums, strict=True):
        whole[parts[cohort.groups]] = own
    size = size[:, [presents.index(only(column.is_present, ONE)) for column in columns]]
    found = {}
    for at, weight in enumerate(distinct):
        ess = cohort.rows.value(sizes[at])[:, None]
        mean = _apply("mean", total=total[:, 1:, at], size=size[:, :, at])
        variance = _apply(
            "variance", squares=squares[:, 1:, at], size=size[:, :, at], mean=mean, ess=ess
        )
        found[weight] = Summary(mean, np.broadcast_to(variance, mean.shape), ess)
    return [found[weight] for weight in weights]
