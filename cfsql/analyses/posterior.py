"""Turns posterior draws of some estimates into their intervals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from cfsql.analyses import cautions
from cfsql.analyses.answer import Answer, Line
from cfsql.analyses.drawn import COLUMNS, Drawn, Draws
from cfsql.analyses.question import Question
from cfsql.builder.compose import combine
from cfsql.builder.nodes import EVERYONE, Array, Node, Total
from cfsql.builder.slopes import compute
from cfsql.errors import SpecificationError, count
from cfsql.inference.estimates import Estimand
from cfsql.inference.masses import Masses, mean_of
from cfsql.inference.pooling import pool, split_r_hat
from cfsql.nuisance.models import BART
from cfsql.results import LABELS, Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MassesOf = Callable[..., Masses]
# Above this, the chains disagree.
MOST_R_HAT = 1.1


class Posterior(Result):
    """A result from posterior draws."""

    _draws: dict[int, tuple[Array, int]]

    @property
    def draws(self) -> pl.DataFrame:
        """Each estimate's labels, with `chain`, `draw` and `value`. It lacks design variance."""
        labels = self._table.select(n for n in self._table.columns if n in LABELS or n in self.by)
        frames = [
            labels[row].join(
                pl.DataFrame({"value": values}).select(
                    chain=pl.int_range(len(values)) * chains // len(values),
                    draw=pl.int_range(len(values)),
                    value="value",
                ),
                how="cross",
            )
            for row, (values, chains) in self._draws.items()
        ]
        return pl.concat(frames)

    def plot_draws(self) -> Figure:
        """The distribution of each estimate's draws."""
        from cfsql import plots

        return plots.draws(self.draws)


class PosteriorAnswer(Answer):
    def __init__(self, question: Question, lines_of: Callable[[MassesOf], list[Line]]) -> None:
        """`lines_of` gives the lines, from a function like `Question.masses`."""
        if clash := {"chain", "draw", "value"} & set(question.choices.by):
            raise SpecificationError(f"`by` cannot be `{min(clash)}` here. Write `({min(clash)})`.")
        self._draws = Draws(question)
        self._copies = [lines_of(partial(self._draws.masses, column=at)) for at in range(COLUMNS)]
        self._moving = lines_of(partial(self._draws.masses, moves=True))
        # For each estimand that has draws, the variance that they leave out.
        self.design_variances: dict[Estimand, Array] = {}
        self._rules: dict[Estimand, str] = {}
        self._chains = 1
        others = [line.estimand for lines in [*self._copies[1:], self._moving] for line in lines]
        super().__init__(question, self._copies[0], others)

    def _rule(self, line: Line) -> tuple[str, bool]:
        rule = self._rules.get(line.estimand, "sandwich")
        return rule, rule == "percentile"

    def _usual_rule(self, line: Line) -> str:
        """The talk's percentiles hold only in its case: an effect on independent treated rows."""
        design = self.question.cohort.design
        is_plain = not any(design.has("cluster", sample) for sample in design.samples)
        is_effect = line.masses[1:] and self.question.setting.population == "treated"
        return (
            "percentile"
            if line.masses[0].estimator == "we2" and is_effect and is_plain
            else "rubin"
        )

    def _resample(self, others: Sequence[Estimand]) -> dict[Estimand, Array]:
        question, found = self.question, {}
        lines = {
            at: line for at, line in enumerate(self.lines) if self._draws.is_drawn(line.masses[0])
        }
        versions = {at: [own[at].estimand for own in [*self._copies, self._moving]] for at in lines}
        wanted = dict.fromkeys(estimand for own in versions.values() for estimand in own)
        estimates = self.estimation.estimates(list(wanted), question.freedom)
        moved = self._moved([(own[0], own[-1]) for own in versions.values()])
        arms = {mean_of(masses): self._draws.of(masses) for masses in self._masses}
        fixed = {
            node: question.cohort.rows.value(node)[None]
            for node, own in arms.items()
            if own is None
        }
        drawn = {node: own for node, own in arms.items() if own is not None}
        self._chains = max((own.chains for own in drawn.values()), default=1)
        means = [
            fixed | {node: own.plain.mean(axis=0, keepdims=True) for node, own in drawn.items()},
            fixed | {node: own.plain for node, own in drawn.items()},
            fixed | {node: own.predictive for node, own in drawn.items()},
        ]
        for at, line in lines.items():
            estimand, rule = line.estimand, question.choices.interval or self._usual_rule(line)
            (value,), plain, predictive = (compute(estimand.node, own) for own in means)
            # With nothing imputed, there are no draws to take percentiles of.
            self._rules[estimand] = rule = "rubin" if len(plain) == 1 else rule
            found[estimand] = draws = plain if rule == "rubin" else predictive
            self.design_variances[estimand] = np.full(len(value), np.nan)
            for group in question.groups:
                each = [estimates[own, group] for own in versions[at]]
                pooled = pool(
                    value[group],
                    plain[:, group],
                    draws[:, group],
                    each,
                    moved.get((estimand, group), 0),
                    estimand.scale,
                )
                self.design_variances[estimand][group] = pooled.beside_draws
                error = pooled.of_draws if rule == "percentile" else pooled.total
                self._estimates[estimand, group] = each[-1]._replace(
                    value=pooled.value, error=error**0.5
                )
        self._note_chains(drawn)
        return found

    def _moved(
        self, pairs: Sequence[tuple[Estimand, Estimand]]
    ) -> dict[tuple[Estimand, int], float]:
        """The variance that the drawn models add, by a sandwich that takes rows as independent."""
        cohort, estimation, totals = self.question.cohort, self.estimation, {}
        for still, moving in (pair for pair in pairs if pair[0] != pair[1]):
            for group in self.question.groups:
                if not all(estimation.is_defined(own, group) for own in (still, moving)):
                    continue
                before, after = estimation.influence_values([(still, group), (moving, group)])
                gap = combine("a - b", a=after, b=before)
                squares = combine("z * z / f", z=gap, f=cohort.design.f)
                totals[still, group] = Total(squares, EVERYONE)
        cohort.rows.settle(list(totals.values()))
        return {key: cohort.rows.value(total).item() for key, total in totals.items()}

    def _note_chains(self, drawn: dict[Node, Drawn]) -> None:
        question, notes = self.question, self.question.notes
        if "percentile" in self._rules.values():
            notes.add(
                "A percentile interval is of the draws alone, and leaves out the design variance."
            )
        for masses in (
            masses for masses in self._masses if masses.estimator in ("wvd", "we1", "we2")
        ):
            people = question.cohort.people(question.setting.sources, question.weighting.target_arm)
            if any(
                self._sizes[masses][g] < max(cautions.LOW_ESS, cautions.LOW_ESS_SHARE * people[g])
                for g in question.groups
            ):
                notes.warn(
                    f"The effective sample size of `{masses.estimator}` is low, so its interval "
                    "may be too narrow. See `overlap`."
                )
        if not drawn:
            return
        size = max(len(own.plain) for own in drawn.values())
        if not isinstance(question.specification.outcome_model.given, BART):
            notes.add(f"The posterior has {size:,} independent draws.")
            return
        worst = max(
            split_r_hat(own.plain[:, g], own.chains)
            for own in drawn.values()
            for g in question.groups
        )
        text = (
            f"The posterior has {size:,} draws in {count(self._chains, 'chain')}, and the largest "
            f"split R-hat of a mean is {worst:.2f}."
        )
        if worst > MOST_R_HAT:
            notes.warn(f"{text} The chains have not converged. Raise `burn_in` and `draws`.")
        else:
            notes.add(text)

    def draws_of(self, line: Line) -> Array:
        return self._replicates[line.estimand]

    def posterior(self, picture: str = "forest", **arguments: Any) -> Posterior:
        result = self.result(picture, Posterior, **arguments)
        assert isinstance(result, Posterior)
        result._draws = {
            row: (self._replicates[line.estimand][:, group], self._chains)
            for row, (group, line) in enumerate(product(self.question.groups, self.lines))
            if line.estimand in self._replicates
        }
        return result
