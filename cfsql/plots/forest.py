"""Estimates with their intervals, one beneath another."""

import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator, LogLocator

from cfsql.plots.panels import COLOURS, GREY

_ESTIMATORS = ("dr", "tmle", "ipw", "om", "wreg", "bang_robins")
_COLOURS = dict(zip(_ESTIMATORS, COLOURS, strict=False))
_NO_EFFECT = {"difference": 0, "ratio": 1, "odds_ratio": 1}
_NUMBERS = ("estimate", "std_error", "conf_low", "conf_high", "se_method", "n", "ess", "p_value")


def forest(table: pl.DataFrame) -> Figure:
    """Each estimate with its interval, in a panel for each metric and for its paired contrasts."""
    is_contrast = pl.col("versus").is_not_null() if "versus" in table.columns else pl.lit(False)
    panels = table.group_by("metric", is_contrast.alias("is contrast"), maintain_order=True)
    parts = [(str(metric), bool(contrast), rows) for (metric, contrast), rows in panels]
    heights = [0.9 + 0.24 * rows.height for _, _, rows in parts]
    figure = Figure(figsize=(7, min(sum(heights), 200)), layout="constrained")
    grid = figure.subplots(len(parts), squeeze=False, height_ratios=heights)
    for (axes,), (metric, contrast, rows) in zip(grid, parts, strict=True):
        varying = [n for n in rows.columns if n not in _NUMBERS and rows[n].n_unique() > 1]
        labels = []
        for at, row in enumerate(rows.iter_rows(named=True)):
            colour = _COLOURS.get(row["estimator"], GREY)
            axes.plot([row["conf_low"], row["conf_high"]], [at, at], color=colour)
            axes.plot([row["estimate"]], [at], "o", color=colour)
            named = [row[n] if n in ("estimator", "term") else f"{n} {row[n]}" for n in varying]
            labels.append(", ".join(named) or row["estimator"])
        axes.set_yticks(range(rows.height), labels, parse_math=False)
        axes.set_ylim(rows.height - 0.4, -0.6)
        title = f"{metric}, against {rows['versus'][0]}" if contrast else metric
        axes.set_title(title, loc="left", parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        if metric in ("ratio", "odds_ratio") and not (rows["conf_low"] <= 0).any():
            axes.set_xscale("log")
            narrow = axes.dataLim.x1 < 4 * axes.dataLim.x0
            axes.xaxis.set_major_locator(AutoLocator() if narrow else LogLocator(subs=(1, 2, 5)))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        if contrast or metric in ("coefficient", "odds_ratio"):
            axes.axvline(_NO_EFFECT.get(metric, 0), color="black", linewidth=0.6)
    return figure
