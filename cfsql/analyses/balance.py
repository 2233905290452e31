"""`balance`: the covariates by sample and arm, and their differences before and after weighting."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from cfsql.analyses.diagnostics import Diagnostic
from cfsql.analyses.options import Choices
from cfsql.analyses.specification import Specification
from cfsql.builder.compose import only
from cfsql.builder.nodes import Array, Node
from cfsql.data.arms import Arm
from cfsql.data.terms import parse_terms
from cfsql.display import Shown
from cfsql.errors import SpecificationError, listing
from cfsql.inference.intervals import p_value
from cfsql.inference.summaries import Summary, described, summarise
from cfsql.results import Result

# The usual bound on a standardized difference.
IMBALANCED = 0.1
TARGET = "population"


class Side(NamedTuple):
    """Some people, as they are ("naive") or weighted to the target ("ipw")."""

    sample: str
    arm: Arm
    estimator: str


class Balance(Result):
    """What `balance` gives."""

    def _wide(self, rows: pl.DataFrame, column: pl.Expr, cell: pl.Expr) -> pl.DataFrame:
        index = [*self.by[1:], "term"]
        rows = rows.with_columns(column.alias(" column"), cell.alias(" cell"))
        return rows.pivot(" column", index=index, values=" cell")

    def table(self) -> pl.DataFrame:
        """Table 1, as text: each number's mean (SD), and each level's share."""
        rows = self._marked.filter(estimator="naive")
        keys = [*self.by, "under", "term"]
        spreads = rows.filter(metric="sd").select(*keys, pl.col("estimate").alias(" sd"))
        means = rows.filter(metric="mean").join(
            spreads, keys, "left", nulls_equal=True, maintain_order="left"
        )
        shares = self.shares
        cells = [
            mark or _described(mean, sd, term in shares)
            for mean, sd, term, mark in means["estimate", " sd", "term", " mark"].rows()
        ]
        sizes = means.unique(keys[:-1], keep="first", maintain_order=True)
        counts = [mark if n is None else f"{n:,}" for n, mark in sizes["n", " mark"].rows()]
        sizes = sizes.with_columns(pl.lit("n").alias("term"), pl.Series(" text", counts, pl.String))
        every = pl.concat([sizes, means.with_columns(pl.Series(" text", cells, pl.String))])
        order = pl.col("term").cum_count().over(self.by[1:] or pl.lit(1))
        every = every.sort(*self.by[1:], order) if self.by[1:] else every
        return self._wide(every, _names("sample", "under"), pl.col(" text"))

    @property
    def _marked(self) -> pl.DataFrame:
        return self._table.with_columns(self.marks.alias(" mark"))

    @property
    def shares(self) -> set[str]:
        """The terms with no standard deviation, which are levels or conditions."""
        return set(self._table["term"]) - set(self._table.filter(metric="sd")["term"])

    def _layout(self) -> tuple[list[Shown], list[str]]:
        tables = [("Mean (SD), or share", self.table())]
        for metric, heading in [
            ("smd", "Standardized differences"),
            ("variance_ratio", "Variance ratios"),
        ]:
            rows = self._marked.filter(metric=metric)
            cells = [
                (mark and "masked") or "" if v is None else f"{v:z.2f}".rjust(5)
                for v, mark in rows["estimate", " mark"].rows()
            ]
            rows = rows.with_columns(pl.Series(" text", cells, pl.String))
            if rows.height:
                keys = [*self.by, "under", "versus", "term"]
                rows = rows.group_by(keys, maintain_order=True).agg(
                    pl.col(" text").str.join(" -> ")
                )
                column = pl.concat_str(_names("sample", "under"), pl.lit(" vs "), "versus")
                wide = self._wide(rows, column, pl.col(" text"))
                tables.append((f"{heading}, before -> after weighting", wide))
        return [Shown(h, t, t.columns[len(self.by) :]) for h, t in tables], self._below()


def _names(*columns: str) -> pl.Expr:
    return pl.concat_str(*columns, separator=" ", ignore_nulls=True)


def _described(mean: float | None, sd: float | None, is_share: bool) -> str | None:
    if mean is None or is_share:
        return None if mean is None else f"{mean:.1%}"
    decimals = int(np.clip(2 - np.floor(np.log10(sd or abs(mean) or 1)), 0, 9))
    return f"{mean:z,.{decimals}f}" + ("" if sd is None else f" ({sd:,.{decimals}f})")


class _Table(Diagnostic):
    def sides(self) -> dict[Side, tuple[Node, Any]]:
        """Each one's weights, and its people in each group."""
        question, found = self.question, {}
        cohort, setting, weighting = question.cohort, question.setting, question.weighting
        treatment, names = cohort.stack.treatment, []

        def add(side: Side, samples: Sequence[int], weight: Node | None = None) -> None:
            own = only(cohort.having(samples, side.arm), weighting.fitter.c)
            found[side] = (weight or own, cohort.people(samples, side.arm))
            if not weight and cohort.having(samples, side.arm) is weighting.target.where:
                names.append(side)

        for sample in sorted(setting.samples, key=lambda own: own not in setting.sources):
            arms = [
                arm for arm in cohort.arms(sample) if treatment and arm < treatment.missing_code
            ]
            for arm in [None, *arms * (len(arms) > 1)]:
                add(Side(cohort.stack.label(sample), arm, "naive"), [sample])
        self.is_moved = not set(setting.sources) & set(setting.targets)
        self.compared = list(dict.fromkeys([None] * self.is_moved + list(question.levels)))
        for arm in self.compared:
            add(Side(self.source_name, arm, "naive"), setting.sources)
            add(Side(self.source_name, arm, "ipw"), setting.sources, question.standing.r(arm))
        self.target = names[0] if names else Side(TARGET, None, "naive")
        found[self.target] = (weighting.t, cohort.people(setting.targets, weighting.target_arm))
        return found

    def fill(self, terms: Any) -> None:
        question, basis = self.question, self.question.weighting.fitter.basis
        columns, sides = described(basis, terms), self.sides()
        self.names = [column.name for column in columns]
        self.people = {side: people for side, (_, people) in sides.items()}
        found = summarise(basis, columns, [weight for weight, _ in sides.values()])
        self.summaries = dict(zip(sides, found, strict=True))
        self.is_number = ~np.all([_is_binary(own) for own in found], axis=(0, 1))
        for side, own in self.summaries.items():
            self.add_all("mean", side, own.mean)
            self.add_all("sd", side, np.sqrt(own.variance), numbers_only=True)
        target, arms = self.summaries[self.target], [a for a in question.levels if a is not None]
        for arm in self.compared:
            if question.standing.r(arm) is not question.weighting.t:
                # Where the target has no variance, as published means have none, take the source's.
                spread = self.summaries[Side(self.source_name, arm, "naive")].variance
                scale = np.where((target.variance > 0) & (target.ess > 1), target.variance, spread)
                self.compare(arm, None, scale, is_tested=self.is_moved)
        for arm in arms[1:]:
            first, own = (
                self.summaries[Side(self.source_name, a, "naive")] for a in (arms[0], arm)
            )
            self.compare(arm, arms[0], own.against("pooled", first), is_tested=True)
        # Warnings are of the arms' weights, and not the whole source's.
        question.standing.weights = {
            arm: own for arm, own in question.standing.weights.items() if arm in question.levels
        }

    def compare(self, arm: Arm, other: Arm, scale: Array, is_tested: bool) -> None:
        """With the target, or with another arm. Plain tests do not hold in clusters."""
        question, design = self.question, self.question.cohort.design
        is_tested &= not any(design.has("cluster", sample) for sample in design.samples)
        versus = "target" if other is None else question.arm_text(other)
        for estimator in ("naive", "ipw"):
            side = Side(self.source_name, arm, estimator)
            own = self.summaries[side]
            baseline = self.summaries[self.target if other is None else side._replace(arm=other)]
            tests = None
            if is_tested and estimator == "naive":
                tests = (own.mean - baseline.mean, own.against("std_error", baseline))
            is_apart = ~(scale > 0) & (np.abs(own.mean - baseline.mean) > 1e-9 * np.abs(own.mean))
            if names := [self.names[at] for at in np.flatnonzero(is_apart.any(axis=0))]:
                question.notes.add(
                    f"The means of {listing(names, 5)} differ, with no spread to standardize by."
                )
            self.add_all("smd", side, own.against("smd", baseline, scale), versus, tests)
            self.add_all(
                "variance_ratio",
                side,
                own.against("variance_ratio", baseline),
                versus,
                numbers_only=True,
            )

    def add_all(
        self,
        metric: str,
        side: Side,
        values: Array,
        versus: str | None = None,
        tests: tuple[Array, Array] | None = None,
        numbers_only: bool = False,
    ) -> None:
        shown = np.flatnonzero(self.is_number | (not numbers_only))
        for group, at in product(self.question.groups, shown):
            self.add(
                metric,
                side.arm,
                group,
                values[group, at],
                estimator=side.estimator,
                sample=side.sample,
                versus=versus,
                term=self.names[at],
                n=self.people[side][group],
                ess=self.summaries[side].ess[group, 0],
                p_value=tests and p_value(tests[0][group, at], tests[1][group, at], np.inf),
            )


def _is_binary(own: Summary) -> Array:
    """Only a variable of 0s and 1s has this variance, or has none and a mean of 0 or 1."""
    with np.errstate(all="ignore"):
        expected = own.mean * (1 - own.mean) * own.ess / (own.ess - 1)
    return np.isclose(own.variance, expected, rtol=1e-9, atol=1e-12) | ~np.isfinite(expected)  # type: ignore[no-any-return]


def balance(
    specification: Specification, under: object, terms: object, choices: Choices
) -> Balance:
    stack = specification.stack
    models = [specification.selection_model, *specification.treatment_models.values()]
    shown = dict.fromkeys([*specification.covariates, *(term for m in models for term in m.terms)])
    shared = [t for t in shown if all(one.has(p.text) for p in t.parts for one in stack.inputs)]
    wanted = shared if terms is None else parse_terms(terms, stack.catalog.names, "terms")
    if not wanted:
        raise SpecificationError("`balance` needs `terms`, or a study with `covariates`.")
    table = _Table(specification, under, choices, wanted)
    table.fill(wanted)
    after = [r for r in table.records if (r["metric"], r["estimator"]) == ("smd", "ipw")]
    large = sorted(
        (r for r in after if abs(r.get("estimate", 0)) > IMBALANCED),
        key=lambda r: -abs(r["estimate"]),
    )
    if large:
        table.question.notes.add(
            f"After weighting, the standardized difference is over {IMBALANCED} for "
            f"{listing(dict.fromkeys(r['term'] for r in large), 5)}, and reaches "
            f"{abs(large[0]['estimate']):.2f}. Add terms to the models of the weights, or "
            "see `overlap`."
        )
    return table.result(Balance, "love")
