"""`overlap`: the scores, the weights, and the part of the target that the source does not reach."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import polars as pl

from cfsql.analyses import cautions, common_support
from cfsql.analyses.diagnostics import Diagnostic
from cfsql.analyses.options import Choices
from cfsql.analyses.specification import Specification
from cfsql.builder.compose import apply, combine, number, only
from cfsql.builder.nodes import Array, Node, Total
from cfsql.builder.relations import relation
from cfsql.data.arms import Arm
from cfsql.data.values import check_probability, log_odds
from cfsql.display import Shown
from cfsql.engines.quantiles import quantiles
from cfsql.engines.rows import SUM
from cfsql.errors import count
from cfsql.inference.reach import Gap
from cfsql.inference.weights import Chance
from cfsql.results import Result

QUANTILES = {"min": 0, "p05": 0.05, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95, "max": 1}
_BINS = 30
_MOST_TERMS, _MOST_NAMED = 20, 4
# A gap is worth a warning above this share of the target, and above what so many of the arm's own
# people would be: the extremes of a sample fall short of the population's by a few.
_NOTABLE_SHARE, _BY_CHANCE = 0.01, 7
# One person with this share of an arm's weight is worth a warning, if that is ten times their due.
_HEAVY_SHARE = 0.05


class Overlap(Result):
    """What `overlap` gives."""

    def _layout(self) -> tuple[list[Shown], list[str]]:
        table, by = self._table.with_columns(self.marks.alias(" mark")), self.by[1:]
        term = pl.col("term") if "term" in table.columns else pl.lit(None)
        first = pl.col("bin") == 1 if "bin" in table.columns else pl.lit(False)
        of_arms = pl.col("metric").is_in(["ess", "weight_sum", "beyond_support"]) & term.is_null()
        sections = {
            "Weights": (
                of_arms | (pl.col("metric").str.starts_with("weight") & first),
                ["under", "n"],
            ),
            "Scores": (pl.col("metric").is_in(list(QUANTILES)), ["term", "sample", "under"]),
            "Target beyond the source": (
                (pl.col("metric") == "beyond_support") & term.is_not_null(),
                ["under", "term", "n"],
            ),
        }
        shown = []
        for heading, (wanted, index) in sections.items():
            if (rows := table.filter(wanted)).height:
                cells = [
                    mark if v is None else f"{v:,.0f}" if v >= 1000 else f"{v:.3g}"
                    for v, mark in rows["estimate", " mark"].rows()
                ]
                rows = rows.with_columns(estimate=pl.Series(cells, dtype=pl.String))
                if heading == "Weights":
                    rows = rows.with_columns(pl.col("n").first().over(*by, "under"))
                rows = rows.with_columns(
                    n=pl.Series([n and f"{n:,}" for n in rows["n"]], dtype=pl.String, strict=False)
                )
                wide = rows.pivot("metric", index=[*by, *index], values="estimate")
                shown.append(
                    Shown(
                        heading,
                        wide,
                        [n for n in wide.columns if n == "n" or n not in (*by, *index)],
                    )
                )
        return shown, self._below()


class _Survey(Diagnostic):
    needs_rows = True

    def _totals(self, summands: Sequence[Node]) -> list[Array]:
        cohort = self.question.cohort
        totals = [Total(summand, cohort.groups) for summand in summands]
        cohort.rows.settle(totals)
        return [cohort.rows.totals[total] for total in totals]

    def weights(self, arm: Arm) -> None:
        """As they are before normalising, so that each is the number of people it stands for."""
        question, cohort = self.question, self.question.cohort
        question.standing.r(arm)
        source, r = question.weighting.source(arm), question.standing.weights[arm].trimmed
        target, _, total, _, ess = map(cohort.rows.value, cautions.weight_sums(question)[arm])
        people = cohort.people(question.setting.sources, arm)
        columns = {f"grp_{at}": code for at, code in enumerate(cohort.groups.codes)}
        each = cohort.rows.select(
            columns | {"weight": combine("r / f", r=r, f=cohort.design.f)}, source.where
        )
        query = relation(
            "diagnostics/largest",
            cohort.stack.engine.dialect,
            {"weights": each},
            {"grp": len(columns)},
        )
        largest = sorted(cohort.stack.engine.query(query))
        for group in question.groups:
            labels = {
                "estimator": "ipw",
                "sample": self.source_name,
                "n": people[group],
                "ess": ess[group],
            }
            self.add("ess", arm, group, ess[group], **labels)
            self.add("weight_sum", arm, group, total[group] / target[group], **labels)
            for *part, place, weight in largest:
                if tuple(part) == cohort.groups.parts[group] and total[group]:
                    share = weight / total[group]
                    self.add("weight", arm, group, weight, bin=place, **labels)
                    self.add("weight_share", arm, group, share, bin=place, **labels)
                    if place == 1 and share > max(_HEAVY_SHARE, 10 / people[group]):
                        question.notes.warn(
                            f"One of the {people[group]:,} {source.plural}"
                            f"{cautions.in_groups(question, [group])} carries {share:.0%} of their "
                            "weight, so its outcome alone moves the estimate. Restrict the "
                            "samples to people who are alike, or cap the weights with `trim=`."
                        )

    def scores(self, chance: Chance) -> None:
        """Bins are even on the log-odds scale, where a small trial's scores spread out."""
        question, cohort = self.question, self.question.cohort
        f, c = cohort.design.f, question.weighting.fitter.c
        rows = common_support.any_of([where for *_, where in chance.sides])
        found = check_probability(cohort, chance.node, rows, chance.name, "a probability")
        link = log_odds(chance.node, found)
        ((low, high),) = cohort.rows.aggregate([("MIN({})", link), ("MAX({})", link)], where=rows)
        width = (high - low) / _BINS * (1 + 1e-9) if high - low > 1e-6 else 0.1
        low -= 0 if high - low > 1e-6 else width / 2
        place = apply("diagnostics/histogram", "bin", x=link, low=number(low), width=number(width))
        for sample, arm, where in chance.sides:
            points = quantiles(
                cohort.rows, chance.node, list(QUANTILES.values()), f, where, cohort.groups
            )
            counts = sorted(
                cohort.rows.aggregate([(SUM, c), (SUM, f)], [*cohort.groups.codes, place], where)
            )
            for group in question.groups:
                own = [row[-3:] for row in counts if row[:-3] == cohort.groups.parts[group]]
                labels = {
                    "term": chance.name,
                    "sample": sample,
                    "n": round(sum(row[2] for row in own)),
                }
                for name, point in zip(QUANTILES if own else (), points[group], strict=False):
                    self.add(name, arm, group, point, **labels)
                shares = {round(at): weight / sum(row[1] for row in own) for at, weight, _ in own}
                for at in range(max(shares, default=-1) + 1):
                    edge = float(1 / (1 + np.exp(-low - (at + 1) * width)))
                    self.add(
                        "histogram",
                        arm,
                        group,
                        shares.get(at, 0.0),
                        bin=at + 1,
                        threshold=edge,
                        **labels,
                    )

    def support(self, found: dict[Arm, list[Gap]]) -> None:
        question, f = self.question, self.question.cohort.design.f
        t, target = question.weighting.t, question.weighting.target
        (whole,) = self._totals([t])
        for arm, gaps in found.items():
            gaps = sorted(gaps, key=lambda gap: -gap.people)[:_MOST_TERMS]
            places = [
                common_support.any_of([gap.where for gap in found[arm]]),
                *(g.where for g in gaps),
            ]
            sums = self._totals(
                [only(w, own) for w in places for own in (t, only(target.where, f))]
            )
            for (at, term), group in product(
                enumerate([None, *(g.term for g in gaps)]), question.groups
            ):
                if at == 0 or sums[2 * at + 1][group]:
                    share, people = (
                        sums[2 * at][group] / whole[group],
                        round(sums[2 * at + 1][group]),
                    )
                    self.add(
                        "beyond_support", arm, group, share, sample="target", term=term, n=people
                    )
        self._warn(found)
        inside = common_support.inside_of(found)
        change = common_support.change(question, inside)
        differences = change.differences
        for group in question.groups:
            self.add("common_support", None, group, change.kept[group], sample="target")
            for at, name in enumerate(change.names if change.kept[group] < 1 else ()):
                self.add(
                    "mean", None, group, change.whole.mean[group, at], sample="target", term=name
                )
                labels = {"sample": "common support", "term": name}
                self.add("mean", None, group, change.part.mean[group, at], **labels)
                self.add("smd", None, group, differences[group, at], versus="target", **labels)

    def _warn(self, found: dict[Arm, list[Gap]]) -> None:
        """Of every empty level, of a few empty combinations, and of whatever is large."""
        question, weighting = self.question, self.question.weighting
        everyone = question.cohort.people(question.setting.targets, weighting.target_arm).total()
        each: dict[Arm, list[Gap]] = {arm: list(gaps) for arm, gaps in found.items()}
        if len(found) > 1 and len(found) == len(
            {a for s in question.setting.sources for a in question.cohort.arms(s)}
        ):
            first, *others = found.values()
            shared = [g for g in first if g.kind != "score" and all(g in own for own in others)]
            each = {None: shared} | {
                a: [g for g in own if g not in shared] for a, own in found.items()
            }
        for arm, gaps in each.items():
            size = question.cohort.people(question.setting.sources, arm).total()
            notable = everyone * max(_NOTABLE_SHARE, _BY_CHANCE / size)
            are_few = sum(gap.kind == "combination" for gap in gaps) <= _MOST_NAMED
            named = [
                gap
                for gap in sorted(gaps, key=lambda gap: -gap.people)
                if gap.people > notable
                or gap.kind == "level"
                or (gap.kind == "combination" and are_few)
            ]
            if named:
                places = [
                    f"{g.people:,.0f} ({g.people / everyone:.1%}) {g.words}"
                    for g in named[:_MOST_NAMED]
                ]
                more = f"; and {count(len(named) - _MOST_NAMED, 'more gap')}" * (
                    len(named) > _MOST_NAMED
                )
                question.notes.warn(
                    f"No {weighting.source(arm).noun} is like these {weighting.target.plural}: "
                    f"{'; '.join(places)}{more}. An estimate for them rests on the models alone. "
                    "Merge levels, restrict the target with `where=`, or pass "
                    "`common_support=True`."
                )


def overlap(specification: Specification, under: object, choices: Choices) -> Overlap:
    survey = _Survey(specification, under, choices, specification.covariates)
    question = survey.question
    for arm in question.levels:
        survey.weights(arm)
    for chance in question.weighting.chances():
        survey.scores(chance)
    survey.support(common_support.gaps(question))
    return survey.result(Overlap, "overlap")
