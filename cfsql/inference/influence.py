"""Influence values: how far each row moves an estimate, through every fit and total beneath it.

One pass for each stage of totals gives their values and their slopes in what came before. The
chain rule then runs backwards over those few numbers, which leaves one expression for each row.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cfsql.builder.compose import add, dot, per_part, reverse, times
from cfsql.builder.nodes import (
    ONE,
    ZERO,
    Array,
    Block,
    Coefficient,
    Cumulative,
    Fit,
    Node,
    Partner,
    Running,
    Total,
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


class Path(NamedTuple):
    """Something earlier that moves a block's sums: against which columns, and how fast."""

    earlier: Block | Cumulative
    columns: tuple[Node, ...]
    slope: Node


class Influence:
    def __init__(self, rows: Rows, estimates: Sequence[Node], others: Iterable[Node] = ()) -> None:
        """Measures the estimates, and in the same passes `others`, which need no errors."""
        self._rows = rows
        self._chain, self._paths = cache(slopes_of), cache(self._find_paths)
        self._links: dict[Block, list[Link]] = {}
        last = [b for e in estimates for leaf in self._chain(e) for b in _blocks_of(leaf)]
        self._order = list(walk(last, self._earlier))
        self.has_running_sums = any(isinstance(node, Cumulative) for node in self._order)
        blocks = [block for block in self._order if isinstance(block, Block)]
        plain = [
            total for node in others for total in self._chain(node) if isinstance(total, Total)
        ]
        linked = set(blocks)
        for stage in rows.stages([*blocks, *plain]):
            self._measure(stage, linked)

    def _find_paths(self, block: Block | Cumulative) -> list[Path]:
        starts: list[tuple[Node, tuple[Node, ...], Node]] = [
            (block.summand, block.columns, ONE)
            if isinstance(block, Block)
            else (block.mass, (ONE,), ONE)
        ]
        if isinstance(block, Fit):
            for node in (node for node, _ in block.moving if node in block.columns):
                picked = tuple(ONE if column is node else ZERO for column in block.columns)
                starts.append((node, picked, block.summand))
        return [
            Path(earlier, columns, times(slope, factor))
            for node, columns, factor in starts
            for earlier, slope in self._chain(node).items()
            if isinstance(earlier, Block | Cumulative) and _origin(earlier) is not block
        ]

    def _earlier(self, block: Node) -> list[Node]:
        return [_origin(path.earlier) for path in self._paths(block)]

    def _measure(self, stage: list[Block], linked: set[Block]) -> None:
        pairs = [
            (block, earlier, own, slope)
            for block in stage
            if block in linked
            for earlier, own, slope in self._paths(block)
            if isinstance(earlier, Block)
        ]
        crosses = [Cross(e.columns, own, times(slope, e.slope)) for _, e, own, slope in pairs]
        totals = [b for b in stage if isinstance(b, Total) and b not in self._rows.totals]
        if totals or crosses:
            keys = [key for block, earlier, *_ in pairs for key in (block.key, earlier.key)]
            parts, sums = self._rows.measure(totals, crosses, keys)
            for (block, earlier, *_), slopes in zip(pairs, sums, strict=True):
                link = Link(earlier.origin, parts[earlier.key], parts[block.key], slopes)
                self._links.setdefault(block, []).append(link)

    def values(self, wanted: Sequence[tuple[Node, int]]) -> list[Node]:
        """The influence values of some estimates, each in one part of its key."""
        back = _Backwards(self._rows, len(wanted))
        for estimate in dict.fromkeys(estimate for estimate, _ in wanted):
            places = [at for at, (own, _) in enumerate(wanted) if own is estimate]
            self._start(back, estimate, places, [wanted[at][1] for at in places])
        for block in reversed(self._order):
            if isinstance(block, Cumulative):
                back.through_running_sum(block, self._paths(block))
            elif isinstance(block, Block):
                back.through_block(block, self._links.get(block, []), self._paths(block))
        return [add(own) for own in back.terms]

    def _start(
        self, back: "_Backwards", estimate: Node, places: list[int], parts: list[int]
    ) -> None:
        for leaf, slope in self._chain(estimate).items():
            found = compute(slope, self._rows.totals)
            found = found[parts] if len(found) > 1 else found.repeat(len(parts))
            if isinstance(leaf, Total):
                back.slopes_in(leaf)[parts, 0, places] = found
                continue
            assert isinstance(leaf, Coefficient)
            for at, part, own in zip(places, parts, found, strict=True):
                if fit := leaf.fits[part]:
                    back.slopes_in(fit)[0, :, at] += own * leaf.loadings


def _origin(node: Block | Cumulative) -> Node:
    return node.origin if isinstance(node, Block) else node


class _Backwards:
    """The chain rule for some estimates together, from the last block to the first.

    Their slope in a block is a few numbers. In a running sum it is a value for each row, and it
    passes back as a running sum in the other direction.
    """

    def __init__(self, rows: Rows, size: int) -> None:
        self._rows, self._size = rows, size
        self.terms: list[list[Node]] = [[] for _ in range(size)]
        # For each block: its parts x its columns x the estimates.
        self._slopes: dict[Node, Array] = {}
        self._by_row: dict[Node, dict[int, list[Node]]] = {}
        # Slopes in blocks that are yet to be summed over the rows.
        self._unsummed: list[tuple[Block, int, Node]] = []

    def slopes_in(self, block: Block) -> Array:
        if block not in self._slopes:
            self._slopes[block] = np.zeros((len(block.key.parts), len(block.columns), self._size))
        return self._slopes[block]

    def through_block(self, block: Block, links: list[Link], paths: list[Path]) -> None:
        if any(own.origin is block for own, _, _ in self._unsummed):
            self._sum()
        if block not in self._slopes:
            return
        effects = block.solve(self._slopes[block]) * degree(block)
        for link in links:
            _pass_back(link, effects, self.slopes_in(link.earlier))
        running = [path for path in paths if isinstance(path.earlier, Cumulative)]
        for at in np.flatnonzero(effects.any(axis=(0, 1))).tolist():

            def effect(columns: tuple[Node, ...], own: Array = effects[:, :, at]) -> Node:
                is_fit = isinstance(block, Fit)
                return dot(columns, own[0]) if is_fit else per_part(block.key, own[:, 0])

            self.terms[at].append(times(effect(block.columns), block.summand))
            for path in running:
                self._add(path.earlier, at, times(effect(path.columns), path.slope))

    def through_running_sum(self, node: Cumulative, paths: list[Path]) -> None:
        for at, slopes in self._by_row.pop(node, {}).items():
            effect = Running(node.column, add(slopes), reverse(node.score), node.key, node.rows)
            self.terms[at].append(times(effect, node.mass))
            for path in paths:
                self._add(path.earlier, at, times(effect, path.slope))

    def _add(self, earlier: Block | Cumulative, at: int, slope: Node) -> None:
        if isinstance(earlier, Block):
            self._unsummed.append((earlier, at, times(slope, earlier.slope)))
        else:
            self._by_row.setdefault(earlier, {}).setdefault(at, []).append(slope)

    def _sum(self) -> None:
        each: dict[tuple[Block, int], list[Node]] = {}
        for block, at, slope in self._unsummed:
            each.setdefault((block, at), []).append(slope)
        crosses = [Cross(block.columns, (ONE,), add(own)) for (block, _), own in each.items()]
        parts, sums = self._rows.cross(crosses, [block.key for block, _ in each])
        for (block, at), found in zip(each, sums, strict=True):
            np.add.at(self.slopes_in(block.origin)[:, :, at], parts[block.key], found[:, :, 0])
        self._unsummed = []


def _pass_back(link: Link, effects: Array, earlier: Array) -> None:
    if len(earlier) == 1:
        earlier[0] += np.tensordot(link.slopes, effects[link.own_parts], axes=([0, 2], [0, 1]))
    else:
        np.add.at(earlier, link.earlier_parts, link.slopes @ effects[link.own_parts])
