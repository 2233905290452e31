"""Caps the largest weights, on request."""

import numpy as np

from cfsql.builder.compose import apply, both, combine, number, only, per_part
from cfsql.builder.nodes import Held, Node, Refitted, Total
from cfsql.data.cohort import Cohort
from cfsql.engines.quantiles import quantile, quantiles

# The share of people on each side of a quantile that show how it moves.
_WINDOW = 0.02


def at_multiple(cohort: Cohort, r: Node, f: Node, in_arm: Node, multiple: float) -> Node:
    """`f` is the number of people that a row stands for."""
    people = only(in_arm, f)
    values = {"r": r, "people": people, "multiple": number(multiple), "grp": cohort.groups}
    return apply(
        "weights/trim", "r", r=r, f=f, cap=apply("weights/cap_at_multiple", "cap", **values)
    )


def at_quantile(cohort: Cohort, r: Node, f: Node, in_arm: Node, share: float) -> Node:
    rows, groups = cohort.rows, cohort.groups
    each, people = combine("CASE WHEN f > 0 THEN r / f ELSE 0 END", r=r, f=f), only(in_arm, f)
    window = min(_WINDOW, share, 1 - share)
    low, middle, high = quantiles(
        rows, each, [share - window, share, share + window], cohort.design.f, in_arm, groups
    ).T
    bounds = {"low": low * (1 - 1e-9), "high": high * (1 + 1e-9), "quantile": middle}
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
    cap = Refitted(cap, quantile(each, people, groups, share))
    return apply("weights/trim", "r", r=r, f=f, cap=cap)
