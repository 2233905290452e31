"""Refuses options that cannot go together, by name."""

from cfsql.analyses.options import Choices
from cfsql.analyses.policies import Policy, Strategy, Uptake
from cfsql.analyses.reading import Reading, uses_draws
from cfsql.analyses.specification import Specification
from cfsql.data.events import read_horizons
from cfsql.data.samples import TRIAL
from cfsql.data.values import Outcome
from cfsql.errors import SpecificationError
from cfsql.inference.masses import OF_DRAWS
from cfsql.inference.outcomes import family_of
from cfsql.inference.setting import Setting
from cfsql.inference.targeting import TARGETED
from cfsql.notes import Notes
from cfsql.nuisance.models import BART, GLM, Bayes


def _refuse(is_asked: object, message: str) -> None:
    if is_asked:
        raise SpecificationError(message)


def require_compatible(
    specification: Specification, setting: Setting, choices: Choices, reading: Reading, notes: Notes
) -> None:
    _refuse(
        specification.stack.roles.outcome is None and not reading.is_diagnostic,
        "This study has no `outcome`, so it can only `check`, `balance` and `overlap`.",
    )
    if choices.tilt is not None:
        _check_tilt(specification, setting)
    _check_draws(specification, choices, reading, notes)
    if (
        specification.selection in ("matching", "calibration")
        and "bang_robins" in choices.estimators
    ):
        raise SpecificationError(
            "`bang_robins` needs a chance of selection, which "
            f"`selection={specification.selection!r}` lacks. Use `tmle`."
        )
    _refuse(
        specification.selection == "matching" and choices.bootstrap,
        "`bootstrap` is not valid for `selection='matching'`. Its analytic error is.",
    )
    if any(specification.stack.samples[sample].is_means for sample in setting.samples):
        _check_means(specification, setting, choices, reading)
        notes.add("The target's published means are taken to be exact.")


def horizons(
    specification: Specification, choices: Choices, reading: Reading
) -> list[float | None]:
    """In order. There is none without an `Event`."""
    event = specification.stack.roles.event
    _refuse(choices.horizons and not event, "`horizon` needs an `Event` as the outcome.")
    if event is None or reading.is_diagnostic:
        return [None]
    found = choices.horizons or ([] if event.horizon is None else read_horizons(event.horizon))
    _refuse(
        not found and not (reading.is_of_hazards and not reading.weighs_censoring(specification)),
        "This needs a `horizon`. Give it to the `Event`, or to the question.",
    )
    _refuse(
        found[1:] and (choices.tilt or not reading.takes_horizons),
        "Several horizons serve `mean`, `effect`, `evaluate` and `hazard_ratio`, with no `tilt`. "
        f"Choose one for this question, as in `horizon={found[-1] if found else 1:g}`.",
    )
    return [*found] or [None]


def require_policy(
    specification: Specification, policy: Policy, choices: Choices, reading: Reading
) -> None:
    name = f"`{type(policy).__name__}`"
    _refuse(
        reading.is_diagnostic,
        f"The diagnostics are of the arms at the first visit, so they take levels, and no {name}.",
    )
    asked = {
        **{f"`{own}`": own not in ("naive", "om", "ipw", "dr") for own in choices.estimators},
        "`tilt`": choices.tilt,
        "Posterior draws": uses_draws(specification, choices, reading),
        "`common_support`": choices.common_support and isinstance(policy, Strategy),
        "`Means`": any(one.is_means for one in specification.stack.inputs)
        and any(
            isinstance(own, str)
            for own in (policy.values if isinstance(policy, Uptake) else [policy.rule])
        ),
    }
    for option, is_asked in asked.items():
        _refuse(is_asked, f"{option} cannot go with {name}.")


def _check_tilt(specification: Specification, setting: Setting) -> None:
    where = "`setting='joint'`" if setting.is_joint else f"`population={setting.population!r}`"
    _refuse(
        setting.is_joint or (setting.name == "transport" and TRIAL in setting.targets),
        f"`tilt` cannot go with {where}: it shifts the unseen outcomes of a target against one "
        "source. Use the observational setting, or transport to a target outside the trial.",
    )
    _refuse(
        specification.stack.roles.treatment is None and setting.sources == setting.targets,
        "`tilt` shifts unseen outcomes, and here every outcome is seen.",
    )


def _check_draws(
    specification: Specification, choices: Choices, reading: Reading, notes: Notes
) -> None:
    has_draws, model = uses_draws(specification, choices, reading), specification.outcome_model
    for estimator in (own for own in choices.estimators if own in OF_DRAWS):
        _refuse(
            not reading.takes_draws, f"`{estimator}` serves only `mean` and `effect`. Use `dr`."
        )
        _refuse(
            not has_draws,
            f"`{estimator}` and `ignorability` work from posterior draws. Give the study "
            "`outcome_model=cfsql.Bayes()` or `cfsql.BART()`.",
        )
    _refuse(
        has_draws and specification.censors,
        "Posterior draws cannot go with an `Event` or `missing_outcome`, as they take no "
        "censoring weights. Use a regression or a learner as the `outcome_model`.",
    )
    _refuse(
        choices.finite_population and "pred" not in choices.estimators,
        "`finite_population` is for `estimator='pred'`.",
    )
    models = specification.models
    _refuse(
        choices.bootstrap and (has_draws or any(isinstance(own.given, BART) for own in models)),
        "`bootstrap` cannot go with posterior draws, which have their own intervals.",
    )
    _refuse(
        has_draws and choices.tilt,
        "`tilt` cannot go with posterior draws. Use a regression, or `ignorability`.",
    )
    rules = (
        ("rubin", "percentile", "rubin_predictive")
        if has_draws
        else ("wald", *["percentile"] * bool(choices.bootstrap))
    )
    _refuse(
        choices.interval not in (None, *rules),
        f"`interval={choices.interval!r}` cannot go with posterior draws."
        if has_draws
        else f"`interval={choices.interval!r}` needs replicates, as in `bootstrap=1000`, or "
        "posterior draws: `mean` or `effect` with `Bayes` or `BART` as the outcome model.",
    )
    is_plain = set(choices.estimators) & {*TARGETED, *["om", "dr"] * (not has_draws)}
    if isinstance(model.given, Bayes) and is_plain and not reading.is_diagnostic:
        notes.add(
            "Where no draws are taken, `Bayes` is the plain regression, with a sandwich error."
        )


def _check_means(
    specification: Specification, setting: Setting, choices: Choices, reading: Reading
) -> None:
    stack = specification.stack
    asked = {
        "`by`": choices.by,
        "`tilt`": choices.tilt,
        "`common_support`": choices.common_support,
        f"`population={setting.population!r}`": setting.population != "target",
        "A model or its performance": reading.scores or reading.predictors or reading.side,
        "`overlap`": reading.needs_rows,
        **{
            f"`{own}`": own not in ("naive", "om", "ipw", "dr", "wreg")
            for own in choices.estimators
        },
    }
    for name, is_asked in asked.items():
        _refuse(is_asked, f"{name} needs the target's rows, and `Means` has only its means.")
    (means,) = [one for one in stack.inputs if one.is_means]
    for term in (
        *specification.selection_model.terms,
        *specification.outcome_model.terms,
        *reading.described,
    ):
        parts = [
            part
            for part in term.parts
            if not (stack.roles.treatment and stack.is_treatment(part.text))
        ]
        _refuse(
            parts[1:]
            or any(part.text not in means.names or part.form != "plain" for part in parts),
            f"The mean of `{term.text}` does not follow from `Means`. Give it there, or leave "
            "the term out.",
        )


def require_standardizable(
    specification: Specification, choices: Choices, outcome: Outcome
) -> None:
    """Only a linear model's mean follows from the means of its terms."""
    stack, model = specification.stack, specification.outcome_model
    if choices.population not in (None, "target") or not any(one.is_means for one in stack.inputs):
        return
    is_linear = (
        isinstance(model.given, GLM)
        and family_of(model.given, outcome, stack.outcome.text) == "gaussian"
    )
    for estimator in (own for own in choices.estimators if own not in ("naive", "ipw")):
        _refuse(
            not is_linear,
            f"`{estimator}` cannot standardize this outcome model to published `Means`, as it is "
            "not linear. Use `estimator='ipw'`, or `outcome_model=cfsql.GLM(family='gaussian')`.",
        )
