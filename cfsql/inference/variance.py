"""The design variance of sums of influence values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cfsql.builder.nodes import Array, Node
from cfsql.builder.relations import relation
from cfsql.data.cohort import Cohort
from cfsql.data.source import DESIGN_OPTIONS
from cfsql.engines.rows import MOST_COLUMNS


class Spread(NamedTuple):
    variance: Array
    degrees_of_freedom: Array


def design_variance(cohort: Cohort, values: Sequence[Node], freedom: dict[int, float]) -> Spread:
    """Samples are independent, so their variances add, and Satterthwaite's rule joins their df."""
    design = cohort.design
    alike: dict[tuple[bool, ...], list[int]] = {}
    for sample in design.samples:
        kind = tuple(design.has(option, sample) for option in DESIGN_OPTIONS)
        alike.setdefault(kind, []).append(sample)
    variances = {sample: np.zeros(len(values)) for sample in design.samples}
    for samples in alike.values():
        for start in range(0, len(values), MOST_COLUMNS):
            some = values[start : start + MOST_COLUMNS]
            for sample, *found in cohort.stack.engine.query(_query(cohort, samples, some)):
                variances[sample][start : start + len(some)] = np.maximum(np.array(found, float), 0)
    total = np.sum(list(variances.values()), axis=0)
    with np.errstate(all="ignore"):
        inverse = np.sum([(v / total) ** 2 / freedom[s] for s, v in variances.items()], axis=0)
        return Spread(total, 1 / np.nan_to_num(inverse))


def _query(cohort: Cohort, samples: Sequence[int], values: Sequence[Node]) -> str:
    design, dialect = cohort.design, cohort.stack.engine.dialect
    columns = design.unit_columns(samples[0]) | {"f": design.f}
    columns |= {f"z_{at}": value for at, value in enumerate(values)}
    units = cohort.rows.select(columns, design.among(samples))
    repeat = {"z": len(values)}
    if design.has("cluster", samples[0]):
        units = relation("variance/clusters", dialect, {"influence": units}, repeat)
    sizes = design.sizes(samples, cohort.rows.where)
    return relation("variance/design", dialect, {"units": units, "sizes": sizes}, repeat)
