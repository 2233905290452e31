"""Caps the largest weights, on request."""

import numpy as np

from cfsql.builder.nodes import Held, Node, Total, apply, both, combine, number, only, per_part
from cfsql.data.cohort import Cohort
from cfsql.engines.quantiles import quantiles

# The share of people on each side of a quantile that show how it moves.
_WINDOW = 0.02


def at_multiple(cohort: Cohort, r: Node, in_arm: Node, multiple: float) -> Node:
    people = only(in_arm, cohort.design.f)
    values = {"r": r, "people": people, "multiple": number(multiple), "grp": cohort.groups}
    return _capped(cohort, r, apply("weights/cap_at_multiple", "cap", **values))


def at_quantile(cohort: Cohort, r: Node, in_arm: Node, share: float) -> Node:
    rows, groups, f = cohort.rows, cohort.groups, cohort.design.f
    each, people = combine("r / f", r=r, f=f), only(in_arm, f)
    window = min(_WINDOW, share, 1 - share)
    low, quantile, high = quantiles(
        rows, each, [share - window, share, share + window], f, in_arm, groups
    ).T
    bounds = {"low": low * (1 - 1e-9), "high": high * (1 + 1e-9), "quantile": quantile}
    values = {name: per_part(groups, found) for name, found in bounds.items()}
    near = both(in_arm, combine("x >= low AND x <= high", x=each, **values))
    nearness = 1 / np.maximum(rows.value(Total(only(near, f), groups)), 1)
    values |= {
        "near": near,
        "nearness": per_part(groups, nearness),
        "spacing": per_part(groups, (high - low) * nearness),
        "share": number(share),
    }
    drift = apply("weights/cap_at_quantile", "drift", r=r, f=f, people=people, **values)
    moved = Total(drift, groups)
    cap = apply("weights/cap_at_quantile", "cap", moved=moved, held=Held(moved), **values)
    return _capped(cohort, r, cap)


def _capped(cohort: Cohort, r: Node, cap: Node) -> Node:
    return apply("weights/trim", "r", r=r, cap=cap, f=cohort.design.f)
