"""Estimates over a grid of tilts, and the two sources of a benchmark."""

from collections.abc import Mapping

import polars as pl
from matplotlib.figure import Figure

from cfsql.plots.forest import NO_EFFECT, forest
from cfsql.plots.panels import GREY, Panels, band, groups_of, legend, split, varying


def sensitivity(table: pl.DataFrame) -> Figure:
    tilts = varying(
        table.drop_nulls("versus") if "tilt_versus" in table.columns else table,
        ["tilt", "tilt_versus"],
    )
    if not tilts:
        return forest(table)
    if "versus" in table.columns:
        name = (
            pl.when(pl.col("versus").is_null())
            .then("metric")
            .otherwise(pl.format("{} against {}", "metric", "versus"))
        )
        table = table.with_columns(setting=name)
    else:
        table = table.with_columns(setting="metric")
    panels = Panels(
        table,
        ["setting", *varying(table, ["threshold"]), *groups_of(table)],
        "Tilt",
        "",
        shares_y=False,
    )
    for axes, own in panels.each:
        is_contrast = "versus" in own.columns and own["versus"][0] is not None
        x = tilts[0] if is_contrast else "tilt"
        names = varying(own, ["model", "estimator", "under", *(tilts[1:] if is_contrast else [])])
        series = split(own.sort(x, maintain_order=True), names)
        legend(axes, {name: band(axes, rows[x], rows, panels.style(name)) for name, rows in series})
        if x == "tilt_versus":
            axes.set_xlabel(f"Tilt under {own['versus'][0]}", parse_math=False)
        if is_contrast:
            axes.axhline(NO_EFFECT.get(own["metric"][0], 0), color="black", linewidth=0.6)
    return panels.figure


def benchmark(table: pl.DataFrame, margins: Mapping[str, float]) -> Figure:
    if "wald" not in table["metric"]:
        return forest(table, margins)
    curve = table.filter(~pl.col("metric").is_in(["wald", "coefficient"]))
    columns = varying(curve, groups_of(curve))
    numbers = [n for n in columns if curve[n].dtype.is_numeric() and curve[n].n_unique() > 2]
    if not numbers:
        return forest(curve, margins)
    x, metric = max(numbers, key=lambda name: curve[name].n_unique()), curve["metric"][0]
    is_gap = pl.col("setting") == "difference"
    curve = curve.with_columns(
        model=pl.when(is_gap).then(pl.lit("difference")).otherwise(pl.lit("each source"))
    )
    panels = Panels(
        curve, [*(n for n in columns if n != x), "model"], x, "", shares_y=False, across=2
    )
    for axes, own in panels.each:
        series = split(own.sort(x, maintain_order=True), ["setting"])
        entries = {name: band(axes, rows[x], rows, panels.style(name)) for name, rows in series}
        if "difference" not in entries:
            legend(axes, entries)
            continue
        axes.axhline(0, color="black", linewidth=0.6)
        for side in (-1, 1) if metric in margins else ():
            axes.axhline(side * margins[metric], color=GREY, linestyle="--", linewidth=0.8)
    return panels.figure
