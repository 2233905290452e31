"""Quantiles of people, where a row may stand for several."""

from collections.abc import Sequence

import numpy as np

from cfsql.builder.nodes import ONE, Array, Key, Node, Running, Total, apply, number, only
from cfsql.engines.rows import MIN, Rows


def quantiles(
    rows: Rows, x: Node, shares: Sequence[float], f: Node, where: Node, key: Key
) -> Array:
    """An array of parts x shares, interpolated between neighbours, and 0 for an empty part."""
    plain = f is ONE and rows.engine.has_percentiles
    people = only(where, f)
    if plain:
        measures = [(f"PERCENTILE_CONT({q!r}) WITHIN GROUP (ORDER BY {{}})", x) for q in shares]
    else:
        x = only(where, x)
        values = {"upto": Running("upto", people, x, key), "people": people, "x": x, "grp": key}
        measures = [
            (MIN, apply("order/quantiles", side, share=number(share), **values))
            for side in ("lower", "upper")
            for share in shares
        ]
    found = np.zeros((len(key.parts), len(measures)))
    position = {part: index for index, part in enumerate(key.parts)}
    for row in rows.aggregate(measures, key.codes, where):
        found[position[row[: len(key.codes)]]] = row[len(key.codes) :]
    if plain:
        return found
    lower, upper = np.hsplit(found, 2)
    place = np.outer(rows.value(Total(people, key)) - 1, shares)
    interpolated: Array = lower + (place - np.floor(place)) * (upper - lower)
    return interpolated
