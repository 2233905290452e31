"""Following a strategy from visit to visit: its weights, and its iterated regressions."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from cfsql.builder.compose import (
    add,
    apply,
    both,
    combine,
    either,
    is_in,
    negation,
    number,
    only,
    times,
)
from cfsql.builder.nodes import FALSE, ONE, TRUE, Node
from cfsql.data.cohort import describe_part
from cfsql.data.values import Outcome
from cfsql.data.variables import UNKNOWN, Factor
from cfsql.engines.rows import MAX, MIN, SUM
from cfsql.errors import DataError, PositivityError, SpecificationError, people
from cfsql.inference.censoring import Censoring, Seen
from cfsql.inference.masses import Masses
from cfsql.inference.outcomes import Expectations
from cfsql.inference.weights import Weighting, share_of
from cfsql.nuisance import support
from cfsql.nuisance.known import known_chance
from cfsql.nuisance.models import Cells, Known, Model
from cfsql.nuisance.support import Group
from cfsql.nuisance.tasks import Prediction, Task


class Visit(NamedTuple):
    """What a strategy says at one visit, what was done there, and the models of that."""

    label: str
    treatment: Factor
    # A factor, or the one level that everyone is assigned.
    assignment: Any
    outcome_model: Model
    censoring_model: Model
    treatment_models: Mapping[int, Model]
    # The covariates that are factors.
    factors: Sequence[Factor]

    def took(self, level: object) -> Node:
        return _has(self.treatment, level)

    def assigned(self, level: object) -> Node:
        if isinstance(self.assignment, Factor):
            return _has(self.assignment, level)
        return TRUE if level == self.assignment else FALSE


def _has(factor: Factor, level: object) -> Node:
    return FALSE if (code := factor.code(level)) == UNKNOWN else is_in(factor.node, [code])


class Cell(NamedTuple):
    """People who came to a visit after following the strategy so far."""

    sample: int
    before: object
    assigned: object
    took: object
    group: tuple[int, ...]


@dataclass(eq=False)
class Stage:
    """One visit, and the follow-up from there to the next."""

    visit: Visit
    came: Group
    followed: Group
    # Whether a row has another visit that counts, and what is known of it until then.
    goes_on: Node
    outcome: Outcome
    census: dict[Cell, float]
    censorings: dict[bool, Censoring] = field(default_factory=dict)

    @property
    def followers(self) -> float:
        return sum(size for cell, size in self.census.items() if cell.assigned == cell.took)


class Course:
    """One strategy, on a question's rows."""

    def __init__(
        self, name: str, visits: Sequence[Visit], weighting: Weighting, outcome: Outcome
    ) -> None:
        self.name, self.weighting, self._outcome = name, weighting, outcome
        self.fitter = copy(weighting.fitter)
        self.fitter.notes_aliases = False  # a history has many columns that repeat others
        self._cohort, self._samples = weighting.cohort, weighting.setting.sources
        assert self._cohort.stack.visits_made and self._cohort.stack.history
        self.numbers = self._cohort.stack.history.visits
        self._made = only(self._cohort.having(self._samples), self._cohort.stack.visits_made.node)
        self.stages: list[Stage] = []
        came, visits = self._cohort.having(self._samples), self._before_horizon(visits)
        for at, visit in enumerate(visits):
            goes_on = (
                combine("made > x", made=self._made, x=number(at + 1))
                if visits[at + 1 :]
                else FALSE
            )
            self.stages.append(self._stage(visit, came, goes_on))
            came = both(self.stages[-1].followed.where, goes_on)

    def _before_horizon(self, visits: Sequence[Visit]) -> Sequence[Visit]:
        """A visit counts if anyone who made it then leaves by the horizon."""
        outcome, stack = self._outcome, self._cohort.stack
        if not stack.time or not outcome.horizon:
            return visits
        time, horizon = stack.time.node, outcome.horizon
        leaves = combine(
            "y = 1 OR time < horizon", y=outcome.node, time=time, horizon=number(horizon)
        )
        measures = [(MIN, time), (MAX, time), (MAX, only(leaves, ONE))]
        found = self._cohort.rows.aggregate(
            measures, [self._made], self._cohort.having(self._samples)
        )
        (_, shortest, longest, _), *others = found
        if not others and shortest < self.numbers[len(visits) - 1] - self.numbers[0] <= longest:
            raise DataError(
                f"Everyone has a row for {visits[-1].label}, though `{stack.time.text}` ends as "
                f"early as {shortest:g}. Remove the rows after a person's follow-up has ended."
            )
        visits = visits[: round(max((made for made, _, _, left in found if left), default=1))]
        for made, _, longest, _ in sorted(row for row in found if row[0] < len(visits)):
            next_by = min(shortest for own, shortest, _, _ in found if own > made)
            if min(longest, horizon) > next_by:
                is_late = combine(
                    "made = x AND time > by",
                    made=self._made,
                    x=number(made),
                    time=time,
                    by=number(next_by),
                )
                ((late,),) = self._cohort.rows.aggregate(
                    [(SUM, only(is_late, self._cohort.design.f))],
                    where=self._cohort.having(self._samples),
                )
                raise DataError(
                    f"There is no row for {visits[round(made)].label} for {people(late)} whose "
                    f"`{stack.time.text}` runs past it, so their treatment there is unknown. Add "
                    "the skipped visits, or censor them at the first that they missed. If others "
                    "have rows after their follow-up ended, remove those."
                )
        return visits

    def _stage(self, visit: Visit, came: Node, goes_on: Node) -> Stage:
        cohort, outcome, name = self._cohort, self._outcome, self.name
        before = self.stages[-1].visit.treatment if self.stages else None
        read = [before, visit.assignment, visit.treatment]
        codes = [cohort.design.sample, *(own.node for own in read if isinstance(own, Factor))]
        census: dict[Cell, float] = {}
        found = cohort.rows.aggregate(
            [(SUM, cohort.design.f)], [*codes, *cohort.groups.codes], came
        )
        for sample, *rest, size in found:
            earlier, said, took = (
                o.level(rest.pop(0)) if isinstance(o, Factor) else o for o in read
            )
            census[Cell(sample, earlier, said, took, tuple(rest))] = size
        assigned = dict.fromkeys(cell.assigned for cell in census)
        follows = either(*(both(visit.assigned(level), visit.took(level)) for level in assigned))
        if outcome.leaving and outcome.horizon:
            outcome = outcome._replace(
                leaving=only(goes_on, number(2 * outcome.horizon), outcome.leaving)
            )
        stage = Stage(
            visit,
            Group(came, f"row on {name!r} up to {visit.label}"),
            Group(both(came, follows), f"row on {name!r} at {visit.label}"),
            goes_on,
            outcome._replace(is_known=either(goes_on, outcome.is_known)),
            census,
        )
        self._require_followers(stage)
        return stage

    def _require_followers(self, stage: Stage) -> None:
        """In each group, and for each level that the strategy assigns to more than a few."""
        cohort, came, following = self._cohort, Counter[Any](), Counter[Any]()
        for cell, size in stage.census.items():
            for key in [(cell.group, None), (None, cell.assigned)]:
                came[key] += size  # type: ignore[assignment]
                following[key] += size * (cell.assigned == cell.took)  # type: ignore[assignment]
        for (group, level), size in came.items():
            is_few = group is None and support.is_few(size, sum(stage.census.values()))
            if not following[group, level] and not is_few:
                where = f" where {describe_part(cohort.by, group)}" if group else ""
                what = "it says" if level is None else f"{level!r}, as it says"
                raise PositivityError(
                    f"Nobody follows {self.name!r} at {stage.visit.label}{where}: 0 of the "
                    f"{people(size)} still on it take {what}. Choose a strategy that people "
                    "follow, or an earlier horizon."
                )

    @cached_property
    def people(self) -> Counter[int]:
        """In each group, those who never depart from the strategy."""
        position = {part: at for at, part in enumerate(self._cohort.groups.parts)}
        found = Counter[int]()
        for stage in self.stages:
            for cell, size in stage.census.items():
                change = (stage is self.stages[0]) - (cell.assigned != cell.took)
                found[position[cell.group]] += round(size) * change
        return found

    def seen(self, stage: Stage, is_naive: bool = False) -> Seen:
        if is_naive not in stage.censorings:
            model = None if is_naive else stage.visit.censoring_model
            stage.censorings[is_naive] = Censoring(self.fitter, model, stage.outcome, self._samples)
        return stage.censorings[is_naive].seen(stage.followed)

    def weights(self, is_naive: bool) -> Iterator[tuple[Stage, Node, Node, Seen]]:
        """At each visit: the weights, the rows that have any, and who is seen to the next.

        Those whose outcome came earlier keep their last weight.
        """
        r, rows = only(self.stages[0].came.where, self.fitter.c), FALSE
        for stage in (stage for stage in self.stages if stage.census):
            came, followed = stage.came.where, stage.followed.where
            if stage is self.stages[0] and not is_naive:
                r = self._first_weights()
            else:
                e = self._shares(stage) if is_naive else self._chances(stage)
                inverse = combine(
                    "CASE WHEN kept AND e > 0 THEN 1 / e ELSE 0 END", kept=followed, e=e
                )
                r = times(r, only(came, inverse, ONE))
            ended, seen = both(rows, negation(came)), self.seen(stage, is_naive)
            rows = either(ended, seen.rows.where)
            stays = seen.stays and both(came, seen.stays)
            carried = Seen(
                Group(rows, f"row on {self.name!r}"), only(came, seen.weight, ONE), stays
            )
            yield stage, r, either(ended, followed), carried
            r = carried.weighted(r)

    def _first_weights(self) -> Node:
        """The study's own, of the arm that each row is assigned."""
        stage, code = self.stages[0], self._cohort.treatment.code
        levels = dict.fromkeys(cell.took for cell in stage.census if cell.took == cell.assigned)
        wanted = {level: stage.visit.assigned(level) for level in levels}
        cohort, target = self._cohort, self.weighting.target
        is_met = only(either(*wanted.values()), ONE)
        support.require_chance(
            cohort, is_met, target, FALSE, f"follow {self.name!r} at {stage.visit.label}"
        )
        return add(only(own, self.weighting.r(code(level), own)) for level, own in wanted.items())

    def _shares(self, stage: Stage) -> Node:
        follows = only(stage.followed.where, ONE)
        return self.fitter.mean(follows, stage.came.where, self._cohort.groups)

    def _chances(self, stage: Stage) -> Node:
        """Of the assigned level, with a fit for each sample and previous treatment."""
        earlier = self.stages[self.stages.index(stage) - 1].visit
        nodes, limits, suspects = [], [], dict[str, None]()
        for sample, before in dict.fromkeys(cell[:2] for cell in stage.census):
            cells = {c: size for c, size in stage.census.items() if c[:2] == (sample, before)}
            where = both(stage.came.where, self._cohort.having([sample]), earlier.took(before))
            rows = Group(where, stage.came.noun)
            taken = sorted({cell.took for cell in cells})  # type: ignore[type-var]
            fit = partial(self._against_rest, stage.visit, sample, rows, sum(cells.values()))
            for level in dict.fromkeys(cell.assigned for cell in cells):
                own = both(where, stage.visit.assigned(level))
                if isinstance(stage.visit.treatment_models[sample].given, Known):
                    nodes.append(only(own, self._known(stage.visit, sample, level)))
                    limits.append(nodes[-1])
                    continue
                fits: dict[object, Prediction] = {}

                def read(part: str, other: object, fit: Any = fit, fits: Any = fits) -> Any:
                    fits[other] = fits.get(other) or fit(other)
                    return getattr(fits[other], part)

                nodes.append(only(own, share_of(level, taken, partial(read, "node"))))
                limits.append(only(own, share_of(level, taken, partial(read, "limit"))))
                suspects |= {term: None for found in fits.values() for term in found.suspects}
        what = f"follow it at {stage.visit.label}"
        support.require_chance(
            self._cohort, add(limits), stage.came, stage.followed.where, what, list(suspects)
        )
        return add(nodes)

    def _against_rest(
        self, visit: Visit, sample: int, rows: Group, size: float, level: object
    ) -> Prediction:
        task = Task(
            "e", f"the treatment model at {visit.label}", only(visit.took(level), ONE), rows, size
        )
        return self.fitter.predict(visit.treatment_models[sample], task)

    def _known(self, visit: Visit, sample: int, level: object) -> Node:
        cohort, arms = self._cohort, list(range(self._cohort.treatment.missing_code))
        if (arm := cohort.treatment.code(level)) == UNKNOWN or not arms[1:]:
            raise SpecificationError(
                "`Known` chances need every level of the treatment to occur at the first visit."
            )
        return known_chance(
            cohort, visit.treatment_models[sample], arm, arms, self.weighting.treated
        )

    @cached_property
    def steps(self) -> list["Step"]:
        """The outcome models, each of which reads the next."""
        found: list[Step] = []
        for stage in reversed([stage for stage in self.stages if stage.census]):
            model = stage.visit.outcome_model
            step = Step(self.weighting, model, model.terms, self._outcome, None, None)
            step.course, step.stage, step.later = self, stage, found[0] if found else None
            found.insert(0, step)
        return found


class Step(Expectations):
    """What is expected at a visit, of those who follow the strategy from there on."""

    course: Course
    stage: Stage
    later: "Step | None"

    def next(self, last: Node, expected: Callable[[Expectations], Node]) -> Node:
        return only(self.stage.goes_on, expected(self.later), last) if self.later else last

    @property
    def seen(self) -> Seen:
        return self.course.seen(self.stage)

    def _predict(self, model: Model, task: Task) -> Prediction:
        stage, course = self.stage, self.course
        task = task._replace(
            description=f"{task.description} at {stage.visit.label}", size=stage.followers
        )
        if stage is course.stages[0]:
            return course.fitter.predict(model, task, self.weighting.target)
        if isinstance(model.given, Cells):
            return course.fitter.predict(model, task, stage.came)
        for factor in stage.visit.factors:
            support.require_cells(
                self.weighting.cohort, [factor], task.rows, stage.came, spares_few=True
            )
        return course.fitter.predict(model, task)


@dataclass(eq=False)
class Sequential(Masses):
    """The doubly robust masses have a correction for each visit."""

    steps: Sequence[Step] = ()

    def _mass(self, name: str, value: Node, expected: Callable[[Expectations], Node]) -> Node:
        if self.file != "dr":
            return super()._mass(name, value, expected)
        corrections = [
            apply(
                "masses/sequential",
                "correction",
                followed=stretch.within,
                r=stretch.r,
                later=step.next(only(self.in_arm, value), expected),
                mu=expected(step),
            )
            for step, stretch in zip(self.steps, self.stretches, strict=True)
        ]
        m1 = add([apply("masses/om", "m1", t=self.t, mu=expected(self.steps[0])), *corrections])
        return m1 if name == "m1" else apply("masses/sequential", name, t=self.t, m1=m1)

    @property
    def rows(self) -> Node:
        if self.file != "dr":
            return super().rows
        return either(self.expectations.weighting.target.where, self.stretches[0].within)
