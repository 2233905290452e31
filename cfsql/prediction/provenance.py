"""Tells, from sums alone, whether some rows are those that trained a model."""

import math
import zlib
from collections.abc import Sequence
from itertools import product

from cfsql.builder.compose import both, combine, is_finite, is_in, only, times
from cfsql.builder.nodes import ONE, TRUE, Node, Pick
from cfsql.data.design import SAMPLE
from cfsql.data.stack import Stack
from cfsql.data.variables import Factor, Variable
from cfsql.engines.local import open_rows
from cfsql.engines.rows import Cross
from cfsql.prediction.encoding import level_key

# Sums over some rows, by what is summed.
Print = dict[str, float]
# The prints of all the rows and of the training rows: of each source, then of the sources
# together, and last of all the samples.
Provenance = list[tuple[Print, Print]]


def _size(variable: Variable) -> Node:
    """A level's number depends on no other level."""
    x = variable.node
    if not isinstance(variable, Factor):
        return only(is_finite(x), combine("ABS(x)", x=x))
    numbers = [
        zlib.crc32(str(level_key(level)).encode()) / 2**32 for level in variable.known_levels
    ]
    return Pick(x, (*numbers, 0.0))


def provenance(stack: Stack, variables: Sequence[Variable], sources: Sequence[int]) -> Provenance:
    y = combine("1 + y", y=_size(stack.outcome))
    sums = {"rows": ONE, "outcome": y} | {
        f"{'factor' if isinstance(v, Factor) else 'number'} {v.text}": times(_size(v), y)
        for v in variables
        if v not in (stack.outcome, stack.treatment)
    }
    trains = combine("COALESCE(d = 0, FALSE)", d=stack.test.node) if stack.test else TRUE
    groups = [*([sample] for sample in sources), sources, list(stack.samples)]
    weights = [
        only(both(is_in(SAMPLE, own), part), ONE) for own in groups for part in (TRUE, trains)
    ]
    distinct = tuple(dict.fromkeys(weights))
    _, (found,) = open_rows(stack.engine, stack.table).cross(
        [Cross(tuple(sums.values()), distinct, ONE)]
    )
    prints = [
        dict(zip(sums, found[0, :, distinct.index(w)].tolist(), strict=True)) for w in weights
    ]
    return list(zip(prints[::2], prints[1::2], strict=True))


def _alike(one: Print, other: Print) -> bool:
    shared = one.keys() & other.keys()
    return all(math.isclose(one[name], other[name], rel_tol=1e-9) for name in shared)


def is_trained_on(trained: Provenance, tested: Provenance, has_split: bool) -> bool:
    """The same data are fair only if they are split the same way, or if other sources are used."""
    pairs = [*product(tested, trained[:-1]), *product(tested[:-1], trained[-1:])]
    return any(
        _alike(whole, own_training)
        or (_alike(whole, own_whole) and not (has_split and _alike(rest, own_training)))
        or _alike({name: whole[name] - rest[name] for name in whole}, own_training)
        for (whole, rest), (own_whole, own_training) in pairs
    )
