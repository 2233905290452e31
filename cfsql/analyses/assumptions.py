"""What must be true for a question's estimates to mean what they say, in plain words."""

from collections.abc import Iterable

from cfsql.analyses.question import Question
from cfsql.builder.nodes import TRUE
from cfsql.data.samples import OBSERVATIONAL, TRIAL
from cfsql.data.stack import Stack
from cfsql.inference.setting import Setting

_MODELS = {
    "om": "the outcome model is right",
    "ipw": "the models of the weights are right",
    "sate": "the outcome model is right",
    "pred": "the outcome model is right for the target's rows, whichever arm they took",
    **dict.fromkeys(["wvd", "we1", "we2"], "the outcome model and the selection model are right"),
    "dr": "the outcome model or the models of the weights are right",
}


def assumptions(question: Question, is_tilted: bool) -> list[str]:
    cohort = question.cohort
    found = _of_setting(question.stack, question.setting, question.choices.estimators, is_tilted)
    found += _of_time(question)
    if cohort.gaps - {question.stack.outcome}:
        found.append(
            "Missing covariates: where a value is missing, knowing that is enough to adjust for it."
        )
    return (
        found
        + ["Complete cases: the rows that were dropped are like the rest."] * cohort.drops_rows
    )


def _of_time(question: Question) -> list[str]:
    stack, found = question.stack, []
    event, has_strategy = stack.roles.event, bool(question.columns.rules)
    if has_strategy:
        found.append(
            "At every visit: among people with the same history, the treatment says nothing of "
            "the outcome under the strategy, and each of them had some chance to follow it."
        )
    if stack.history and stack.treatment and any(arm is not None for arm in question.levels):
        found.append(
            f"Intention to treat: an arm is `{stack.treatment.text}` at {stack.history.label(0)}, "
            "whatever was taken later. For treatment that is sustained, use `Strategy`."
        )
    if question.outcome.is_known is not TRUE:
        name, unknown = ("Censoring", "are censored") if event else ("Missing outcomes", "lack it")
        found.append(
            f"{name}: given the arm and the {'history' if has_strategy else 'covariates'}, those "
            f"who {unknown} have the same {'risk' if event else 'outcome as those who have it'}"
            f"{' as those who stay' * bool(event)}. Every estimator needs the censoring model to "
            "be right, `dr` too."
        )
    if question.reading.is_of_hazards:
        if not question.weighs_censoring:
            found.append(
                "Censoring: within each arm, it says nothing of the risk. If covariates foretell "
                "both, name them in `censoring_model`."
            )
        found.append("Proportional hazards: if the ratio changes with time, this is its average.")
    if event and event.competing is not None and not event.composite:
        found.append(
            "Competing events: they are left to happen, so an arm that causes more of them can "
            "seem to prevent the event."
        )
    return found


def _of_setting(
    stack: Stack, setting: Setting, estimators: Iterable[str], is_tilted: bool
) -> list[str]:
    treatment, outcome = stack.roles.treatment, f"`{stack.roles.outcome}`"
    but = ", except as the tilt says" * is_tilted
    found = []
    if treatment:
        found.append(
            f"Consistency: each level of `{treatment}` is one well-defined treatment, the same in "
            "every sample, and nobody's treatment affects anyone else's outcome."
        )
    if treatment and TRIAL in setting.sources:
        found.append("Randomisation: in the trial, treatment was assigned by chance.")
    if treatment and OBSERVATIONAL in setting.sources:
        found.append(
            "No unmeasured confounding: among people with the same covariates outside the trial, "
            f"`{treatment}` says nothing of what {outcome} would be under each arm{but}."
        )
    moved = [sample for sample in setting.sources if (sample,) != setting.targets]
    if moved:
        names = " or the ".join(stack.label(sample) for sample in moved)
        found.append(
            f"Transportability: people with the same covariates would have the same {outcome}"
            f"{' under each arm' * bool(treatment)}, in the {names} sample as in the target{but}."
        )
    if not found:
        return ["Sampling: the rows represent the population, as their design says."]
    found.append(
        "Positivity: every kind of person in the target had some chance to be in the source"
        f"{', in each arm' * bool(treatment)}."
    )
    for estimator in estimators:
        rule = (
            _MODELS["om"]
            if is_tilted and estimator == "dr"
            else _MODELS.get(estimator, _MODELS["dr"])
        )
        if estimator == "naive":
            rule = "nothing needs adjusting for, as it ignores the covariates"
        elif is_tilted and estimator == "ipw":
            rule = "all of the models are right"
        found.append(f"Models: `{estimator}` holds if {rule}.")
    return found
