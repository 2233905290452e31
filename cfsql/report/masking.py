"""Hides small counts, and the numbers beside them from which they would follow."""

import re
from collections.abc import Sequence
from copy import copy
from typing import TypeVar

import polars as pl

from cfsql.analyses.balance import Balance
from cfsql.analyses.overlap import Overlap
from cfsql.results import NUMBERS, Result

Kind = TypeVar("Kind", bound=Result)

MIN_COUNT = 5
# What stands for a number that is not small itself, and would give a small one away.
HIDDEN = "masked"

_COUNT = r"(?<![\w.,=<>-])(?<![=<>] )(?<!visit )(\d[\d,]*)"
_OF_RISKS = ["mean", "difference", "ratio", "odds_ratio"]
# A group that a warning names, as in saying that nobody in it had the event.
_GROUP = re.compile(r"^(An estimate of .*?) where .*?(?=, where its|, as |: it has)")
_QUOTED = re.compile(r"(`[^`]*`|(?<!\w)'[^']*'(?!\w))")
_PART = re.compile(rf"{_COUNT}( of (?:the )?)(\d[\d,]*\d|\d)(?! comparisons| replicates)")
_COUNTED = re.compile(
    rf"{_COUNT}( \([\d.]+%\)|(?= (?:[a-z]+ ){{0,4}}(?:rows?|people|person|events?|in all)\b))"
)


class Mask:
    """Counts from 1 up to `least`, which is itself shown."""

    def __init__(self, least: int) -> None:
        self.least, self.small = least, f"<{least}"

    def hides(self, count: float | None) -> bool:
        return count is not None and 0 < count < self.least

    def count(self, count: int) -> str:
        return self.small if self.hides(count) else f"{count:,}"

    def about(self, count: int) -> str:
        """Too roughly for a small difference to follow."""
        step = 2 * self.least
        return self.small if self.hides(count) else f"about {max(round(count / step), 1) * step:,}"

    def text(self, text: str) -> str:
        """The counts of people in a note. Names and levels are left as they are."""

        def part(found: re.Match[str]) -> str:
            some, whole = (int(found[at].replace(",", "")) for at in (1, 3))
            tells = self.hides(some) or self.hides(whole - some)
            return (
                f"{self.count(some)}{found[2]}{self.about(whole) if tells else self.count(whole)}"
            )

        def counted(found: re.Match[str]) -> str:
            return self.small if self.hides(int(found[1].replace(",", ""))) else found[0]

        pieces = _QUOTED.split(text)
        pieces[::2] = [_COUNTED.sub(counted, _PART.sub(part, own)) for own in pieces[::2]]
        return "".join(pieces)

    def _is_small(self, count: pl.Expr) -> pl.Expr:
        return ((count > 1e-6) & (count < self.least - 1e-6)).fill_null(False)

    def _is_rare(self, share: pl.Expr, size: pl.Expr) -> pl.Expr:
        """Whether a share of some people, or the rest of them, is a small count."""
        return self._is_small(share * size) | self._is_small((1 - share) * size)

    def result(self, result: Kind, is_binary: bool) -> Kind:
        """A copy with NULL for each hidden number, and what to show in its place."""
        table, masked = result.to_polars(), copy(result)
        if self.least <= 1:
            return masked
        is_few = self._is_small(pl.col("n"))
        small, hidden = is_few, pl.lit(False)
        if isinstance(result, Balance):
            small, hidden = self._of_balance(result)
        elif isinstance(result, Overlap):
            table = table.filter(~pl.col("metric").is_in(["min", "max"]))  # each is one person's
            if "term" in table.columns:  # a gap with so few people in it would describe them
                table = table.filter(
                    ~(
                        is_few
                        & (pl.col("metric") == "beyond_support")
                        & pl.col("term").is_not_null()
                    )
                )
            in_bin = (pl.col("metric") == "histogram") & self._is_small(
                pl.col("estimate") * pl.col("n")
            )
            table = table.with_columns(estimate=pl.when(in_bin).then(0.0).otherwise("estimate"))
            is_beyond = is_few & (pl.col("metric") == "beyond_support")
            hidden = pl.col("metric").is_in(["common_support", "mean", "smd"]) & is_beyond.any()
        else:
            small = is_few | self._is_small(pl.col("ess"))
            if is_binary:  # a risk, times the people that it is of, is about a count of events
                bins = pl.col("bin").max() if "bin" in table.columns else pl.lit(1)
                is_told = (pl.col("metric") == "mean") & self._is_rare(
                    pl.col("estimate"), pl.col("ess")
                )
                others = [
                    name for name in ("estimator", "horizon", *result.by) if name in table.columns
                ]
                hidden = is_told.any().over(others) & pl.col("metric").is_in(_OF_RISKS)
                hidden |= (pl.col("metric") == "observed") & self._is_rare(
                    pl.col("estimate"), pl.col("ess") / bins
                )
            # The other groups' sizes would give a small one's away.
            is_few = small.any() if result.by else is_few
        marks = pl.when(small).then(pl.lit(self.small)).when(hidden).then(pl.lit(HIDDEN))
        masked.marks = table.select(marks.alias("mark")).to_series()
        shown = [name for name in (*NUMBERS, "p_value", "verdict") if name in table.columns]
        lost = [
            pl.when(masked.marks.is_null()).then(name).alias(name) for name in shown if name != "n"
        ]
        sizes = [
            pl.when(~table.with_columns(is_few.alias(" few"))[" few"]).then(pl.col("n", "ess"))
        ]
        masked.replace_table(table.with_columns(lost).with_columns(sizes))
        masked.notes, masked.warnings = (
            [
                self.text(_GROUP.sub(r"\1 in some group", text) if masked.marks.count() else text)
                for text in own
            ]
            for own in (result.notes, result.warnings)
        )
        return masked

    def _of_balance(self, result: Balance) -> tuple[pl.Expr, pl.Expr]:
        """A rare level's whole row is hidden, and so is one more of its factor's."""
        table, by = result.to_polars(), result.by[1:]
        is_plain = pl.col("estimator") == "naive"
        is_share = (
            is_plain & (pl.col("metric") == "mean") & pl.col("term").is_in(list(result.shares))
        )
        is_rare = is_share & self._is_rare(pl.col("estimate"), pl.col("n"))
        terms = table.group_by(*by, "term", maintain_order=True).agg(
            is_rare.any().alias(" rare"), pl.col("estimate").filter(is_share).mean().alias(" share")
        )
        factor = pl.col("term").str.replace(r" (= .*|IS NULL)$", "")
        is_alone = pl.col(" rare").sum().over(*by, factor) == 1
        is_next = pl.when(~pl.col(" rare")).then(" share").rank("ordinal").over(*by, factor) == 1
        terms = terms.with_columns((pl.col(" rare") | (is_alone & is_next)).alias(" rare"))
        rows = table.join(terms, [*by, "term"], "left", nulls_equal=True, maintain_order="left")
        is_few = self._is_small(pl.col("n"))
        has_few = is_few.any().over(*by, "sample") & pl.col("under").is_null()
        is_told = pl.lit(rows[" rare"].fill_null(False)) & (is_plain | (pl.col("metric") != "smd"))
        is_least = is_share & self._is_small(pl.col("estimate") * pl.col("n"))
        return is_few | is_least, is_told | has_few

    def flow(self, steps: Sequence[tuple[str, int | None, int]]) -> list[tuple[str, str, str]]:
        """One sample's steps, each with the rows that it removes and those that remain."""
        is_arm = [" = " in step for step, _, _ in steps]
        last = max((at for at, (_, lost, _) in enumerate(steps) if self.hides(lost)), default=0)
        has_small_arm = any(
            self.hides(rows) for (*_, rows), own in zip(steps, is_arm, strict=True) if own
        )
        return [
            (
                step,
                "" if lost is None else self.count(lost),
                (self.about if at < last or (is_arm[at] and has_small_arm) else self.count)(rows),
            )
            for at, (step, lost, rows) in enumerate(steps)
        ]
