"""The files of Stata, SAS and SPSS, with their value labels and missing codes."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from cfsql.data.expressions import find_name
from cfsql.data.tables import Frame, require_same_columns
from cfsql.engines.base import Engine
from cfsql.errors import DataError, require_extra

if TYPE_CHECKING:
    import pyarrow as pa

READERS = {
    ".dta": "read_dta",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
    ".sav": "read_sav",
    ".zsav": "read_sav",
}


class Labelled(Frame):
    """A column keeps its codes. It is a factor if most of its values have labels."""

    def __init__(self, engine: Engine, paths: Sequence[Path], encoding: str | None) -> None:
        self._encoding = encoding
        self._about = {path: self._read(path, metadataonly=True)[1] for path in paths}
        names = {path.name: about.column_names for path, about in self._about.items()}
        require_same_columns(names)
        super().__init__(engine, names[paths[0].name], self._columns)

    def _read(self, path: Path, **options: Any) -> tuple[pl.DataFrame, Any]:
        readstat = require_extra("pyreadstat", "files", f"Reading {path.name}")
        reader = getattr(readstat, READERS[path.suffix.lower()])
        try:
            return reader(path, output_format="polars", encoding=self._encoding, **options)  # type: ignore[no-any-return]
        except (readstat.ReadstatError, readstat.PyreadstatError, UnicodeError) as error:
            raise DataError(
                f"{path.name} cannot be read: {error}. If it is whole, name its encoding, as in "
                "`cfsql.Source(path, encoding='cp1252')`."
            ) from None

    def _columns(self, names: list[str]) -> pa.Table:
        parts = []
        for path, about in self._about.items():
            own = {find_name(name, about.column_names): name for name in names}
            frame, _ = self._read(path, usecols=list(own))
            kinds = about.readstat_variable_types
            parts.append(pl.DataFrame(_plain(frame[n], kinds[n]).alias(own[n]) for n in own if n))
            for stored, name in own.items():
                self._add_labels(name, about.variable_value_labels.get(stored, {}), path)
        for name in names:
            if len({part[name].dtype.is_numeric() for part in parts if part[name].count()}) > 1:
                raise DataError(f"`{name}` is a number in some of the files, and not in others.")
        whole = pl.concat(parts, how="vertical_relaxed")
        for name in (n for n in names if n in self.labels and whole[n].dtype.is_numeric()):
            self._judge(whole[name])
        return whole.to_arrow()

    def _add_labels(self, name: str, labels: dict[Any, str], path: Path) -> None:
        for code, label in labels.items():
            if isinstance(code, str):  # of text, or of one of Stata's missing codes
                continue
            if self.labels.setdefault(name, {}).setdefault(code, label.strip()) != label.strip():
                raise DataError(
                    f"The code {code:g} of `{name}` has one label in {path.name}, and another in "
                    "an earlier file. Give the files one coding."
                )

    def _judge(self, values: pl.Series) -> None:
        """A measurement may have a label for a code that stands for no answer, such as 999."""
        name, labels = values.name, self.labels[values.name]
        found = values.drop_nulls().unique().cast(pl.Float64).to_list()
        others = [value for value in found if value not in labels]
        if 2 * len(others) < len(found) or not others:
            labels |= {code: f"{code:g}" for code in others}
            self._factors.add(name)
            return
        for code in set(found) - set(others):
            is_apart = not min(others) - 1 <= code <= max(others) + 1 or code < 0 <= min(others)
            if not is_apart and not re.fullmatch("9+[6-9]", f"{code:g}"):
                continue
            self.doubts[name] = (
                f"`{name}` holds numbers, and the code {code:g}, which is labelled "
                f"{labels[code]!r}. If that is no measurement, write `NULLIF({name}, {code:g})`; "
                f"and if it is one, `CAST({name} AS DOUBLE)`."
            )

    def open(self, names: Collection[str]) -> None:
        self._factors = set(self.categorical)
        super().open(names)
        self.categorical = self._factors


def _plain(values: pl.Series, stored_as: str) -> pl.Series:
    """These formats have no whole numbers to speak of, and empty text is their missing value."""
    if values.dtype == pl.String:
        return values.str.strip_chars().replace("", None)
    if not values.dtype.is_float():
        return values
    values = values.fill_nan(None)
    if ((values == values.round()) & (values.abs() < 2**53)).all():
        return values.cast(pl.Int64)
    return values.cast(pl.Float32) if stored_as == "float" else values
