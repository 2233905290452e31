"""What the plots of curves share: a panel for each group, and a colour for each series."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cfsql.results import COLUMNS

# Okabe and Ito's colours, which the colour-blind can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000")
GREY = "#777777"
_DASHES = ("-", "--", "-.", ":")
MOST_PANELS = 36


def varying(table: pl.DataFrame, names: Sequence[str]) -> list[str]:
    return [name for name in names if name in table.columns and table[name].n_unique() > 1]


def groups_of(table: pl.DataFrame) -> list[str]:
    return [name for name in table.columns if name not in COLUMNS]


def split(table: pl.DataFrame, names: Sequence[str]) -> Iterator[tuple[str, pl.DataFrame]]:
    """Each combination of some columns' values, in words, with its rows."""
    for rows in table.partition_by(names, maintain_order=True) if names else [table]:
        bare = ("model", "estimator", "setting", "term")
        words = [f"{rows[n][0]}" if n in bare else f"{n} {rows[n][0]}" for n in names]
        yield ", ".join(words), rows


class Panels:
    def __init__(
        self,
        table: pl.DataFrame,
        by: Sequence[str],
        x: str,
        y: str,
        size: tuple[float, float] = (4.6, 3.6),
        shares_y: bool = True,
        shares_x: bool = True,
        across: int | None = None,
    ) -> None:
        parts = list(split(table, by))
        self.figure = figure = Figure(layout="constrained")
        if len(parts) > MOST_PANELS:
            figure.suptitle(f"The first {MOST_PANELS} of {len(parts):,} groups")
        parts = parts[:MOST_PANELS]
        across = across or (len(parts) if len(parts) <= 3 else math.ceil(len(parts) ** 0.5))
        down, scale = math.ceil(len(parts) / across), 1.3 if len(parts) == 1 else 1
        figure.set_size_inches(0.8 + scale * size[0] * across, scale * size[1] * down)
        self._styles: dict[str, dict[str, Any]] = {}
        self.each: list[tuple[Axes, pl.DataFrame]] = []
        for at, (title, rows) in enumerate(parts):
            first = self.each[0][0] if self.each else None
            axes = figure.add_subplot(
                down,
                across,
                at + 1,
                sharex=first if shares_x else None,
                sharey=first if shares_y else None,
            )
            axes.set_title(title, loc="left", parse_math=False)
            axes.set_xlabel(x, parse_math=False)
            axes.set_ylabel(y, parse_math=False)
            axes.spines[["top", "right"]].set_visible(False)
            self.each.append((axes, rows))

    def style(self, series: str) -> dict[str, Any]:
        """The same in every panel."""
        turn, colour = divmod(len(self._styles), len(COLOURS))
        new = {"color": COLOURS[colour], "linestyle": _DASHES[turn % len(_DASHES)]}
        return self._styles.setdefault(series, new)


def band(axes: Axes, x: pl.Series, rows: pl.DataFrame, style: dict[str, Any]) -> Any:
    """Estimates as a line, in their intervals. Gives the line."""
    low, high = (rows[end].to_numpy() for end in ("conf_low", "conf_high"))
    axes.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)
    if rows.height == 1:
        axes.vlines(x, low, high, color=style["color"])
    return axes.plot(x, rows["estimate"], marker="o" * (rows.height == 1), **style)[0]


def legend(axes: Axes, entries: dict[str, Any], place: Any = "best") -> None:
    if any(entries):
        style: dict[str, Any] = {"loc": place, "frameon": False, "fontsize": "small"}
        if len(entries) > 5:  # so many would cover the curves
            style |= {"loc": "upper left", "bbox_to_anchor": (1, 1)}
        found = axes.legend(entries.values(), [" "] * len(entries), **style)
        for text, words in zip(found.get_texts(), entries, strict=True):
            text.set(text=words, parse_math=False)
