"""What an estimate would refuse, found without a fit."""

from collections.abc import Callable, Iterator
from functools import partial

from cfsql.analyses.options import Choices
from cfsql.analyses.question import Question
from cfsql.analyses.reading import Reading
from cfsql.analyses.specification import Specification
from cfsql.data.arms import Arm
from cfsql.data.stack import Side
from cfsql.inference.selection import OF_POPULATIONS
from cfsql.nuisance.models import Known


def guards(specification: Specification, choices: Choices) -> Iterator[Callable[[], object]]:
    """Each raises what the estimate would. So does the iterator, if the rows cannot be had."""
    roles = specification.stack.roles
    sides: tuple[Side, ...] = (None, "training", "test") if roles.split is not None else (None,)
    for side in sides:
        is_timeless = bool(roles.event and roles.event.horizon is None)  # a question may give one
        reading = Reading(
            side=side, is_diagnostic=roles.outcome is None or is_timeless, takes_horizons=True
        )
        question = Question(specification, choices, reading)
        question.prepare(None)
        for arm in question.levels if side is None else ():
            yield partial(_require_support, question, arm)


def _require_support(question: Question, arm: Arm) -> None:
    weighting, outcome_model = question.weighting, question.specification.outcome_model
    source, models = weighting.source(arm), weighting.adjusting_models()
    if source.where is weighting.target.where:
        return
    if len(question.setting.samples) == 1 and all(isinstance(m.given, Known) for m in models):
        weighting.r(arm)
    if weighting.method != "odds" and len(question.setting.samples) > 1:
        selection = weighting.between_samples(f"`selection={weighting.method!r}`")
        if weighting.method in OF_POPULATIONS:
            selection.require_population(f"`{weighting.method}`")
    if not question.reading.is_diagnostic and not weighting.fitter.is_pooled(outcome_model):
        models = [*models, outcome_model]
    size = question.cohort.people(question.setting.sources, arm).total()
    for model in (model for model in models if not isinstance(model.given, Known)):
        weighting.fitter.require_support(model, source, weighting.target, size)
