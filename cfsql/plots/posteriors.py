"""Posterior draws, and an ignorability check."""

from typing import Any

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from cfsql.plots.panels import GREY, Panels, band, groups_of, legend, split, varying


def draws(table: pl.DataFrame) -> Figure:
    by = [name for name in groups_of(table) if name not in ("chain", "draw", "value")]
    table = table.with_columns(setting="metric")
    panels = Panels(
        table,
        ["setting", *varying(table, ["under"]), *by],
        "",
        "Density",
        shares_x=False,
        shares_y=False,
    )
    for axes, own in panels.each:
        entries: dict[str, Any] = {}
        for name, rows in split(own, ["estimator", *varying(own, ["share"])]):
            values, colour = (
                rows["value"].filter(rows["value"].is_finite()),
                panels.style(name)["color"],
            )
            if values.n_unique() > 1:
                heights, edges = np.histogram(values, 30, density=True)
                entries[name] = axes.stairs(heights, edges, color=colour)
            elif len(values):
                entries[name] = axes.axvline(values[0], color=colour)
        legend(axes, entries)
    return panels.figure


def ignorability(table: pl.DataFrame) -> Figure:
    """For each group: the observed and the predicted mean, and the effect at each share."""
    is_effect = pl.col("metric") == "difference"
    names = (
        pl.when(is_effect).then(pl.lit("corrected effect")).otherwise(pl.lit("mean in the target"))
    )
    rows = table.filter(pl.col("metric") != "gap").with_columns(setting=names)
    panels = Panels(rows, [*groups_of(table), "setting"], "", "", shares_x=False, shares_y=False)
    for axes, own in panels.each:
        if own["metric"][0] == "difference":
            own = own.sort("share")
            band(axes, own["share"], own, panels.style("effect"))
            axes.axhline(0, color="black", linewidth=0.6)
            axes.set_xlabel("Share of the gap that is in both arms")
            continue
        axes.vlines([0, 1], *own.select("conf_low", "conf_high").to_numpy().T, color=GREY)
        axes.plot([0, 1], own["estimate"], "o", color="black")
        axes.set_xticks([0, 1], ["observed", "predicted by the trial"])
        axes.set_xlim(-0.6, 1.6)
    return panels.figure
