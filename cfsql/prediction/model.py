"""`Model`: a fitted counterfactual prediction model, which needs its study no more."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from functools import partial
from html import escape
from typing import Any, Literal, overload

import numpy as np
import polars as pl

from cfsql.builder.compose import both, combine
from cfsql.builder.layers import expression
from cfsql.builder.nodes import Array
from cfsql.builder.script import as_numbers
from cfsql.errors import SpecificationError, listing, require_choice
from cfsql.inference.intervals import ends
from cfsql.notes import Notes
from cfsql.nuisance.training import predicting
from cfsql.prediction import storage
from cfsql.prediction.encoding import Written
from cfsql.prediction.grids import grid_of
from cfsql.prediction.reading import read_rows, require_seen
from cfsql.prediction.surfaces import BlackBox, Grid, Linear
from cfsql.results import DIALECTS, Result
from cfsql.saving import write_whole

MOST_TABLE_ROWS = 100_000
_NUMBERS = ("estimate", "std_error", "conf_low", "conf_high")


class Model:
    """What `Study.fit` gives, and `load_model`.

    Attributes:
        notes: What was dropped, trimmed or doubtful in the fit. Warnings come first.
        assumptions: What must be true for its predictions to mean what they say.
    """

    def __init__(self, contents: storage.Contents) -> None:
        self.contents = contents
        self.notes, self.warnings = contents.notes, contents.warnings
        self.assumptions = contents.assumptions
        self._surface, self._encoding = contents.surface, contents.encoding

    @property
    def predictors(self) -> list[str]:
        """The columns that it reads."""
        return list(self._encoding.columns)

    @property
    def is_effect(self) -> bool:
        return self.contents.labels.get("versus") is not None

    def _result(self, records: Sequence[Mapping[str, Any]], by: Sequence[str] = ()) -> Result:
        notes = Notes()
        notes.add(*self.notes)
        notes.assumptions = self.assumptions
        for warning in self.warnings:
            notes.warn(warning)
        write = partial(as_numbers, "They come from a fitted model")
        return Result(records, by, notes, write, "duckdb", "profile" if by else "forest")

    @property
    def coefficients(self) -> Result:
        """A row for each column of a regression, or for each cell."""
        if not self.contents.coefficients:
            raise SpecificationError(
                "Only regressions and cell models have coefficients. Use `risk_table` or `predict`."
            )
        return self._result(self.contents.coefficients)

    @property
    def odds_ratios(self) -> Result:
        """The coefficients of a logistic model, exponentiated. The intercept is left out."""
        if not isinstance(self._surface, Linear) or self._surface.family != "binomial":
            raise SpecificationError("Only a logistic model has odds ratios. See `coefficients`.")
        records = []
        for record in self.contents.coefficients[not self.is_effect :]:
            own: dict[str, Any] = record | {"metric": "odds_ratio"}
            for name in ("estimate", "conf_low", "conf_high"):
                if own.get(name) is not None:
                    own[name] = math.exp(own[name]) if own[name] < 700 else math.inf
            if own.get("std_error") is not None:
                own["std_error"] *= own["estimate"]
            records.append(own)
        return self._result(records)

    @property
    def learner(self) -> Any:
        """The fitted scikit-learn object, which reads `features`. An effect has two."""
        first, *others = estimators = self._black_box("learner").fitted.estimators
        return tuple(estimators) if others else first

    def _black_box(self, wanted: str) -> BlackBox:
        if not isinstance(self._surface, BlackBox):
            raise SpecificationError(f"Only a model fitted with `learner=` has `{wanted}`.")
        return self._surface

    def features(self, data: object, *, con: object = None) -> Any:
        """The frame that `learner` predicts from."""
        surface, rows = self._black_box("features"), read_rows(self._encoding, data, con, ())
        require_seen(rows.bound, surface, rows.tally, "the model", "Leave those rows out")
        return surface.fitted.layout.frame(rows.values(surface.inputs(rows.bound)))

    @overload
    def predict(
        self,
        data: object,
        *,
        con: object = ...,
        missing: str = ...,
        interval: Literal[False] = ...,
        keep: None = ...,
    ) -> Array: ...

    @overload
    def predict(
        self,
        data: object,
        *,
        con: object = ...,
        missing: str = ...,
        interval: bool = ...,
        keep: str | Sequence[str] | None = ...,
    ) -> pl.DataFrame: ...

    def predict(
        self,
        data: object,
        *,
        con: object = None,
        missing: str = "error",
        interval: bool = False,
        keep: str | Sequence[str] | None = None,
    ) -> Array | pl.DataFrame:
        """A prediction for each row, in order. With `interval` or `keep`, a Polars frame.

        Args:
            data: Whatever a study takes, or a dict of columns.
            missing: "error", or "null" to give no prediction where a predictor is missing.
            interval: Add the standard error and the confidence interval of each prediction.
            keep: Columns to return beside them, such as an id. A database's rows have no order.
        """
        require_choice("missing", missing, ("error", "null"))
        if not isinstance(interval, bool | np.bool_):
            raise SpecificationError(f"`interval` must be True or False, and not {interval!r}.")
        kept: list[Any] = (
            list(dict.fromkeys(keep))
            if isinstance(keep, list | tuple)
            else [keep] * (keep is not None)
        )
        for name in set(kept) & set(_NUMBERS):
            raise SpecificationError(f"`keep` cannot be `{name}`, a column of the predictions.")
        surface, rows = self._surface, read_rows(self._encoding, data, con, kept)
        remedy = "Pass `missing='null'` to skip those rows" if missing == "error" else None
        is_seen = require_seen(rows.bound, surface, rows.tally, "the model", remedy)
        inputs, found = surface.inputs(rows.bound), np.full((4, rows.size), np.nan)
        for some in rows.batches(is_seen):
            values = partial(rows.values, rows=some)
            x = values(inputs)
            with predicting("The model"):
                found[0, some] = surface.scorer(x) if surface.scorer else x[0]
            if interval:
                found[1:, some] = self._interval(found[0, some], surface.errors(rows.bound, values))
        if not interval and keep is None:
            return np.array(found[0])
        columns = dict(zip(_NUMBERS if interval else _NUMBERS[:1], found, strict=False))
        return pl.DataFrame(rows.kept.to_dict() | columns).with_columns(
            pl.col(list(columns)).fill_nan(None)
        )

    def _interval(self, estimates: Array, errors: tuple[Array, Any] | None) -> Sequence[Array]:
        if errors is None:
            raise SpecificationError(
                "This model has no standard errors. A `learner` gives none; `om` and `ipw` with "
                "learned nuisance models need `bootstrap=`."
            )
        is_linear = isinstance(self._surface, Linear) and self._surface.family == "gaussian"
        is_share = not (self.is_effect or is_linear) and (
            self.contents.is_binary or isinstance(self._surface, Linear)
        )
        return errors[0], *ends(estimates, errors[0] * errors[1], "logit" if is_share else "linear")

    def risk_table(self, grid: Mapping[str, Any] | None = None, /, **values: Any) -> Result:
        """Predictions at every combination of some values of the predictors.

        A predictor that is left out takes each of its levels, or round numbers across its range.
        """
        names, points = grid_of(
            self._encoding,
            {**grid, **values} if isinstance(grid, Mapping) else values if grid is None else grid,
            MOST_TABLE_ROWS,
        )
        has_errors = self.contents.labels["se_method"] is not None
        found = self.predict(points or {"one": [1]}, interval=has_errors, keep=[])
        records = [
            self.contents.labels
            | numbers
            | {name: own[at] for name, own in zip(names, points.values(), strict=True)}
            for at, numbers in enumerate(found.iter_rows(named=True))
        ]
        return self._result(records, names)

    def to_sql(self, dialect: str = "duckdb") -> str:
        """An expression for the prediction. It is NULL wherever `predict` would refuse the row."""
        require_choice("dialect", dialect, DIALECTS)
        if isinstance(self._surface, BlackBox | Grid):
            remedy = "its `risk_table`" if isinstance(self._surface, Grid) else "its `learner`"
            raise SpecificationError(
                f"Only regressions and cell models can be written as SQL. Deploy {remedy}."
            )
        rows = Written(self._encoding, dialect)
        is_known = both(rows.all_seen, *(met for met, _ in self._surface.requirements(rows)))
        (value,) = self._surface.inputs(rows)
        return expression(combine("CASE WHEN known THEN x END", known=is_known, x=value), dialect)

    @property
    def can_save(self) -> bool:
        return not isinstance(self._surface, BlackBox)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON, which `cfsql.load_model` reads."""
        if not self.can_save:
            raise SpecificationError(
                "A scikit-learn model cannot be saved as JSON. Take its `learner`, and store that "
                "as you do other scikit-learn objects."
            )
        write_whole(path, storage.as_json(self.contents))

    def heading(self) -> str:
        own, labels = self.contents, self.contents.labels
        arm = f" under `{own.treatment}` = {labels['under']}" if labels["under"] else ""
        arm += f" versus {labels['versus']}" * self.is_effect
        terms = listing(term.text for term in self._encoding.terms) or "no predictors"
        by = f" by {labels['horizon']:g}" if "horizon" in labels else ""
        return f"cfsql model of `{own.outcome}`{by}{arm}, on {terms}"

    def __repr__(self) -> str:
        table = [repr(self.coefficients)] if self.contents.coefficients else self.notes
        return "\n".join([self.heading(), *table])

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.notes)
        table = self.coefficients._repr_html_() if self.contents.coefficients else notes
        return f"<div><p>{escape(self.heading())}</p>{table}</div>"


def load_model(path: str | os.PathLike[str]) -> Model:
    """A model that `Model.save` wrote."""
    return Model(storage.load(path))
