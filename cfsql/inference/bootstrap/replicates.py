"""The values of some estimands in every replicate."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cfsql import progress
from cfsql.builder.nodes import Array, Call, Coefficient, Node, Total, walk
from cfsql.builder.slopes import compute
from cfsql.data.cohort import Cohort
from cfsql.data.units import Units
from cfsql.engines.arrays import Vector
from cfsql.engines.duck import DuckDB
from cfsql.engines.threads import in_parallel
from cfsql.errors import SpecificationError
from cfsql.inference.bootstrap.counts import Resampler
from cfsql.inference.bootstrap.in_engine import EngineBatch
from cfsql.inference.bootstrap.on_arrays import ArrayBatch, Fixed
from cfsql.inference.bootstrap.plan import Plan
from cfsql.inference.estimates import Estimand
from cfsql.inference.intervals import AT_BOUND
from cfsql.nuisance.glm import FittedGLM

# Replicates x rows in a batch: about what the processor's cache holds, or what a query sums soon.
_ARRAY_VALUES, _ENGINE_VALUES = 2**17, 2**22
# Each replicate's totals are written into the queries as numbers.
_MOST_LITERALS, _MOST_AT_ONCE = 5_000, 250


class Replicates(NamedTuple):
    # Replicates x groups, with NaN where a replicate failed.
    values: dict[Estimand, Array]
    # How many replicates left a column of some fit without rows or events.
    thinned: int
    pulled: bool


class _Found(NamedTuple):
    """Of one batch, or of all."""

    totals: dict[Node, Array]
    failures: dict[Node, Vector]
    thinned: Vector


def replicate(
    cohort: Cohort,
    units: Units,
    fits: Iterable[FittedGLM],
    estimands: Mapping[Estimand, Sequence[Node]],
    times: int,
) -> Replicates:
    """An estimand is defined where its own shares, and those given beside it, are above 0."""
    needed = {e: [e.node, *e.all_shares, *shares] for e, shares in estimands.items()}
    roots = [node for nodes in needed.values() for node in nodes]
    plan = Plan(roots, fits, units.learned)
    leaves = [n for n in walk(roots, _above_totals) if isinstance(n, Total | Coefficient)]
    totals, failures, thinned = _run(cohort, units, plan, leaves, times)
    values = {}
    for estimand, nodes in needed.items():
        own = np.broadcast_to(compute(nodes[0], totals), (times, len(cohort.groups.parts)))
        is_defined = np.isfinite(own)
        for share in nodes[1:]:
            is_defined &= compute(share, totals) > AT_BOUND
        for source in plan.estimates_beneath(nodes):
            is_defined &= ~failures[source][:, None]
        values[estimand] = np.where(is_defined, own, np.nan)
    return Replicates(values, int(thinned.sum()), plan.learns and units.engine.dialect != "duckdb")


def _above_totals(node: Node) -> tuple[Node, ...]:
    return () if isinstance(node, Total) else node.inputs


def _run(cohort: Cohort, units: Units, plan: Plan, leaves: Sequence[Node], times: int) -> _Found:
    """On arrays if the rows are in memory, or if a learner needs them; else in the engine."""
    resampler, engine = Resampler(cohort.design, units), units.engine
    computes = all(node.formula.can_compute for node in plan.depth if isinstance(node, Call))
    if plan.learns and not computes:
        raise SpecificationError("`bootstrap` with a learner needs losses of plain arithmetic.")
    is_held = isinstance(engine, DuckDB) and units.table in engine.held
    fixed = Fixed(plan, cohort.rows) if plan.learns or (is_held and computes) else None
    parts = max(len(node.key.parts) for node in plan.depth if isinstance(node, Total))
    size = (_ARRAY_VALUES if fixed else _ENGINE_VALUES) // units.size
    size = 1 if plan.learns else max(min(size, _MOST_AT_ONCE, _MOST_LITERALS // parts), 1)

    @np.errstate(all="ignore")
    def run(start: int) -> _Found:
        counts = resampler.counts(range(start, min(start + size, times)))
        batch = ArrayBatch(plan, fixed, counts) if fixed else EngineBatch(plan, cohort.rows, counts)
        batch.run()
        totals = {
            leaf: batch.coefficient(leaf) if isinstance(leaf, Coefficient) else batch.totals[leaf]
            for leaf in leaves
        }
        return _Found(totals, batch.failures, batch.thinned)

    starts, batches = range(0, times, size), []
    for found in in_parallel(run, starts) if fixed and not plan.learns else map(run, starts):
        batches.append(found)
        progress.step(f"bootstrap replicate {min(len(batches) * size, times):,} of {times:,}")
    totals, failures, thinned = zip(*batches, strict=True)
    return _Found(_joined(totals), _joined(failures), np.concatenate(thinned))


def _joined(batches: Sequence[Mapping[Node, Vector]]) -> dict[Node, Vector]:
    return {node: np.concatenate([batch[node] for batch in batches]) for node in batches[0]}
