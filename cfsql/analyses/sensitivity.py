"""A result over a grid of tilts, and the tilts at which its conclusions change."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from cfsql.analyses.options import checked_number
from cfsql.builder.nodes import Array
from cfsql.errors import SpecificationError
from cfsql.results import LABELS, Result

_NO_EFFECT = {"ratio": 1.0, "odds_ratio": 1.0}
TILTS = ("tilt", "tilt_versus")
_MOST_NOTES = 6


class Between(float):
    """A tilt that nobody asked for. It is estimated to place the tipping points, and not shown."""


def filled(asked: Sequence[float], step: float) -> list[float]:
    """A grid that is fine enough to interpolate in, with 4 to about 32 steps of that size."""
    width = max(asked) - min(asked)
    step = min(width / 4, max(step, width / 32))
    return [*asked] + [
        Between(own)
        for low, high in pairwise(sorted(asked))
        for own in np.linspace(low, high, int(np.ceil((high - low) / step - 1e-9)) + 1)[1:-1]
    ]


class Sensitivity(Result):
    """What a verb gives with `tilt=`.

    Attributes:
        shifts: By arm, tilt and group, how far the tilt moves the mean of the unseen outcomes.
    """

    shifts: pl.DataFrame
    _finer: pl.DataFrame
    _finer_shifts: pl.DataFrame

    def tipping_point(self, value: float | None = None) -> pl.DataFrame:
        """The tilts at which an estimate, or an end of its interval, reaches a value.

        They lie within the grid, along either arm's tilt. `shift` is what the tilt does to the
        mean of the arm's unseen outcomes: for a binary outcome, a difference in risk.

        Args:
            value: By default, no effect, for each contrast. Give one for any other estimate.
        """
        table = self._finer.drop_nulls("estimate")
        if value is not None:
            value = checked_number("value", value, "that is finite", np.isfinite)
        elif "versus" in table.columns:
            table = table.drop_nulls("versus")
        else:
            raise SpecificationError("Give the `value` at which the conclusion would change.")
        tilts = [name for name in TILTS if name in table.columns]
        labels = [n for n in table.columns if (n in LABELS or n in self.by) and n not in tilts]
        found = []
        for axis in tilts:
            fixed = [*labels, *(name for name in tilts if name != axis)]
            along = table.drop_nulls(axis).join(
                self._table, fixed, "semi", nulls_equal=True, maintain_order="left"
            )
            found += [
                rows.select(fixed).row(0, named=True) | point
                for rows in along.partition_by(fixed, maintain_order=True)
                for point in self._crossings(rows.sort(axis), axis, value)
            ]
        numbers = dict.fromkeys([*tilts, "shift", "shift_versus"], pl.Float64)
        return pl.DataFrame(found, {**table.select(labels).schema, "bound": pl.String, **numbers})

    def _crossings(
        self, rows: pl.DataFrame, axis: str, value: float | None
    ) -> Iterator[dict[str, Any]]:
        first = rows.row(0, named=True)
        reference = _NO_EFFECT.get(first["metric"], 0.0) if value is None else value
        for bound in ("estimate", "conf_low", "conf_high"):
            for tilt in _roots(rows[axis].to_numpy(), rows[bound].to_numpy() - reference):
                own: dict[str, Any] = first | {axis: tilt}
                arms = {"shift": (own["under"], own["tilt"])}
                if own.get("versus") is not None and own.get("model") is None:
                    arms["shift_versus"] = (own["versus"], own.get("tilt_versus", own["tilt"]))
                yield {"bound": bound, axis: tilt} | {
                    n: self._shift(own, *at) for n, at in arms.items()
                }

    def _shift(self, row: Mapping[str, Any], arm: str | None, tilt: float) -> float | None:
        levels = {name: row[name] for name in self.by} | {"under": arm}
        own = self._finer_shifts.filter([pl.col(n).eq_missing(v) for n, v in levels.items()])
        own = own.drop_nulls("shift").sort("tilt")
        if own.is_empty():
            return None
        return float(_curve(own["tilt"].to_numpy(), own["shift"].to_numpy(), tilt)(tilt))

    def note_tipping_points(self, is_binary: bool) -> None:
        if "versus" not in self._table.columns or not any(_varies(self._table, n) for n in TILTS):
            return
        points = self.tipping_point().filter(~pl.col("metric").is_in(list(_NO_EFFECT)))
        for point in points.head(_MOST_NOTES).iter_rows(named=True):
            self.notes.append(_sentence(point, self.by, "risk" if is_binary else "mean"))
        if points.height > _MOST_NOTES:
            self.notes.append("More tipping points are in `tipping_point()`.")
        if points.is_empty():
            self.notes.append("There is no tipping point within these tilts.")


def _varies(table: pl.DataFrame, name: str) -> bool:
    return name in table.columns and table[name].drop_nulls().n_unique() > 1


def _curve(x: Array, y: Array, near: float) -> np.polynomial.Polynomial:
    """The polynomial through the four nearest points."""
    nearest = np.argsort(np.abs(x - near))[:4]
    if len(nearest) == 1:
        return np.polynomial.Polynomial(y[nearest])
    return np.polynomial.Polynomial.fit(x[nearest], y[nearest], len(nearest) - 1)


def _roots(x: Array, y: Array) -> Iterator[float]:
    x, y = x[~np.isnan(y)], y[~np.isnan(y)]
    for at in np.flatnonzero((y[:-1] > 0) != (y[1:] > 0)):
        low, high = x[at : at + 2]
        line = low + (high - low) * y[at] / (y[at] - y[at + 1])
        roots = _curve(x, y, (low + high) / 2).roots()
        inside = [root.real for root in roots if root.imag == 0 and low <= root.real <= high]
        yield float(inside[0] if len(inside) == 1 else line)


def _sentence(point: Mapping[str, Any], by: Sequence[str], quantity: str) -> str:
    what = f"`{point['estimator']}` {point['metric']}"
    if point.get("model") is not None:
        what += f" of {point['model']!r} against {point['versus']!r}"
    what += "".join(f", where `{name}` = {point[name]!r}," for name in by)
    subject = f"the {what}" if point["bound"] == "estimate" else f"the interval of the {what}"
    tilts = f"{point['tilt']:z.3g}"
    if point.get("tilt_versus") is not None:
        tilts += f" under {point['under']} and {point['tilt_versus']:z.3g} under {point['versus']}"
    arms = [(point["shift"], point["under"]), (point["shift_versus"], point["versus"])]
    shifts = [
        f"{shift:+.3g}{f' under {arm}' * (arm is not None)}"
        for shift, arm in arms
        if abs(shift or 0) > 1e-12
    ]
    return (
        f"Tipping point: {subject} reaches 0 at a tilt of {tilts}. That is a difference in "
        f"{quantity} of {' and '.join(shifts) or 0} for those whose outcome is unseen."
    )
