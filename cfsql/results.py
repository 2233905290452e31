"""The one shape of every result."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING, Any

import polars as pl

from cfsql.errors import Error, require_choice
from cfsql.notes import Notes

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_ALWAYS = dict.fromkeys(["metric", "estimator", "setting", "population", "under"], pl.String)
_WHERE_THEY_APPLY = {
    **dict.fromkeys(["model", "versus", "term"], pl.String),
    "threshold": pl.Float64,
    "bin": pl.Int64,
}
_NUMBERS = {
    **dict.fromkeys(["estimate", "std_error", "conf_low", "conf_high"], pl.Float64),
    "se_method": pl.String,
    "n": pl.Int64,
    "ess": pl.Float64,
}
_OF_TESTS = {"p_value": pl.Float64}
LABELS = {**_ALWAYS, **_WHERE_THEY_APPLY}
COLUMNS = (*LABELS, *_NUMBERS, *_OF_TESTS)

DIALECTS = ("duckdb", "postgres", "spark", "snowflake", "bigquery", "databricks", "trino")

_HEADING_COLUMNS = ("estimator", "setting", "population", "se_method")
_MOST_ROWS_SHOWN = 60


class Result:
    """Estimates with their intervals, one to a row.

    Attributes:
        notes: What was dropped, trimmed or doubtful. Warnings come first.
    """

    def __init__(
        self,
        records: Sequence[Mapping[str, Any]],
        by: Sequence[str],
        notes: Notes,
        write_sql: Callable[[pl.DataFrame, str], str],
        dialect: str,
        picture: str = "forest",
    ) -> None:
        """`picture` names the function of `cfsql.plots` that draws it."""
        self.notes = notes.all()
        self.warnings = notes.warnings
        self._write_sql, self._dialect, self._picture = write_sql, dialect, picture
        used, tests = (
            {n: kind for n, kind in optional.items() if any(r.get(n) is not None for r in records)}
            for optional in (_WHERE_THEY_APPLY, _OF_TESTS)
        )
        types: dict[str, Any] = {**_ALWAYS, **used, **dict.fromkeys(by), **_NUMBERS, **tests}
        self._table = pl.DataFrame(
            [pl.Series(name, [r.get(name) for r in records], kind) for name, kind in types.items()]
        )

    def to_polars(self) -> pl.DataFrame:
        return self._table.clone()

    def to_pandas(self) -> pd.DataFrame:
        try:
            return self._table.to_pandas()
        except ImportError:
            raise Error("`to_pandas` needs pandas. Install it, or use `to_polars`.") from None

    def plot(self) -> Figure:
        """The estimates and their intervals, as a Matplotlib figure."""
        from cfsql import plots  # Matplotlib is slow to import

        figure: Figure = getattr(plots, self._picture)(self._table)
        return figure

    @cached_property
    def sql(self) -> str:
        """A statement that computes the estimates from the data, with the fitted coefficients."""
        return self.to_sql(self._dialect)

    def to_sql(self, dialect: str) -> str:
        """The same statement for another engine."""
        require_choice("dialect", dialect, DIALECTS)
        return self._write_sql(self._table, dialect)

    def _layout(self) -> tuple[str, list[tuple[str, bool, list[str]]], list[str]]:
        """A heading, the columns as (name, is numeric, cells), and the lines below them."""
        table = self._table
        same = [name for name in _HEADING_COLUMNS if table[name].drop_nulls().n_unique() == 1]
        heading = ", ".join(f"{name}: {table[name].drop_nulls()[0]}" for name in same)
        decimals = _decimals(table["std_error"])
        columns = [
            (
                column.name,
                column.dtype.is_numeric(),
                [_cell(column.name, value, decimals) for value in column],
            )
            for column in table.head(_MOST_ROWS_SHOWN).drop(same)
            if column.name != "under" or not column.is_null().all()
        ]
        hidden = table.height - _MOST_ROWS_SHOWN
        below = [f"{hidden:,} more rows are in `to_polars()`."] if hidden > 0 else []
        below += [f"{'Warning' if n in self.warnings else 'Note'}: {n}" for n in self.notes]
        return heading, columns, below

    def __repr__(self) -> str:
        heading, columns, below = self._layout()
        padded = []
        for name, is_numeric, cells in columns:
            width = max(map(len, [name, *cells]))
            padded.append(
                [c.rjust(width) if is_numeric else c.ljust(width) for c in [name, *cells]]
            )
        lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
        return "\n".join([heading, *lines, *below])

    def _repr_html_(self) -> str:
        heading, columns, below = self._layout()

        def cell(tag: str, text: str, is_numeric: bool) -> str:
            side = "right" if is_numeric else "left"
            return f'<{tag} style="text-align: {side}; padding: 0.2em 0.6em">{escape(text)}</{tag}>'

        header = "".join(cell("th", name, is_numeric) for name, is_numeric, _ in columns)
        cells = [
            [cell("td", text, is_numeric) for text in texts] for _, is_numeric, texts in columns
        ]
        body = "".join(f"<tr>{''.join(row)}</tr>" for row in zip(*cells, strict=True))
        notes = "".join(f"<p>{escape(line)}</p>" for line in below)
        return (
            f"<div><table><caption>{escape(heading)}</caption><thead><tr>{header}</tr></thead>"
            f"<tbody>{body}</tbody></table>{notes}</div>"
        )


def _decimals(errors: pl.Series) -> int:
    """Enough for three digits of a typical standard error."""
    typical = errors.filter(errors > 1e-12).median()
    return max(2 - math.floor(math.log10(typical)), 0) if isinstance(typical, float) else 4


def _cell(column: str, value: object, decimals: int) -> str:
    if value is None:
        return ""
    if column in _NUMBERS and not isinstance(value, str):
        return f"{value:z,.{0 if column in ('n', 'ess') else decimals}f}"
    if isinstance(value, float) and column == "p_value":
        return "<0.001" if value < 0.001 else f"{value:.3f}"
    if isinstance(value, float) and column == "threshold":
        return f"{value:.4g}"
    return " ".join(str(value).splitlines())
