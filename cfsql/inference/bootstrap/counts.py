"""How often each unit is drawn in a replicate."""

import numpy as np

from cfsql.builder import text
from cfsql.builder.nodes import Array
from cfsql.data.design import Design
from cfsql.data.units import UNIT, Units
from cfsql.engines.rows import MAX, MIN, Rows


class Resampler:
    """Draws units within strata and samples. A row of frequency f is f units.

    Under a declared design, it draws one fewer than a stratum has and rescales, as Rao and Wu do.
    """

    def __init__(self, design: Design, units: Units) -> None:
        self._seed = design.stack.roles.seed % 2**63
        # For each stratum: its first unit, its number of units, and its number of draws.
        plain: list[tuple[int, int, int]] = []
        self._counted: list[tuple[slice, int, Array]] = []
        self._base, self._scale = np.zeros(units.size), np.zeros(units.size)
        rows = Rows(units.engine, units.table)
        for sample in design.samples:
            where, stratum = design.among([sample]), design.unit_columns(sample)["stratum"]
            strata = sorted(
                rows.aggregate([(MIN, UNIT), (MAX, UNIT)], [stratum], where), key=lambda row: row[1]
            )
            counted = design.has("frequency", sample) and not design.has("cluster", sample)
            (f,) = units.pull(rows, [design.f], where) if counted else [np.zeros(0)]
            unsampled = _unsampled(design, sample)
            for name, first, last in strata:
                own = slice(first, last + 1)
                people = f[first - strata[0][1] : last + 1 - strata[0][1]]
                size = round(people.sum()) if counted else last + 1 - first
                draws = size - design.is_declared(sample)
                spread = unsampled.get(name, 1) ** 0.5
                self._base[own], self._scale[own] = 1 - spread, spread * size / max(draws, 1)
                if counted:
                    self._scale[own] /= people
                    self._counted.append((own, draws, people / size))
                else:
                    plain.append((first, size, draws))
        firsts, sizes, draws_each = np.array(plain, np.intp).reshape(-1, 3).T
        self._firsts, self._sizes = firsts.repeat(draws_each), sizes.repeat(draws_each)

    def counts(self, replicates: range) -> Array:
        """Replicates x units. Each has a generator of its own, so batches change nothing."""
        found = np.empty((len(replicates), len(self._base)))
        for row, replicate in zip(found, replicates, strict=True):
            rng = np.random.default_rng([self._seed, 3, replicate])
            drawn = self._firsts + (rng.random(len(self._sizes)) * self._sizes).astype(np.intp)
            row[:] = np.bincount(drawn, minlength=len(row))
            for own, draws, chances in self._counted:
                row[own] = rng.multinomial(draws, chances)
        return self._base + self._scale * found


def _unsampled(design: Design, sample: int) -> dict[object, float]:
    if not design.has("fpc", sample):
        return {}
    query = text.aggregate(design.sizes([sample]), ["stratum", "unsampled"])
    return {stratum: float(share) for stratum, share in design.stack.engine.query(query)}
