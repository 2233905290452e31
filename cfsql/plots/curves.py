"""Calibration, ROC and decision curves, and a risk table's profile."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from cfsql.plots.forest import forest
from cfsql.plots.panels import GREY, Panels, band, groups_of, legend, split, varying

_REFERENCE: dict[str, Any] = {"color": GREY, "linewidth": 0.8, "zorder": 0}


def _series(table: pl.DataFrame, rows: pl.DataFrame) -> Iterator[tuple[str, pl.DataFrame]]:
    return split(rows, varying(table, ["model", "estimator", "tilt"]))


def _panels(table: pl.DataFrame, x: str, y: str, is_square: bool = False) -> Panels:
    arms = ["under"] if table["under"].is_not_null().any() else []
    return Panels(table, [*arms, *groups_of(table)], x, y, (3.8, 4.0) if is_square else (4.6, 3.6))


def _with(name: str, rows: pl.DataFrame, metrics: dict[str, str]) -> str:
    """A series' name, and some of its estimates."""
    found = {word: rows.filter(metric=metric)["estimate"][0] for metric, word in metrics.items()}
    shown = ", ".join(f"{word} {value:z.2f}" for word, value in found.items() if value is not None)
    return ": ".join(filter(None, [name, shown]))


def calibration(table: pl.DataFrame) -> Figure:
    panels = _panels(table, "Predicted", "Observed", is_square=True)
    for axes, own in panels.each:
        entries = {}
        for name, rows in _series(table, own):
            style, smooth = panels.style(name), rows.filter(metric="smooth")
            words = {"calibration_intercept": "intercept", "calibration_slope": "slope"}
            entries[_with(name, rows, words)] = band(axes, smooth["threshold"], smooth, style)
            means = rows.filter(metric="predicted").select("bin", x="estimate")
            bins = rows.filter(metric="observed").join(means, "bin")
            ends = bins.select("conf_low", "conf_high").to_numpy().T
            axes.vlines(bins["x"], *ends, color=style["color"], linewidth=0.8)
            axes.plot(bins["x"], bins["estimate"], "o", color=style["color"], markersize=4)
        legend(axes, entries, "upper left")
    drawn = np.array([axes.dataLim.get_points() for axes, _ in panels.each])
    # One wild interval must not squeeze the points into a corner.
    points = table.filter(pl.col("metric").is_in(["predicted", "smooth"]))["estimate"].to_numpy()
    reach = np.ptp(points) / 3 or np.inf
    drawn = drawn[np.isfinite(drawn)].clip(points.min() - reach, points.max() + reach)
    margin = 0.03 * np.ptp(drawn) or 0.1
    limits = (drawn.min() - margin, drawn.max() + margin)
    for axes, _ in panels.each:
        axes.plot(limits, limits, **_REFERENCE)
        axes.set(xlim=limits, ylim=limits, box_aspect=1)
    return panels.figure


def roc(table: pl.DataFrame) -> Figure:
    """The band is that of the sensitivity at each threshold."""
    panels = _panels(table, "1 - specificity", "Sensitivity", is_square=True)
    for axes, own in panels.each:
        entries = {}
        for name, rows in _series(table, own):
            rates = rows.filter(metric="specificity").select("threshold", x=1 - pl.col("estimate"))
            points = rows.filter(metric="sensitivity").join(rates, "threshold").sort("threshold")
            points = points.select("x", "estimate", "conf_low", "conf_high")
            first, last = (pl.DataFrame(dict.fromkeys(points.columns, end)) for end in (1.0, 0.0))
            points = pl.concat([first, points, last])
            line = band(axes, points["x"], points, panels.style(name))
            entries[_with(name, rows, {"auc": "AUC"})] = line
        axes.plot([0, 1], [0, 1], **_REFERENCE)
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), box_aspect=1)
        legend(axes, entries, "lower right")
    return panels.figure


def decision_curve(table: pl.DataFrame) -> Figure:
    panels = _panels(table, "Threshold", "Net benefit")
    top = max(np.nanmax(table.select("estimate", "conf_high").to_numpy()), 1e-4)
    for axes, own in panels.each:
        entries = {}
        for name, rows in _series(table, own):
            style = panels.style(name.replace("treat all", table["model"][0]))
            if rows["model"][0] == "treat all":
                colour = style["color"] if varying(table, ["estimator", "tilt"]) else GREY
                (entries[name],) = axes.plot(rows["threshold"], rows["estimate"], ":", color=colour)
            else:
                entries[name] = band(axes, rows["threshold"], rows, style)
        entries["treat none"] = axes.axhline(0, color="black", linewidth=0.8)
        axes.set_ylim(-0.15 * top, 1.05 * top)
        legend(axes, entries, "upper right")
    return panels.figure


def over_time(table: pl.DataFrame) -> Figure:
    """A panel for each metric, along the horizons. Of an effect: the risks and their difference."""
    table = table.filter(~pl.col("metric").is_in(["ratio", "odds_ratio"]))
    versus = pl.col("versus") if "versus" in table.columns else pl.lit(None, pl.String)
    name = pl.col("metric").replace({"mean": "risk", "hazard_ratio": "hazard ratio"})
    table = table.with_columns(term=name + pl.format(", against {}", versus).fill_null(""))
    panels = Panels(table, ["term", *groups_of(table)], "Horizon", "", shares_y=False)
    for axes, own in panels.each:
        metric, entries = own["metric"][0], {}
        for label, rows in split(own, varying(table, ["under", "model", "estimator", "threshold"])):
            if metric in ("mean", "difference"):  # nobody has had the event at the start
                zeros = dict.fromkeys(["horizon", "estimate", "conf_low", "conf_high"], 0.0)
                rows = pl.concat([rows.head(1).with_columns(**zeros), rows])
            entries[label] = band(axes, rows["horizon"], rows, panels.style(label))
        if own["term"][0] != own.select(name).item(0, 0):
            axes.axhline(metric == "hazard_ratio", **_REFERENCE)
        legend(axes, entries)
    return panels.figure


def profile(table: pl.DataFrame) -> Figure:
    """Along the number that has most values, with a line for each value of the next predictor."""
    columns = varying(table, groups_of(table))
    numbers = [n for n in columns if table[n].dtype.is_numeric() and table[n].n_unique() > 2]
    if not numbers:
        return forest(table)
    x = max(numbers, key=lambda name: table[name].n_unique())
    others = [name for name in columns if name != x]
    panels = Panels(table, others[1:], x, table["metric"][0].capitalize())
    for axes, own in panels.each:
        series = split(own.sort(x, maintain_order=True), others[:1])
        legend(axes, {name: band(axes, rows[x], rows, panels.style(name)) for name, rows in series})
    return panels.figure
