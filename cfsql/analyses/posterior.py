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
from cfsql.builder.nodes import Array, Node
from cfsql.builder.slopes import compute
from cfsql.errors import count
from cfsql.inference.estimates import Estimand
from cfsql.inference.masses import Masses, mean_of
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
        labels = self._table.select(n for n in self._table.columns if n in LABELS or n in self._by)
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


def split_r_hat(values: Array, chains: int) -> float:
    length = len(values) // chains // 2
    halves = (
        values[: len(values) // chains * chains]
        .reshape(chains, -1)[:, : 2 * length]
        .reshape(-1, length)
    )
    within = halves.var(axis=1, ddof=1).mean()
    return (
        float(np.sqrt(1 - 1 / length + halves.mean(axis=1).var(ddof=1) / within))
        if within > 0
        else 1.0
    )


class PosteriorAnswer(Answer):
    def __init__(self, question: Question, lines_of: Callable[[MassesOf], list[Line]]) -> None:
        """`lines_of` gives the lines, from a function like `Question.masses`."""
        self._draws = Draws(question)
        self._copies = [lines_of(partial(self._draws.masses, column=at)) for at in range(COLUMNS)]
        # For each estimand that has draws: the mean design variance, and the number of chains.
        self.design_variances: dict[Estimand, Array] = {}
        self._rules: dict[Estimand, str] = {}
        self._chains = 1
        others = [line.estimand for lines in self._copies[1:] for line in lines]
        super().__init__(question, self._copies[0], others)

    def _rule(self, line: Line) -> tuple[str, bool]:
        rule = self._rules.get(line.estimand, "sandwich")
        return rule, rule == "percentile"

    def _resample(self, others: Sequence[Estimand]) -> dict[Estimand, Array]:
        question, found = self.question, {}
        lines = {
            at: line for at, line in enumerate(self.lines) if self._draws.is_drawn(line.masses[0])
        }
        copies = dict.fromkeys(own[at].estimand for own in self._copies for at in lines)
        estimates = self.estimation.estimates(list(copies), question.freedom)
        arms = {mean_of(masses): self._draws.of(masses) for masses in self._masses}
        fixed = {
            node: question.cohort.rows.value(node)[None]
            for node, own in arms.items()
            if own is None
        }
        drawn = {node: own for node, own in arms.items() if own is not None}
        self._chains = max((own.chains for own in drawn.values()), default=1)
        for at, line in lines.items():
            # The draws of one arm's mean lack the spread of the outcomes that were seen.
            usual = (
                "percentile" if line.masses[0].estimator == "we2" and line.masses[1:] else "rubin"
            )
            self._rules[line.estimand] = rule = question.choices.interval or usual
            errors = np.full((COLUMNS, len(question.cohort.groups.parts)), np.nan)
            for copy, group in product(range(COLUMNS), question.groups):
                errors[copy, group] = estimates[self._copies[copy][at].estimand, group].error
            self.design_variances[line.estimand] = (errors**2).mean(axis=0)
            found[line.estimand] = self._combine(line.estimand, rule, fixed, drawn)
        self._note_chains(drawn)
        return found

    def _combine(
        self, estimand: Estimand, rule: str, fixed: dict[Node, Array], drawn: dict[Node, Drawn]
    ) -> Array:
        """Sets the estimate and its error, and gives the draws. A ratio is of the arms' means."""
        value = compute(
            estimand.node,
            fixed | {n: own.plain.mean(axis=0, keepdims=True) for n, own in drawn.items()},
        )[0]
        plain = compute(estimand.node, fixed | {n: own.plain for n, own in drawn.items()})
        predictive = compute(estimand.node, fixed | {n: own.predictive for n, own in drawn.items()})
        draws = plain if rule == "rubin" else predictive
        between = draws.var(axis=0, ddof=1) if len(draws) > 1 else 0 * value
        within = self.design_variances[estimand] + (draws - plain).var(axis=0)
        # With nothing imputed, there are no draws to take percentiles of.
        if rule == "percentile" and len(draws) == 1:
            self._rules[estimand] = rule = "rubin"
        variance = between if rule == "percentile" else within + (1 + 1 / len(draws)) * between
        for group in self.question.groups:
            old = self._estimates[estimand, group]
            own = value[group] if np.isfinite(value[group]) and not np.isnan(old.value) else np.nan
            freedom = (
                old.degrees_of_freedom * max((variance[group] / within[group]) ** 2, 1)
                if within[group] > 0
                else np.inf
            )
            self._estimates[estimand, group] = old._replace(
                value=own, error=variance[group] ** 0.5 + 0 * own, degrees_of_freedom=freedom
            )
        return draws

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
