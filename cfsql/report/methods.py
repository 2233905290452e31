"""A paragraph of methods, to paste into a paper."""

from collections.abc import Iterator

from cfsql.data.samples import OBSERVATIONAL, TRIAL
from cfsql.nuisance.models import BART, Bayes, Cells, Known, Learner
from cfsql.nuisance.models import Model as Nuisance
from cfsql.report import summary
from cfsql.report.findings import Findings
from cfsql.report.words import ESTIMATORS, POPULATIONS, SOURCES, joined, metric_name
from cfsql.version import __version__


def _model(model: Nuisance, usual: str, covariates: list[str]) -> str:
    given = model.given
    if isinstance(given, Known):
        return "known values"
    kind = usual
    if isinstance(given, Learner):
        kind = f"a cross-fitted {type(given.estimator).__name__}"
    elif isinstance(given, Cells | BART | Bayes):
        kinds = {Cells: "a saturated model", BART: "Bayesian additive regression trees"}
        kind = kinds.get(type(given), f"Bayesian {usual}")
    elif given.family:
        kind = {"binomial": "logistic regression", "gaussian": "linear regression"}[given.family]
    terms = covariates if model.is_default else [term.text for term in model.terms]
    if model.is_default or not terms:
        return kind if terms else f"{kind} with no covariates"
    return f"{kind} on {joined(f'`{text}`' for text in terms)}"


def _sizes(found: Findings) -> str:
    analysed = found.checked.flow.filter(step="analysed")["sample", "rows"].rows()
    stack = found.specification.stack
    means = {stack.label(sample) for sample, one in stack.samples.items() if one.is_means}
    noun = "rows of counts" if any("frequency" in one.design for one in stack.inputs) else "people"
    return joined(
        "a target that is known by its published means"
        if sample in means
        else f"{found.mask.count(rows)} {noun} in the {sample}{' sample' * (sample != 'trial')}"
        for sample, rows in analysed
    )


def _models(found: Findings, estimators: set[str]) -> Iterator[str]:
    specification, stack = found.specification, found.specification.stack
    covariates, logistic = specification.covariate_texts, "logistic regression"
    settings = {setting for own in found.estimates for setting, _ in own.settings()}
    if estimators - {"naive", "ipw"}:
        usual = logistic if found.is_binary else "linear regression"
        yield f"the outcome by {_model(specification.outcome_model, usual, covariates)}"
    if estimators - {"naive", "om"}:
        for sample, setting in [(TRIAL, "transport"), (OBSERVATIONAL, "observational")]:
            if stack.roles.treatment and settings & {setting, "joint"}:
                model = _model(specification.treatment_models[sample], logistic, covariates)
                yield f"treatment in {SOURCES[setting]} by {model}"
        is_moved = settings != {"observational"} or stack.target != OBSERVATIONAL
        if len(stack.samples) > 1 and is_moved:
            model, how = (
                _model(specification.selection_model, logistic, covariates),
                specification.selection,
            )
            yield f"membership of the samples by {model}" + f", for `{how}` weights" * (
                how != "odds"
            )
    if stack.roles.event:
        yield f"censoring by {_model(specification.censoring_model, 'Cox regression', covariates)}"
    if stack.roles.missing_outcome:
        yield f"having the outcome by {_model(specification.censoring_model, logistic, covariates)}"


def _purposes(found: Findings) -> Iterator[str]:
    """What each kind of question was about."""
    horizons = sorted({own for one in found.estimates for own in one.labels("horizon")})
    outcome = summary.outcome(found)
    outcome += f" by time {joined(f'{own:g}' for own in horizons)}" * bool(horizons)
    if each := found.of("mean", "effect"):
        yield f"We estimated the {outcome}{summary.arms(each, found)}."
    if each := found.of("hazard_ratio"):
        yield f"We compared hazards by a weighted Cox model of the arm{summary.arms(each, found)}."
    if each := found.of("fit"):
        yield f"We fitted a model of the {outcome}{summary.arms(each, found)}."
    if each := found.of("evaluate", "cross_validate", "calibration", "roc", "decision_curve"):
        curves = {
            "calibration": "calibration",
            "roc": "a ROC curve",
            "decision_curve": "net benefit",
        }
        names = [
            curves.get(own.verb) or metric_name(metric, found.is_binary)
            for own in each
            for metric in own.labels("metric")
        ]
        arms = summary.arms(each, found)
        yield f"We evaluated predictions of the {outcome}{arms}, by {joined(names)}."


def _intervals(found: Findings) -> Iterator[str]:
    ways = []
    for own in found.estimates:
        named = {
            "bootstrap": f"{own.choices.bootstrap:,} bootstrap replicates that refitted each model",
            "sandwich": "sandwich standard errors that allow for the fitted models",
        }
        ways += [named.get(method, "posterior draws") for method in own.se_methods]
    inputs = found.specification.stack.inputs
    design = joined(name for one in inputs for name in one.design if name != "frequency")
    levels = joined(f"{100 * own.choices.confidence:g}%" for own in found.estimates)
    if ways:
        yield (
            f"We give {levels} intervals, from {joined(ways)}"
            + f", under the design ({design})" * bool(design)
            + "."
        )


def paragraph(found: Findings) -> str:
    specification, roles = found.specification, found.specification.stack.roles
    estimators = [name for own in found.estimates for name in own.estimators]
    texts = [f"We analysed {_sizes(found)}."]
    sources = {setting for own in found.estimates for setting, _ in own.settings()}
    if roles.source and sources - {"transport"}:
        texts.append("The target's own outcomes served as the observational sample.")
    if covariates := joined(f"`{text}`" for text in specification.covariate_texts):
        texts.append(f"The covariates were {covariates}.")
    if found.estimates:
        pairs = [pair for own in found.estimates for pair in own.settings()]
        texts += [
            *_purposes(found),
            f"Estimates are for {joined(POPULATIONS[own] for _, own in pairs)}, from "
            f"{joined(SOURCES[own] for own, _ in pairs)}, by "
            f"{joined(ESTIMATORS[name] for name in estimators)}.",
        ]
        if models := list(_models(found, set(estimators))):
            texts.append(f"We modelled {'; '.join(models)}.")
    texts += [*_further_methods(found), *_intervals(found)]
    return " ".join([*texts, f"The analysis used cfsql {__version__}, with the seed {roles.seed}."])


def _further_methods(found: Findings) -> Iterator[str]:
    specification, roles = found.specification, found.specification.stack.roles
    each = [own.choices for own in found.estimates]
    if (
        found.checked.flow.filter(step="missing")["removed"].sum()
        and specification.missing == "drop"
    ):
        yield "People with missing values were left out."
    if specification.missing == "indicator":
        yield "Any missing covariate had an indicator."
    if any(own.shown and own.shown.followers.height for own in found.estimates):
        yield "Under a strategy, those models were fitted at each visit, on the history so far."
    caps = [f"{own.trim:g} times their mean" for own in each if own.trim]
    caps += [f"their {own.trim_quantile:g} quantile" for own in each if own.trim_quantile]
    if caps:
        share = "all" if len(caps) == len(each) else "some"
        yield f"In {share} analyses, weights were capped at {joined(caps)}."
    if any(own.common_support for own in each):
        yield "Where stated, the population was restricted to the common support."
    if found.of("fit") and roles.split is not None:
        yield "Prediction models were fitted on a training set, and evaluated on the rest."
    if found.of("cross_validate"):
        yield "Candidate models were compared by their cross-validated counterfactual loss."
    if found.of("benchmark"):
        yield "Estimates from two sources were benchmarked against each other."
    if any(own.tilt for own in each):
        yield "Sensitivity to unmeasured differences was assessed by exponential tilting."
