"""Estimates with their intervals, one beneath another."""

from collections.abc import Mapping

import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator, LogLocator

from cfsql.plots.panels import COLOURS, GREY, groups_of, split, varying
from cfsql.results import LABELS

_ESTIMATORS = ("dr", "tmle", "ipw", "om", "wreg", "bang_robins")
_COLOURS = dict(zip(_ESTIMATORS, COLOURS, strict=False))
NO_EFFECT = {"ratio": 1, "odds_ratio": 1, "hazard_ratio": 1}


def forest(table: pl.DataFrame, margins: Mapping[str, float] | None = None) -> Figure:
    """A panel for each metric, for its contrasts, and for its differences between sources."""
    is_contrast = pl.col("versus").is_not_null() if "versus" in table.columns else pl.lit(False)
    is_gap = pl.col("setting").is_in(["difference", "ratio"])
    parts = list(
        table.group_by(
            "metric", is_contrast.alias(" contrast"), is_gap.alias(" gap"), maintain_order=True
        )
    )
    heights = [0.9 + 0.24 * rows.height for _, rows in parts]
    figure = Figure(figsize=(7, min(sum(heights), 200)), layout="constrained")
    grid = figure.subplots(len(parts), squeeze=False, height_ratios=heights)
    for (axes,), ((metric, contrast, gap), rows) in zip(grid, parts, strict=True):
        _draw(axes, rows)
        title = f"{metric}, against {rows['versus'][0]}" if contrast else str(metric)
        axes.set_title(title + ": between the sources" * bool(gap), loc="left", parse_math=False)
        if metric in NO_EFFECT and not (rows["conf_low"] <= 0).any():
            axes.set_xscale("log")
            narrow = axes.dataLim.x1 < 4 * axes.dataLim.x0
            axes.xaxis.set_major_locator(AutoLocator() if narrow else LogLocator(subs=(1, 2, 5)))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        if contrast or gap or metric in ("coefficient", "odds_ratio"):
            axes.axvline(NO_EFFECT.get(metric, 0), color="black", linewidth=0.6)
        if gap and (margin := (margins or {}).get(metric)):
            low = 1 / margin if metric in NO_EFFECT else -margin
            axes.axvspan(low, margin, color=GREY, alpha=0.15, linewidth=0)
    return figure


def _draw(axes: Axes, rows: pl.DataFrame) -> None:
    names = varying(rows, [*LABELS, *groups_of(rows)]) or ["estimator"]
    labels = []
    for at, row in enumerate(rows.iter_rows(named=True)):
        colour = _COLOURS.get(row["estimator"], GREY)
        axes.plot([row["conf_low"], row["conf_high"]], [at, at], color=colour)
        axes.plot([row["estimate"]], [at], "o", color=colour)
        ((words, _),) = split(rows[at], names)
        labels.append(": ".join(filter(None, [words, row.get("verdict")])))
    axes.set_yticks(range(rows.height), labels, parse_math=False)
    axes.set_ylim(rows.height - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
