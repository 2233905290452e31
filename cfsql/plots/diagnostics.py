"""A Love plot, and the scores and gaps of an overlap."""

import textwrap

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cfsql.plots.panels import COLOURS, GREY, MOST_PANELS, Panels, groups_of, legend, split

_MOST_TERMS = 60


def love(table: pl.DataFrame) -> Figure:
    """The terms are in the order of their largest difference before weighting."""
    rows = table.filter(metric="smd").drop_nulls("estimate")
    if rows.is_empty():
        figure = Figure(figsize=(5, 1))
        figure.text(0.05, 0.5, "The source is the target, so there is nothing to balance.")
        return figure
    sizes = rows.group_by("term", maintain_order=True).agg(pl.col("estimate").abs().max())
    terms = sizes.sort("estimate", maintain_order=True)["term"].to_list()[-_MOST_TERMS:]
    names = pl.concat_str("sample", "under", separator=" ", ignore_nulls=True)
    rows = rows.filter(pl.col("term").is_in(terms)).with_columns(
        model=names + " vs " + pl.col("versus")
    )
    panels = Panels(
        rows,
        ["model", *groups_of(table)[1:]],
        "Standardized difference",
        "",
        (3.2, 1.2 + 0.22 * len(terms)),
    )
    for axes, own in panels.each:
        entries = {}
        for estimator, name, style in [
            ("naive", "before", {"color": GREY, "fillstyle": "none"}),
            ("ipw", "after weighting", {"color": COLOURS[0]}),
        ]:
            found = own.filter(estimator=estimator)
            places = [terms.index(term) for term in found["term"]]
            (entries[name],) = axes.plot(found["estimate"], places, "o", markersize=5, **style)  # type: ignore[arg-type]
        axes.axvline(0, color="black", linewidth=0.6)
        axes.axvspan(-0.1, 0.1, color=GREY, alpha=0.12, linewidth=0)
        axes.set_yticks(range(len(terms)), terms, parse_math=False)
        axes.tick_params(labelleft=axes.get_subplotspec().is_first_col())  # type: ignore[union-attr]
    panels.figure.legend(
        entries.values(), entries, loc="outside lower center", ncols=2, frameon=False
    )
    return panels.figure


def _histogram(axes: Axes, rows: pl.DataFrame) -> None:
    edges = rows["threshold"].unique().sort().to_numpy()
    links = np.log(edges / np.maximum(1 - edges, 1e-16))
    width = links[1] - links[0] if len(links) > 1 else 0.1
    entries = {}
    sides = rows.with_columns(
        model=pl.concat_str("sample", "under", separator=" ", ignore_nulls=True)
    )
    for at, (name, own) in enumerate(split(sides, ["model"])):
        steps, colour = np.r_[links[0] - width, links[: own.height]], COLOURS[at % len(COLOURS)]
        axes.stairs(own["estimate"], steps, fill=True, color=colour, alpha=0.25)
        entries[name] = axes.stairs(own["estimate"], steps, color=colour)
    ticks = np.linspace(links[0] - width, links[-1], 6)[1:-1]
    chances = 1 / (1 + np.exp(-ticks))
    axes.set_xticks(
        ticks, [f"{p:.{1 + (p > 0.01)}g}" if p < 0.99 else f"1 - {1 - p:.1g}" for p in chances]
    )
    axes.set_xlabel(f"{rows['term'][0]}, on the log-odds scale", parse_math=False)
    axes.set_ylabel("Share")
    legend(axes, entries)


def _bars(axes: Axes, rows: pl.DataFrame, arms: list[str], names: pl.Expr, what: str) -> None:
    colours = [COLOURS[arms.index(arm) % len(COLOURS)] for arm in rows["under"]]
    axes.barh(range(rows.height), rows["estimate"], color=colours)
    labels = rows.select(
        pl.concat_str("under", names, separator=": ", ignore_nulls=True)
    ).to_series()
    axes.set_yticks(
        range(rows.height),
        [textwrap.fill(own, 40) for own in labels],
        parse_math=False,
        fontsize="small",
    )
    axes.invert_yaxis()
    axes.locator_params("x", nbins=4)
    axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    axes.set_xlabel(what)


def overlap(table: pl.DataFrame) -> Figure:
    """For each group: each score's distribution, the largest weights, and the largest gaps."""
    groups = list(split(table, groups_of(table)[1:]))[: MOST_PANELS // 4]
    across = (
        2 + table.filter(metric="histogram")["term"].n_unique() if "term" in table.columns else 2
    )
    arms = table.filter(metric="ess")["under"].unique(maintain_order=True).to_list()
    down = -(-across // 2)
    figure = Figure(figsize=(10, 3.2 * down * len(groups)), layout="constrained")
    for at, (title, own) in enumerate(groups):
        places = range(2 * down * at + 1, 2 * down * (at + 1) + 1)
        row = [
            figure.add_subplot(down * len(groups), 2, place)
            for place in [*places[: across - 2], *places[-2:]]
        ]
        *scores, weights, gaps = row
        row[0].set_title(title, loc="left", parse_math=False)
        for axes, (_, rows) in zip(
            scores, split(own.filter(metric="histogram"), ["term"] * bool(scores)), strict=False
        ):
            _histogram(axes, rows)
        _bars(
            weights,
            own.filter(metric="weight_share"),
            arms,
            pl.format("rank {}", "bin"),
            "Share of the arm's weight",
        )
        beyond = (
            own.filter(metric="beyond_support")
            .drop_nulls("estimate")
            .sort("estimate", descending=True, maintain_order=True)
        )
        term = pl.col("term").fill_null("any") if "term" in table.columns else pl.lit("any")
        _bars(gaps, beyond.head(10), arms, term, "Target beyond the source")
        for axes in row:
            axes.spines[["top", "right"]].set_visible(False)
    return figure
