"""The one shape of every result."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import polars as pl

from cfsql.display import MOST_ROWS_SHOWN, Printable, Shown
from cfsql.errors import Error, require_choice
from cfsql.notes import Notes
from cfsql.saving import as_csv, write_whole

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_ALWAYS = dict.fromkeys(["metric", "estimator", "setting", "population", "under"], pl.String)
_WHERE_THEY_APPLY = {
    **dict.fromkeys(["model", "versus", "term"], pl.String),
    **dict.fromkeys(["threshold", "tilt", "tilt_versus", "horizon"], pl.Float64),
    "bin": pl.Int64,
    "share": pl.Float64,
}
NUMBERS = {
    **dict.fromkeys(["estimate", "std_error", "conf_low", "conf_high"], pl.Float64),
    "se_method": pl.String,
    "n": pl.Int64,
    "ess": pl.Float64,
}
_OF_TESTS = {"p_value": pl.Float64, "verdict": pl.String, "precision_gain": pl.Float64}
LABELS = {**_ALWAYS, **_WHERE_THEY_APPLY}
COLUMNS = (*LABELS, *NUMBERS, *_OF_TESTS)

DIALECTS = ("duckdb", "postgres", "spark", "snowflake", "bigquery", "databricks", "trino")

_HEADING_COLUMNS = ("estimator", "setting", "population", "se_method")


class Result(Printable):
    """Estimates with their intervals, one to a row.

    Attributes:
        notes: What was dropped, trimmed or doubtful. Warnings come first.
        assumptions: What must be true for the estimates to mean what they say.
        followers: For each strategy and visit, the people who `came` having followed it so far,
            and those who `followed` it there.
    """

    def __init__(
        self,
        records: Sequence[Mapping[str, Any]],
        by: Sequence[str],
        notes: Notes,
        write_sql: Callable[[pl.DataFrame, str], str],
        dialect: str,
        picture: str = "forest",
        drawing: Mapping[str, Any] | None = None,
    ) -> None:
        """`picture` names the function of `cfsql.plots` that draws it, with `drawing`."""
        self.notes = notes.all()
        self.warnings, self.assumptions = notes.warnings, notes.assumptions
        self._followers = [(*key, *own) for key, own in notes.followers.items()]
        self.by, self._drawing = list(by), drawing or {}
        self._write_sql, self._dialect, self._picture = write_sql, dialect, picture
        used, tests = (
            {n: kind for n, kind in optional.items() if any(r.get(n) is not None for r in records)}
            for optional in (_WHERE_THEY_APPLY, _OF_TESTS)
        )
        types: dict[str, Any] = {**_ALWAYS, **used, **dict.fromkeys(by), **NUMBERS, **tests}
        self._table = pl.DataFrame(
            [pl.Series(name, [r.get(name) for r in records], kind) for name, kind in types.items()]
        )
        # For each row whose numbers a report has masked, what it shows in their place.
        self.marks = pl.Series([None] * len(records), dtype=pl.String)

    @property
    def followers(self) -> pl.DataFrame:
        kinds = {"under": pl.String, "visit": pl.Float64, "came": pl.Int64, "followed": pl.Int64}
        return pl.DataFrame(self._followers, kinds, orient="row")

    def replace_table(self, table: pl.DataFrame) -> None:
        self._table = table
        vars(self).pop("sql", None)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Text that a spreadsheet would take for a formula gets an apostrophe before it."""
        write_whole(path, as_csv(self._table))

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

        figure: Figure = getattr(plots, self._picture)(self._table, **self._drawing)
        return figure

    @cached_property
    def sql(self) -> str:
        """A statement that computes the estimates from the data, with the fitted coefficients."""
        return self.to_sql(self._dialect)

    def to_sql(self, dialect: str) -> str:
        """The same statement for another engine."""
        require_choice("dialect", dialect, DIALECTS)
        return self._write_sql(self._table, dialect)

    def _layout(self) -> tuple[list[Shown], list[str]]:
        table = self._table
        same = [name for name in _HEADING_COLUMNS if table[name].drop_nulls().n_unique() == 1]
        heading = ", ".join(f"{name}: {table[name].drop_nulls()[0]}" for name in same)
        decimals = decimals_for(table["std_error"])
        columns = [
            pl.Series(column.name, [cell(column.name, v, decimals) for v in column], pl.String)
            for column in table.head(MOST_ROWS_SHOWN).drop(same)
            if column.name != "under" or not column.is_null().all()
        ]
        numeric = [column.name for column in table if column.dtype.is_numeric()]
        hidden = table.height - MOST_ROWS_SHOWN
        more = [f"{hidden:,} more rows are in `to_polars()`."] * (hidden > 0)
        return [Shown(heading, pl.DataFrame(columns), numeric)], more + self._below()

    def _below(self) -> list[str]:
        notes = [f"{'Warning' if n in self.warnings else 'Note'}: {n}" for n in self.notes]
        return (
            notes + ["Assumptions:"] * bool(self.assumptions) + [f"- {a}" for a in self.assumptions]
        )


def decimals_for(errors: pl.Series) -> int:
    """Enough for three digits of a typical standard error."""
    typical = errors.filter(errors > 1e-12).median()
    return max(2 - math.floor(math.log10(typical)), 0) if isinstance(typical, float) else 4


def cell(column: str, value: object, decimals: int) -> str:
    if value is None:
        return ""
    if column in NUMBERS and not isinstance(value, str):
        return f"{value:z,.{0 if column in ('n', 'ess') else decimals}f}"
    if isinstance(value, float) and column == "p_value":
        return "<0.001" if value < 0.001 else f"{value:.3f}"
    if isinstance(value, float) and column in (
        "threshold",
        "tilt",
        "tilt_versus",
        "horizon",
        "share",
    ):
        return f"{value:z.4g}"
    return f"{value:.2f}" if column == "precision_gain" else str(value)
