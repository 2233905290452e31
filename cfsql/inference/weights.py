"""The weights t and r of each arm, from the treatment and selection models."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import NamedTuple, TypeVar

from cfsql.builder.compose import add, apply, both, either, number, only, times
from cfsql.builder.nodes import ONE, TRUE, ZERO, Key, Node
from cfsql.data.arms import arm_text
from cfsql.data.cohort import Cohort
from cfsql.data.design import SAMPLE
from cfsql.data.samples import OBSERVATIONAL, TRIAL
from cfsql.engines.rows import SUM
from cfsql.errors import PositivityError, SpecificationError, count
from cfsql.inference.selection import Predictions, Ratio, Read, Selection, rest
from cfsql.inference.setting import Setting
from cfsql.nuisance.fitter import Fitter
from cfsql.nuisance.known import known_chance
from cfsql.nuisance.models import Known, Model
from cfsql.nuisance.support import Group
from cfsql.nuisance.tasks import Prediction, Task

Level = TypeVar("Level")

_SAMPLES = Key((SAMPLE,), ((0,), (1,), (2,)))
_SUFFIXES = {TRIAL: "trial", OBSERVATIONAL: "observational"}


def case_weight(cohort: Cohort, f: Node, rescale: bool) -> Node:
    """With one sample the scale of its weights cancels, so they are left as they are."""
    design = cohort.design
    if rescale and design.w is not ONE and len(design.samples) > 1:
        return apply("weights/case_weight", "c", f=f, w=design.w, s=_SAMPLES)
    return times(f, design.w)


def share_of(arm: Level, arms: Sequence[Level], against_rest: Callable[[Level], Node]) -> Node:
    """The chance of one of the arms that occur, from models of each against the rest."""
    if arm not in arms or len(arms) == 1:
        return ONE if arm in arms else ZERO
    if len(arms) == 2:
        return against_rest(arm) if arm == arms[1] else rest(against_rest(arms[1]))
    all_arms = add(against_rest(other) for other in arms)
    return apply("weights/arm_share", "e", one_arm=against_rest(arm), all_arms=all_arms)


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
    # How the selection part is found, and the people that a row stands for.
    method: str
    people: Node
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
        self._predictions = Predictions(self.fitter)

    def source(self, arm: int | None) -> Group:
        """The rows whose outcomes stand in for the target's."""
        stack = self.cohort.stack
        noun = " or ".join(stack.label(sample) for sample in self.setting.sources) + " row"
        if arm is not None:
            noun += f" with `{self.cohort.treatment.text}` = {self.cohort.treatment.level(arm)!r}"
        return Group(self.cohort.having(self.setting.sources, arm), noun)

    def r(self, arm: int | None, among: Node = TRUE) -> Node:
        """The weights before any trimming or normalising, for the target's rows `among` some."""
        source = self.source(arm)
        target = self.target._replace(where=both(self.target.where, among))
        if source.where is self.target.where:
            return self.t
        if self.is_strict:
            self._require_support(arm, target)
        if self._balances_arms:
            return self._entropy_weights(source)
        self._predictions.used = []
        values = self.densities(arm)
        if self.is_strict:
            self._require_positivity(arm, among)
        return apply("weights/weights", "r", in_arm=source.where, c=self.fitter.c, **values)

    @property
    def _balances_arms(self) -> bool:
        """Within one sample, calibration has no selection to model, and stands in for treatment."""
        return self.method == "calibration" and len(self.setting.samples) == 1

    def _entropy_weights(self, source: Group) -> Node:
        (sample,) = self.setting.samples
        if not self.treatment_models[sample].is_default:
            raise SpecificationError(
                "Within one sample, `selection='calibration'` balances each arm on the terms of "
                "`selection_model`, so it takes no `treatment_model`."
            )
        factor = self._selection(sample, sample, self.target_arm).calibrated(source)
        return only(source.where, times(self.fitter.c, factor))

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
        """A score that rises with a row's chance to be in the source arm."""
        values = self.densities(arm, weighs=False)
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
        weighs: bool = True,
    ) -> dict[str, Node]:
        """The inputs of weights.sql, over a common denominator. Unless `weighs`, they are for a
        score: the plain odds, without a trial's chance of the arm, which is the same for all."""
        setting = self.setting
        method = self.method if weighs else "odds"
        if len(setting.targets) > 1:
            if method != "odds":
                self.between_samples(f"`selection={method!r}`")
            densities = self._shares_of_all(read)
            target = ONE if len(densities) == 2 else add(densities.values())
        else:
            ratios = {
                sample: self._ratio(sample, read, setting.targets[0], method)
                for sample in setting.sources
            }
            densities, target = _over_one_denominator(ratios)
        values = {"target_density": target}
        for sample, suffix in _SUFFIXES.items():
            is_source = sample in setting.sources
            values[f"{suffix}_density"] = densities[sample] if is_source else ZERO
            is_chanced = is_source and (
                weighs or sample != TRIAL or arm not in self.cohort.arms(sample)
            )
            values[f"e_{suffix}"] = (
                self._chance(sample, arm, read) if is_chanced else number(is_source)
            )
        return values

    def _ratio(self, sample: int, read: Read, target: int, method: str = "odds") -> Ratio:
        if sample == target:
            return Ratio(ONE, self._chance(sample, self.target_arm, read))
        if method != "odds":
            return self.between_samples(f"`selection={method!r}`").ratio(method, read)
        if target == TRIAL:  # the same fit as for the other direction
            p = self._selection(TRIAL, sample, None).membership(read)
            return Ratio(rest(p), p)
        return self._selection(sample, target, self.target_arm).ratio(method, read)

    def between_samples(self, purpose: str) -> Selection:
        """From the one source to the one target, which is another sample."""
        sources, targets = self.setting.sources, self.setting.targets
        if sources[1:] or targets[1:] or targets in (sources, (TRIAL,)):
            raise SpecificationError(
                f"{purpose} carries one source to a separate target, so it cannot go with "
                f"`setting={self.setting.name!r}` and `population={self.setting.population!r}`."
            )
        return self._selection(*sources, *targets, self.target_arm)  # type: ignore[call-arg]

    def _shares_of_all(self, read: Read) -> dict[int, Node]:
        """Each sample's density, when the target is all of them together."""
        reference = self.cohort.stack.target
        others = [sample for sample in self.setting.targets if sample != reference]
        chances = {
            sample: self._selection(sample, reference, None).membership(read) for sample in others
        }
        densities, own = _over_one_denominator({s: Ratio(p, rest(p)) for s, p in chances.items()})
        return densities | {reference: own}

    def _selection(self, sample: int, other: int, other_arm: int | None) -> Selection:
        cohort, name = self.cohort, self.cohort.stack.label(sample)
        if isinstance(self.selection_model.given, Known) and len(self.setting.samples) > 2:
            raise SpecificationError("`Known` selection is for two samples, and this uses three.")
        source = Group(cohort.having([sample]), f"{name} row")
        target = Group(cohort.having([other], other_arm), self.target.noun)
        everyone = len(cohort.design.samples) == 2 and other_arm is None and sample != other
        rows = TRUE if everyone else either(source.where, target.where)
        size = cohort.people([sample]).total() + cohort.people([other], other_arm).total()
        return Selection(
            self._predictions, self.selection_model, source, target, name, size, self.people, rows
        )

    def _chance(self, sample: int, arm: int | None, read: Read) -> Node:
        """The chance of an arm within a sample."""
        cohort, arms = self.cohort, self.cohort.arms(sample)
        if arm is None or arm not in arms or len(arms) == 1:
            return ONE if arm is None or arm in arms else ZERO
        model = self.treatment_models[sample]
        if isinstance(model.given, Known):
            e = known_chance(cohort, model, arm, arms, self.treated)
            return read(self._predictions.remember(model, Prediction(e, e, tuple(model.texts))))
        return share_of(arm, arms, partial(self._against_rest, sample, read))

    def _against_rest(self, sample: int, read: Read, arm: int) -> Node:
        cohort = self.cohort
        description = f"the treatment model of the {cohort.stack.label(sample)} sample"
        rows, size = Group(cohort.having([sample]), "row"), cohort.people([sample]).total()
        task = Task("e", description, cohort.having(cohort.design.samples, arm), rows, size)
        return read(self._predictions.chance(self.treatment_models[sample], task))

    def adjusting_models(self) -> list[Model]:
        """The models that must account for the covariates. A trial's arms are randomised."""
        if self._balances_arms:
            return [self.selection_model]
        models = [self.selection_model] if len(self.setting.samples) > 1 else []
        if OBSERVATIONAL in self.setting.sources and len(self.cohort.arms(OBSERVATIONAL)) > 1:
            models.append(self.treatment_models[OBSERVATIONAL])
        return models

    def _require_support(self, arm: int | None, target: Group) -> None:
        size = self.cohort.people(self.setting.sources, arm).total()
        for model in self.adjusting_models():
            self.fitter.require_support(model, self.source(arm), target, size)

    def _require_positivity(self, arm: int | None, among: Node) -> None:
        """Separation is harmless where the target has no rows, so test the weights in the limit."""
        suspects = {
            (model.option, term): None
            for model, found in self._predictions.used
            for term in found.suspects
        }
        if not suspects:
            return
        values = self.densities(arm, attrgetter("limit"))
        if not self.setting.is_joint:  # a treatment model then speaks for its own sample alone
            (sample,) = self.setting.sources
            name = f"e_{_SUFFIXES[sample]}"
            values[name] = only(self.cohort.having([sample]), values[name], ONE)
        unreached = both(among, apply("weights/weights", "unreached", **values))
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
