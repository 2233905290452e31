"""Warns of a model that ignores what the question conditions on."""

from collections.abc import Sequence
from itertools import groupby, islice
from operator import attrgetter

from cfsql.builder.nodes import TRUE
from cfsql.nuisance.expansion import INTERCEPT, Regressor
from cfsql.nuisance.fitter import Fitter
from cfsql.nuisance.models import Cells, Model


def warn_if_lacking(fitter: Fitter, model: Model) -> None:
    """A model given as terms is used as it is, even if it ignores what the question reads."""
    stack = fitter.cohort.stack
    named = {part.text for term in model.terms for part in term.parts}
    wanted = [added for added in fitter.conditioned_on() if added.term not in named]
    if model.is_default or not wanted or model.known_values:
        return
    if isinstance(model.given, Cells):
        lacking = fitter.varying_in_cells(wanted, fitter.factors(model))
    else:
        terms = [t for t in model.terms if not any(stack.reads_treatment(p.text) for p in t.parts)]
        own = [INTERCEPT, *fitter.basis.regressors(terms)]
        # Columns span no more than their number, which spares a wide pass for a fine `by`.
        terms_wanted = groupby(wanted, attrgetter("term"))
        wanted = [added for _, columns in terms_wanted for added in islice(columns, 2 * len(own))]
        aliases, _ = fitter.aliases(own + wanted, TRUE, fitter.everyone)
        lacking = [added for at, added in enumerate(wanted, len(own)) if at not in aliases]
    if lacking:
        warn_of_lacking(fitter, model, lacking, "Add it to the model's terms")


def warn_of_lacking(
    fitter: Fitter, model: Model, lacking: Sequence[Regressor], remedy: str
) -> None:
    names = ", ".join(dict.fromkeys(f"`{added.term}`" for added in lacking))
    fitter.notes.warn(
        f"`{model.option}` lacks {names}, which the question conditions on, so the estimates "
        f"may be biased. {remedy}."
    )
