"""The weights t and r of each arm, from the treatment and selection models."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from cfsql.builder.nodes import (
    ONE,
    TRUE,
    ZERO,
    Key,
    Node,
    add,
    apply,
    both,
    combine,
    either,
    number,
    only,
    times,
)
from cfsql.data.arms import arm_text
from cfsql.data.cohort import Cohort
from cfsql.data.design import SAMPLE
from cfsql.data.samples import OBSERVATIONAL, TRIAL
from cfsql.engines.rows import SUM
from cfsql.errors import PositivityError, SpecificationError, count
from cfsql.inference.setting import Setting
from cfsql.nuisance.fitter import Fitter, Prediction, Task
from cfsql.nuisance.known import known_chance, known_value
from cfsql.nuisance.models import Known, Model
from cfsql.nuisance.support import Group

_SAMPLES = Key((SAMPLE,), ((0,), (1,), (2,)))
_SUFFIXES = {TRIAL: "trial", OBSERVATIONAL: "observational"}

Read = Callable[[Prediction], Node]


def case_weight(cohort: Cohort, f: Node, rescale: bool) -> Node:
    """With one sample the scale of its weights cancels, so they are left as they are."""
    design = cohort.design
    if rescale and design.w is not ONE and len(design.samples) > 1:
        return apply("weights/case_weight", "c", f=f, w=design.w, s=_SAMPLES)
    return times(f, design.w)


def _rest(chance: Node) -> Node:
    return combine("1 - p", p=chance)


class Ratio(NamedTuple):
    """A source's density of the covariates, and the target's, up to a factor that they share."""

    source: Node
    target: Node


class Chance(NamedTuple):
    """A fitted or known score, and the sample, arm and rows of each side that it tells apart."""

    name: str
    node: Node
    sides: list[tuple[str, int | None, Node]]


@dataclass
class Weighting:
    setting: Setting
    fitter: Fitter
    selection_model: Model
    treatment_models: Mapping[int, Model]
    treated: object
    # The arm that the target is confined to, if any.
    target_arm: int | None
    # Whether to refuse a target that the source does not reach.
    is_strict: bool = True

    def __post_init__(self) -> None:
        cohort = self.cohort = self.fitter.cohort
        names = " or ".join(cohort.stack.label(sample) for sample in self.setting.targets)
        if self.setting.targets == (cohort.stack.target,):
            names = "target"
        noun = f"{'' if self.target_arm is None else 'treated '}{names} row"
        self.target = Group(cohort.having(self.setting.targets, self.target_arm), noun)
        self.t = apply("weights/weights", "t", in_target=self.target.where, c=self.fitter.c)
        self._predictions: dict[tuple[Model, Node, Node], Prediction] = {}
        self._used: list[tuple[Model, Prediction]] = []

    def source(self, arm: int | None) -> Group:
        """The rows whose outcomes stand in for the target's."""
        stack = self.cohort.stack
        noun = " or ".join(stack.label(sample) for sample in self.setting.sources) + " row"
        if arm is not None:
            noun += f" with `{self.cohort.treatment.text}` = {self.cohort.treatment.level(arm)!r}"
        return Group(self.cohort.having(self.setting.sources, arm), noun)

    def r(self, arm: int | None) -> Node:
        """The weights before any trimming or normalising."""
        source = self.source(arm)
        if source.where is self.target.where:
            return self.t
        if self.is_strict:
            self._require_support(arm)
        self._used = []
        values = self.densities(arm)
        if self.is_strict:
            self._require_positivity(arm)
        return apply("weights/weights", "r", in_arm=source.where, c=self.fitter.c, **values)

    def inverse_chance(self, arm: int | None) -> Node:
        """What `r` is for each unit of case weight, on the target's rows too."""
        values, source = self.densities(arm), self.source(arm)
        unreached = both(self.target.where, apply("weights/weights", "unreached", **values))
        ((people,),) = self.cohort.rows.aggregate([(SUM, only(unreached, self.cohort.design.f))])
        if people:
            raise PositivityError(
                f"Positivity fails: {count(people, self.target.noun)} had no chance to be a "
                f"{source.noun}, and `bang_robins` divides by that chance. Use `tmle`."
            )
        rows = either(source.where, self.target.where)
        return apply("weights/weights", "r", in_arm=rows, c=ONE, **values)

    def reach(self, arm: int | None) -> Node:
        """A score that rises with a row's chance to be in the source arm. It has no trial's own
        chance of the arm, which randomisation makes the same for all."""
        values = self.densities(arm, chances_of=(OBSERVATIONAL,))
        return apply("weights/weights", "reach", **values)

    def chances(self) -> Iterator[Chance]:
        cohort, setting, read = self.cohort, self.setting, attrgetter("node")
        label = cohort.stack.label
        home = cohort.stack.target if setting.targets[1:] else setting.targets[0]
        for sample in (sample for sample in setting.samples if sample != home):
            ratio = self._ratio(sample, read, home)
            sides = [
                (label(s), arm, cohort.having([s], arm))
                for s, arm in [(sample, None), (home, self.target_arm)]
            ]
            if self.selection_model.known_values:  # which only the source need have
                sides = sides[:1]
            yield Chance(f"P({label(sample)})", ratio.source, sides)
        for sample in setting.sources:
            arms = cohort.arms(sample)
            sides = [(label(sample), arm, cohort.having([sample], arm)) for arm in arms]
            for arm in arms[len(arms) < 3 :]:
                level = f"{cohort.treatment.text} = {arm_text(cohort.treatment.level(arm))}"
                yield Chance(
                    f"P({level} | {label(sample)})", self._chance(sample, arm, read), sides
                )

    def densities(
        self,
        arm: int | None,
        read: Read = attrgetter("node"),
        chances_of: Collection[int] = _SUFFIXES,
    ) -> dict[str, Node]:
        """The inputs of weights.sql, over a common denominator."""
        setting = self.setting
        if len(setting.targets) > 1:
            densities = self._shares_of_all(read)
            target = ONE if len(densities) == 2 else add(densities.values())
        else:
            ratios = {
                sample: self._ratio(sample, read, *setting.targets) for sample in setting.sources
            }
            densities, target = _over_one_denominator(ratios)
        values = {"target_density": target}
        for sample, suffix in _SUFFIXES.items():
            is_source = sample in setting.sources
            values[f"{suffix}_density"] = densities[sample] if is_source else ZERO
            is_chanced = is_source and (sample in chances_of or arm not in self.cohort.arms(sample))
            values[f"e_{suffix}"] = (
                self._chance(sample, arm, read) if is_chanced else number(is_source)
            )
        return values

    def _ratio(self, sample: int, read: Read, target: int) -> Ratio:
        if sample == target:
            return Ratio(ONE, self._chance(sample, self.target_arm, read))
        if target == TRIAL:  # the same fit as for the other direction
            p = self._membership(TRIAL, sample, None, read)
            return Ratio(_rest(p), p)
        p = self._membership(sample, target, self.target_arm, read)
        return Ratio(p, _rest(p))

    def _shares_of_all(self, read: Read) -> dict[int, Node]:
        """Each sample's density, when the target is all of them together."""
        reference = self.cohort.stack.target
        others = [sample for sample in self.setting.targets if sample != reference]
        chances = {sample: self._membership(sample, reference, None, read) for sample in others}
        densities, own = _over_one_denominator({s: Ratio(p, _rest(p)) for s, p in chances.items()})
        return densities | {reference: own}

    def _membership(self, sample: int, other: int, other_arm: int | None, read: Read) -> Node:
        cohort, model = self.cohort, self.selection_model
        if isinstance(model.given, Known):
            if len(self.setting.samples) > 2:
                raise SpecificationError(
                    "`Known` selection is for two samples, and this uses three."
                )
            p = known_value(cohort, model, None, is_probability=True)
            return read(self._remember(model, Prediction(p, p, tuple(model.texts))))
        inside = cohort.having([sample])
        everyone = len(cohort.design.samples) == 2 and other_arm is None
        rows = TRUE if everyone else either(inside, cohort.having([other], other_arm))
        size = cohort.people([sample]).total() + cohort.people([other], other_arm).total()
        description = f"the selection model of the {cohort.stack.label(sample)} sample"
        return read(self._predict(model, Task("p", description, inside, Group(rows, "row"), size)))

    def _chance(self, sample: int, arm: int | None, read: Read) -> Node:
        """The chance of an arm within a sample."""
        cohort, arms = self.cohort, self.cohort.arms(sample)
        if arm is None or arm not in arms or len(arms) == 1:
            return ONE if arm is None or arm in arms else ZERO
        model = self.treatment_models[sample]
        if isinstance(model.given, Known):
            e = known_chance(cohort, model, arm, arms, self.treated)
            return read(self._remember(model, Prediction(e, e, tuple(model.texts))))
        against_rest = partial(self._against_rest, sample, read)
        if len(arms) == 2:
            return against_rest(arm) if arm == arms[1] else _rest(against_rest(arms[1]))
        all_arms = add(against_rest(other) for other in arms)
        return apply("weights/arm_share", "e", one_arm=against_rest(arm), all_arms=all_arms)

    def _against_rest(self, sample: int, read: Read, arm: int) -> Node:
        cohort = self.cohort
        description = f"the treatment model of the {cohort.stack.label(sample)} sample"
        rows, size = Group(cohort.having([sample]), "row"), cohort.people([sample]).total()
        task = Task("e", description, cohort.having(cohort.design.samples, arm), rows, size)
        return read(self._predict(self.treatment_models[sample], task))

    def _predict(self, model: Model, task: Task) -> Prediction:
        """The chance that the task's response, a condition, holds."""
        key = (model, task.response, task.rows.where)
        if key not in self._predictions:
            task = task._replace(response=only(task.response, ONE))
            self._predictions[key] = self.fitter.predict(model, task)
        return self._remember(model, self._predictions[key])

    def _remember(self, model: Model, prediction: Prediction) -> Prediction:
        self._used.append((model, prediction))
        return prediction

    def adjusting_models(self) -> list[Model]:
        """The models that must account for the covariates. A trial's arms are randomised."""
        models = [self.selection_model] if len(self.setting.samples) > 1 else []
        if OBSERVATIONAL in self.setting.sources and len(self.cohort.arms(OBSERVATIONAL)) > 1:
            models.append(self.treatment_models[OBSERVATIONAL])
        return models

    def _require_support(self, arm: int | None) -> None:
        size = self.cohort.people(self.setting.sources, arm).total()
        for model in self.adjusting_models():
            self.fitter.require_support(model, self.source(arm), self.target, size)

    def _require_positivity(self, arm: int | None) -> None:
        """Separation is harmless where the target has no rows, so test the weights in the limit."""
        suspects = {
            (model.option, term): None for model, found in self._used for term in found.suspects
        }
        if not suspects:
            return
        values = self.densities(arm, attrgetter("limit"))
        if not self.setting.is_joint:  # a treatment model then speaks for its own sample alone
            (sample,) = self.setting.sources
            name = f"e_{_SUFFIXES[sample]}"
            values[name] = only(self.cohort.having([sample]), values[name], ONE)
        unreached = apply("weights/weights", "unreached", **values)
        f = self.cohort.design.f
        measures = [
            (SUM, only(both(unreached, rows), f))
            for rows in (self.target.where, self.cohort.having(self.setting.samples))
        ]
        ((in_target, anywhere),) = self.cohort.rows.aggregate(measures)
        if anywhere:
            terms = " and ".join(f"`{term}` (in `{option}`)" for option, term in list(suspects)[:6])
            rows = count(in_target, self.target.noun) if in_target else count(anywhere, "row")
            raise PositivityError(
                f"Positivity fails: {rows} are separated by {terms} from every "
                f"{self.source(arm).noun}. Remove or coarsen the term, or restrict the target "
                "with `where=`."
            )


def _over_one_denominator(ratios: Mapping[int, Ratio]) -> tuple[dict[int, Node], Node]:
    """Each source's density and the target's, with no division that could be by zero."""
    densities = {
        sample: times(ratio.source, *(r.target for s, r in ratios.items() if s != sample))
        for sample, ratio in ratios.items()
    }
    return densities, times(*(ratio.target for ratio in ratios.values()))
