"""Tells, from sums alone, whether some rows are those that trained a model."""

import math
from collections.abc import Sequence

from cfsql.builder.nodes import ONE, TRUE, Node, both, combine, is_finite, is_in, only, times
from cfsql.data.design import SAMPLE
from cfsql.data.stack import Stack
from cfsql.data.variables import Variable
from cfsql.engines.local import open_rows
from cfsql.engines.rows import Cross

# Sums over some rows, by what is summed.
Print = dict[str, float]
# For each sample, the prints of all its rows and of its training rows.
Provenance = list[tuple[Print, Print]]


def provenance(stack: Stack, variables: Sequence[Variable], samples: Sequence[int]) -> Provenance:
    def size(node: Node) -> Node:
        return only(is_finite(node), combine("ABS(x)", x=node))

    y = combine("1 + y", y=size(stack.outcome.node))
    roles = (stack.outcome, stack.treatment)
    sums = {"": ONE, " ": y} | {v.text: times(size(v.node), y) for v in variables if v not in roles}
    trains = combine("COALESCE(d = 0, FALSE)", d=stack.test.node) if stack.test else TRUE
    crosses = [
        Cross(tuple(sums.values()), (ONE,), only(both(is_in(SAMPLE, [sample]), part), ONE))
        for sample in samples
        for part in (TRUE, trains)
    ]
    _, found = open_rows(stack.engine, stack.table).cross(crosses)
    prints = [dict(zip(sums, own[0, :, 0].tolist(), strict=True)) for own in found]
    return list(zip(prints[::2], prints[1::2], strict=True))


def _alike(one: Print, other: Print) -> bool:
    shared = one.keys() & other.keys()
    return all(math.isclose(one[name], other[name], rel_tol=1e-9) for name in shared)


def is_trained_on(trained: Provenance, tested: Provenance, has_split: bool) -> bool:
    """The same data are fair only if they are split the same way."""
    return any(
        _alike(whole, own_training)
        or (_alike(whole, own_whole) and not (has_split and _alike(rest, own_training)))
        or _alike({name: whole[name] - rest[name] for name in whole}, own_training)
        for whole, rest in tested
        for own_whole, own_training in trained
    )
