"""What `check` finds in the rows that would be analysed: their values, ids and arms."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from cfsql.analyses.reading import Columns
from cfsql.analyses.specification import Specification
from cfsql.builder.compose import combine, only
from cfsql.builder.nodes import TRUE
from cfsql.data.arms import treated_arm
from cfsql.data.cohort import Cohort
from cfsql.data.values import check_outcome, check_probability
from cfsql.engines.rows import MAX, MIN, SUM
from cfsql.errors import Error, Problem, count
from cfsql.inference.reach import Reach, all_measures
from cfsql.inference.setting import Setting
from cfsql.nuisance.support import Group

# Fewer people than this in an arm, or fewer events, say little.
_FEW = 10
# So much of the target, beyond an arm's range of a number, is worth a warning.
_MUCH = 0.25


@contextmanager
def noting(
    problems: list[Problem], column: str | None = None, sample: str | None = None
) -> Iterator[None]:
    """An error within it becomes one of the problems."""
    try:
        yield
    except Error as error:
        problems.append(Problem(str(error), sample, column))


@dataclass
class Inspection:
    specification: Specification
    setting: Setting
    columns: Columns
    cohort: Cohort
    problems: list[Problem]
    is_binary: bool = False

    def check_values(self) -> None:
        cohort, stack, specification = self.cohort, self.cohort.stack, self.specification
        for sample in self.setting.sources if stack.has_outcome else ():
            with noting(self.problems, stack.outcome.text, stack.label(sample)):
                self.is_binary = check_outcome(cohort, [sample]).is_binary
        for model, _ in self.columns.models:
            for text in (
                model.texts
                if model.known_values and (self.is_binary or model.option != "outcome_model")
                else ()
            ):
                with noting(self.problems, text):
                    variable = stack.catalog.number(text)
                    check_probability(
                        cohort, variable.node, cohort.is_usable(variable), text, "a probability"
                    )
        if stack.treatment and (
            specification.treated is not None or self.setting.population == "treated"
        ):
            with noting(self.problems, stack.treatment.text):
                treated_arm(stack.treatment, specification.treated)
        variables = [v for v in self.columns.covariates if v not in cohort.gaps]
        ends = all_measures(cohort, [(own, v.node) for v in variables for own in (MIN, MAX)], TRUE)
        for variable, low, high in zip(variables, ends[::2], ends[1::2], strict=True):
            if low == high:
                message = (
                    f"`{variable.text}` has one value on every row, so it adjusts for nothing."
                )
                self.problems.append(Problem(message, None, variable.text, None, "warning"))
        for sample in self.setting.samples if stack.identifier else ():
            self._check_ids(sample)

    def _check_ids(self, sample: int) -> None:
        cohort = self.cohort
        assert cohort.stack.identifier
        identifier, name = cohort.stack.identifier, cohort.stack.label(sample)
        measures = [(own, identifier.node) for own in ("COUNT({})", "COUNT(DISTINCT {})")]
        ((rows, people),) = cohort.rows.aggregate(measures, where=cohort.having([sample]))
        if rows > people and not cohort.design.has("cluster", sample):
            message = (
                f"`{identifier.text}` repeats in {count(rows - people, f'{name} row')}, and the "
                "intervals take rows as independent. Remove the repeats, or give it as `cluster=`."
            )
            self.problems.append(Problem(message, name, identifier.text, rows - people, "warning"))

    def check_arms(self) -> None:
        cohort, stack, setting = self.cohort, self.cohort.stack, self.setting
        treated = None
        if setting.population == "treated" and stack.treatment:
            treated = treated_arm(stack.treatment, self.specification.treated)
        target = Group(cohort.having(setting.targets, treated), "target row")
        everyone = cohort.people(setting.targets, treated).total()
        reach = Reach(cohort, self.columns.covariates, target)
        name = " or ".join(map(stack.label, setting.sources))
        arms: list[int | None] = [
            *sorted({arm for sample in setting.sources for arm in cohort.arms(sample)})
        ]
        if stack.treatment and len(arms) == 1:
            message = f"All {name} rows are in one arm, so there is no effect to estimate."
            self.problems.append(Problem(message, name, stack.treatment.text, None, "warning"))
        for arm in arms or [None]:
            noun = f"{name} row" + (
                ""
                if arm is None
                else f" with `{cohort.treatment.text}` = {cohort.treatment.level(arm)!r}"
            )
            source = Group(cohort.having(setting.sources, arm), noun)
            self._check_size(source, name, cohort.people(setting.sources, arm).total())
            for gap in reach.gaps(source, most_together=1):
                if gap.kind == "level":
                    message = (
                        f"{count(gap.people, target.noun)} {gap.words}, and no {noun} does. Merge "
                        "the level, or restrict the target with `where=`."
                    )
                    self.problems.append(Problem(message, "target", gap.column, round(gap.people)))
                elif gap.people > _MUCH * everyone:
                    message = f"{count(gap.people, target.noun)} {gap.words}, and no {noun} does."
                    severity = "error" if gap.people == everyone else "warning"
                    self.problems.append(
                        Problem(
                            f"{message} See `overlap`.",
                            "target",
                            gap.column,
                            round(gap.people),
                            severity,
                        )
                    )

    def _check_size(self, source: Group, name: str, people: int) -> None:
        cohort = self.cohort
        if people < _FEW:
            message = (
                f"The arm of {source.plural} has {people} in all, which is too few to rely on."
            )
            self.problems.append(
                Problem(message, name, cohort.stack.roles.treatment, people, "warning")
            )
        elif self.is_binary:
            events = only(combine("y = 1", y=cohort.stack.outcome.node), cohort.design.f)
            ((cases,),) = cohort.rows.aggregate([(SUM, events)], where=source.where)
            if min(cases, people - cases) < _FEW:
                message = (
                    f"The {people:,} {source.plural} have {count(cases, 'event')}, which leaves "
                    "too few on one side to model."
                )
                self.problems.append(
                    Problem(message, name, cohort.stack.outcome.text, people, "warning")
                )
