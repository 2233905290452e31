"""The design variance of sums of influence values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from cfsql.builder.compose import apply
from cfsql.builder.formulas import formula
from cfsql.builder.nodes import EVERYONE, ONE, Array, Column, Key, Node
from cfsql.builder.relations import relation
from cfsql.builder.text import values_relation
from cfsql.data.cohort import Cohort
from cfsql.data.source import DESIGN_OPTIONS
from cfsql.engines.base import Row
from cfsql.engines.local import open_rows
from cfsql.engines.rows import MOST_OUTPUTS, Cross

_FILE = "variance/design"


class Spread(NamedTuple):
    variance: Array
    degrees_of_freedom: Array
    # The number of equally influential units that would give as steady a variance.
    effective_units: Array


def _alike(cohort: Cohort) -> list[list[int]]:
    """The samples, by their kind of design. Published means have none, and no error."""
    design = cohort.design
    alike: dict[tuple[bool, ...], list[int]] = {}
    for sample in (s for s in design.samples if not cohort.stack.samples[s].is_means):
        kind = tuple(design.has(option, sample) for option in DESIGN_OPTIONS)
        alike.setdefault(kind, []).append(sample)
    return list(alike.values())


def design_variance(
    cohort: Cohort, values: Sequence[Node], freedom: dict[int, float], counts_units: bool
) -> Spread:
    """Samples are independent, so their variances add, and Satterthwaite's rule joins their df.

    Without `counts_units`, the effective units may be left infinite, which saves some sums.
    """
    # For each sample, the variances and the sums of fourth powers.
    sums = {sample: np.zeros((2, len(values))) for sample in cohort.design.samples}
    for samples in _alike(cohort):
        for start in range(0, len(values), MOST_OUTPUTS):
            some = values[start : start + MOST_OUTPUTS]
            is_simple = not any(cohort.design.has(own, samples[0]) for own in ("strata", "cluster"))
            of_samples = partial(_of_rows, counts_units=counts_units) if is_simple else _of_strata
            for sample, *found in of_samples(cohort, samples, some):
                sums[sample][:, start : start + len(some)] = np.array(found, float).reshape(2, -1)
    variance, fourth_powers = np.maximum(np.sum(list(sums.values()), axis=0), 0)
    with np.errstate(all="ignore"):
        inverse = np.sum([(own[0] / variance) ** 2 / freedom[s] for s, own in sums.items()], axis=0)
        return Spread(variance, 1 / np.nan_to_num(inverse), variance**2 / fourth_powers)


def _of_strata(cohort: Cohort, samples: Sequence[int], values: Sequence[Node]) -> list[Row]:
    with _over_units(_FILE, cohort, samples, values) as query:
        return cohort.stack.engine.query(query)


def _of_rows(
    cohort: Cohort, samples: Sequence[int], values: Sequence[Node], counts_units: bool
) -> list[Row]:
    """The same where a sample is one stratum of rows, so that plain sums do and nothing is kept."""
    design, names = cohort.design, ["total", "squares", *["fourths"] * counts_units]
    key = Key((design.sample,), tuple((s,) for s in samples)) if samples[1:] else EVERYONE
    crosses = []
    for name, z in product(names, values):
        square = apply(_FILE, "square", z=z, f=design.f)
        (summand,) = apply(_FILE, name, z=z, square=square, f=design.f, grp=EVERYONE).inputs
        crosses.append(Cross((ONE,), (ONE,), summand))
    parts, sums = cohort.rows.cross(crosses, [key], design.among(samples))
    declared = design.is_declared(samples[0])
    strata = cohort.stack.engine.query(design.sizes(samples)) if declared else _all(cohort, samples)
    sizes = {s: {"n": float(n), "unsampled": float(unsampled)} for s, _, n, unsampled in strata}
    rows = []
    for at, part in enumerate(parts[key]):
        own = dict(zip(names, np.reshape([own[at] for own in sums], (len(names), -1)), strict=True))
        spread = formula(_FILE, "spread").function(own | sizes[samples[part]])
        rows.append((samples[part], *spread, *own.get("fourths", 0 * spread)))
    return rows


def _all(cohort: Cohort, samples: Sequence[int]) -> list[Row]:
    """With no declared design, the analysed people are the whole sample."""
    return [(sample, 0, cohort.people([sample]).total(), 1) for sample in samples]


def _sizes(cohort: Cohort, samples: Sequence[int]) -> str:
    if cohort.design.is_declared(samples[0]):
        return cohort.design.sizes(samples)
    return values_relation(["s", "stratum", "n", "unsampled"], _all(cohort, samples))


def design_covariance(cohort: Cohort, values: Sequence[Node]) -> Array:
    z = tuple(Column(f"z_{at}") for at in range(len(values)))
    covariance = np.zeros((len(z), len(z)))
    for samples in _alike(cohort):
        with _over_units("variance/covariance", cohort, samples, values) as query:
            rows = open_rows(cohort.stack.engine, f"({query}) AS weighted")
            _, (sums,) = rows.cross([Cross(z, z, Column("weight"))])
        covariance += sums[0]
    return covariance


@contextmanager
def _over_units(
    file: str, cohort: Cohort, samples: Sequence[int], values: Sequence[Node]
) -> Iterator[str]:
    design, engine = cohort.design, cohort.stack.engine
    columns = design.unit_columns(samples[0]) | {"f": design.f}
    columns |= {f"z_{at}": value for at, value in enumerate(values)}
    repeat = {"z": len(values)}
    with cohort.rows.computed(columns, design.among(samples)) as units:
        if design.has("cluster", samples[0]):
            units = relation("variance/clusters", engine.dialect, {"influence": units}, repeat)
        tables = {"units": units, "sizes": _sizes(cohort, samples)}
        yield relation(file, engine.dialect, tables, repeat)
