"""Quantiles of people, where a row may stand for several."""

from collections.abc import Sequence

import numpy as np

from cfsql.builder.compose import apply, number, only
from cfsql.builder.formulas import formula
from cfsql.builder.nodes import EVERYONE, ONE, TRUE, Array, Key, Least, Node, Running
from cfsql.engines.rows import MIN, Rows

_FILE = "order/quantiles"


def _values(x: Node, people: Node, key: Key, share: float) -> dict[str, Node]:
    upto = Running("upto", people, x, key, TRUE)
    return {"upto": upto, "people": people, "x": x, "grp": key, "share": number(share)}


def quantile(x: Node, people: Node, key: Key, share: float) -> Node:
    """As a formula, for a bootstrap replicate."""
    values = _values(x, people, key, share)
    sides = {side: Least(apply(_FILE, side, **values), key) for side in ("lower", "upper")}
    return apply(_FILE, "quantile", place=apply(_FILE, "place", **values), **sides)


def spline_knots(rows: Rows, x: Node, df: int, f: Node, where: Node) -> list[float]:
    """At evenly spaced quantiles. Tied ones count once."""
    (found,) = quantiles(rows, x, np.linspace(0, 1, df + 1).tolist(), f, where, EVERYONE)
    knots: list[float] = found[np.diff(found, prepend=-np.inf) > 1e-9 * np.ptp(found)].tolist()
    return knots


def quantiles(
    rows: Rows, x: Node, shares: Sequence[float], f: Node, where: Node, key: Key
) -> Array:
    """An array of parts x shares, interpolated between neighbours, and 0 for an empty part."""
    plain = f is ONE and rows.engine.has_percentiles
    each = [_values(only(where, x), only(where, f), key, share) for share in shares]
    if plain:
        measures = [(f"PERCENTILE_CONT(ARRAY{list(shares)}) WITHIN GROUP (ORDER BY {{}})", x)]
    else:
        measures = [(MIN, apply(_FILE, side, **v)) for side in ("lower", "upper") for v in each]
    found = np.zeros((len(key.parts), len(shares) * (1 if plain else 2)))
    position = {part: index for index, part in enumerate(key.parts)}
    for row in rows.aggregate(measures, key.codes, where):
        found[position[row[: len(key.codes)]]] = row[-1] if plain else row[len(key.codes) :]
    if plain:
        return found
    lower, upper = np.hsplit(found, 2)
    places = [rows.value(apply(_FILE, "place", **values)) for values in each]
    place = np.transpose(np.broadcast_arrays(*places))
    sides = {"lower": lower, "upper": upper, "place": place}
    interpolated: Array = formula(_FILE, "quantile").function(sides)
    return interpolated
