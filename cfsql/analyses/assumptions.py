"""What must be true for a question's estimates to mean what they say, in plain words."""

from collections.abc import Iterable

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


def assumptions(
    stack: Stack,
    setting: Setting,
    estimators: Iterable[str],
    is_tilted: bool,
    drops_rows: bool,
    has_gaps: bool,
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
    if has_gaps:
        found.append(
            "Missing covariates: where a value is missing, knowing that is enough to adjust for it."
        )
    return found + ["Complete cases: the rows that were dropped are like the rest."] * drops_rows
