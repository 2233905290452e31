"""Influence values: how far each row moves an estimate, through every fit and total beneath it.

One pass for each stage of totals gives their values and their slopes in what came before. The
chain rule then runs backwards over those few numbers, which leaves one expression for each row.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cfsql.builder.nodes import (
    ONE,
    ZERO,
    Array,
    Block,
    Coefficient,
    Fit,
    Node,
    Partner,
    Total,
    add,
    dot,
    per_part,
    times,
    walk,
)
from cfsql.builder.slopes import compute, slopes_of
from cfsql.engines.rows import Cross, Rows


class Link(NamedTuple):
    """How a block's sums move with an earlier block, in each group of rows that joins them."""

    earlier: Block
    earlier_parts: NDArray[np.intp]
    own_parts: NDArray[np.intp]
    slopes: Array  # groups x the earlier block's columns x the block's own columns


def degree(block: Block) -> int:
    """2 for a sum over pairs of people, and 1 for a sum over people."""
    if isinstance(block, Fit):
        return 1
    below = walk([block.summand], lambda node: () if isinstance(node, Block) else node.inputs)
    return 2 if any(isinstance(node, Partner) for node in below) else 1


def _blocks_of(leaf: Node) -> list[Node]:
    return [fit for fit in leaf.fits if fit] if isinstance(leaf, Coefficient) else [leaf]


class Influence:
    def __init__(self, rows: Rows, estimates: Sequence[Node], others: Iterable[Node] = ()) -> None:
        """Measures the estimates, and in the same passes `others`, which need no errors."""
        self._rows = rows
        self._chain = cache(slopes_of)
        self._links: dict[Block, list[Link]] = {}
        last = [b for e in estimates for leaf in self._chain(e) for b in _blocks_of(leaf)]
        self._order = list(walk(last, self._earlier))
        blocks = [block for block in self._order if isinstance(block, Block)]
        plain = [
            total for node in others for total in self._chain(node) if isinstance(total, Total)
        ]
        linked = set(blocks)
        for stage in rows.stages([*blocks, *plain]):
            self._measure(stage, linked)

    def _reads(self, block: Block) -> list[tuple[Block, tuple[Node, ...], Node]]:
        """Each earlier block that moves the block's sums: against which columns, and how fast."""
        paths: list[tuple[Node, tuple[Node, ...], Node]] = [(block.summand, block.columns, ONE)]
        for node, _ in block.moving if isinstance(block, Fit) else ():
            if node in block.columns:
                picked = tuple(ONE if column is node else ZERO for column in block.columns)
                paths.append((node, picked, block.summand))
        return [
            (earlier, columns, times(slope, factor))
            for node, columns, factor in paths
            for earlier, slope in self._chain(node).items()
            if isinstance(earlier, Block) and earlier.origin is not block
        ]

    def _earlier(self, block: Node) -> list[Node]:
        assert isinstance(block, Block)
        return [earlier.origin for earlier, _, _ in self._reads(block)]

    def _measure(self, stage: list[Block], linked: set[Block]) -> None:
        pairs = [
            (block, *read) for block in stage if block in linked for read in self._reads(block)
        ]
        crosses = [Cross(e.columns, own, times(slope, e.slope)) for _, e, own, slope in pairs]
        totals = [b for b in stage if isinstance(b, Total) and b not in self._rows.totals]
        if totals or crosses:
            keys = [key for block, earlier, *_ in pairs for key in (block.key, earlier.key)]
            parts, sums = self._rows.measure(totals, crosses, keys)
            for (block, earlier, *_), slopes in zip(pairs, sums, strict=True):
                link = Link(earlier.origin, parts[earlier.key], parts[block.key], slopes)
                self._links.setdefault(block, []).append(link)

    def values(self, estimate: Node, parts: Sequence[int]) -> list[Node]:
        """The influence values of an estimate, in each of some parts of its key."""
        # For each block, the estimates' slopes in it: its parts x its columns x the estimates.
        slopes: dict[Node, Array] = {}

        def slopes_in(block: Block) -> Array:
            shape = (len(block.key.parts), len(block.columns), len(parts))
            return slopes[block] if block in slopes else slopes.setdefault(block, np.zeros(shape))

        for leaf, slope in self._chain(estimate).items():
            found = compute(slope, self._rows.totals)
            found = found[parts] if len(found) > 1 else found.repeat(len(parts))
            if isinstance(leaf, Total):
                slopes_in(leaf)[parts, 0, range(len(parts))] = found
                continue
            assert isinstance(leaf, Coefficient)
            for at, part in enumerate(parts):
                if fit := leaf.fits[part]:
                    slopes_in(fit)[0, :, at] += found[at] * leaf.loadings
        terms: list[list[Node]] = [[] for _ in parts]
        for block in reversed(self._order):
            if not isinstance(block, Block) or block not in slopes:
                continue
            effects = block.solve(slopes[block]) * degree(block)
            for link in self._links.get(block, []):
                _pass_back(link, effects, slopes_in(link.earlier))
            for at, own in enumerate(terms):
                if not effects[:, :, at].any():
                    continue
                if isinstance(block, Fit):
                    own.append(times(dot(block.columns, effects[0, :, at]), block.summand))
                else:
                    own.append(times(per_part(block.key, effects[:, 0, at]), block.summand))
        return [add(own) for own in terms]


def _pass_back(link: Link, effects: Array, earlier: Array) -> None:
    if len(earlier) == 1:
        earlier[0] += np.tensordot(link.slopes, effects[link.own_parts], axes=([0, 2], [0, 1]))
    else:
        np.add.at(earlier, link.earlier_parts, link.slopes @ effects[link.own_parts])
