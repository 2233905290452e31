"""What a study was told, checked once; and what it keeps from one question to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from numbers import Integral, Real
from typing import NamedTuple

from cfsql.builder.nodes import Node
from cfsql.data import expressions
from cfsql.data.catalog import Catalog
from cfsql.data.cohort import MISSING_RULES, Cohort
from cfsql.data.samples import OBSERVATIONAL, TRIAL, Input
from cfsql.data.stack import Roles, Stack
from cfsql.data.terms import Term, parse_terms
from cfsql.data.units import Units
from cfsql.data.variables import Variable
from cfsql.engines.base import Engine
from cfsql.engines.rows import Rows
from cfsql.errors import SpecificationError, require_choice
from cfsql.inference.selection import METHODS
from cfsql.nuisance.fitter import Memory
from cfsql.nuisance.models import Model, read_model
from cfsql.prediction.model import Model as Predictor
from cfsql.results import Result

_SAMPLE_NAMES = {"trial": TRIAL, "observational": OBSERVATIONAL}


class Asked(NamedTuple):
    verb: str
    arguments: Sequence[object]
    result: Result | Predictor


@dataclass
class Specification:
    stack: Stack
    covariates: tuple[Term, ...]
    outcome_model: Model
    selection_model: Model
    treatment_models: dict[int, Model]
    treated: object
    missing: str
    selection: str
    # What the study was given, less its data and connection; and what it has been asked.
    arguments: dict[str, object] = field(default_factory=dict)
    history: list[Asked] = field(default_factory=list)
    rows: dict[Node, Rows] = field(default_factory=dict)
    memories: dict[Rows, Memory] = field(default_factory=dict)
    _units: dict[object, Units] = field(default_factory=dict)

    def units(self, cohort: Cohort, variables: Sequence[Variable], held_out: int) -> Units:
        """The latest numbering is kept, with what learners have predicted for it."""
        key = (self.stack.table, cohort.rows.where, frozenset(variables), held_out)
        if key not in self._units:
            while self._units:
                self._units.popitem()[1].close()
            self._units[key] = Units(cohort, variables, held_out)
        self._units[key].lead(cohort.rows)
        return self._units[key]

    def release(self) -> None:
        """Free what a question kept that is as long as the data. Fits and totals stay."""
        for rows in self.rows.values():
            rows.release()

    def require_baseline(self, text: str, option: str, may_read_treatment: bool = False) -> None:
        """Refuse a text that gives away the outcome or the treatment."""
        stack = self.stack
        for role in ("outcome",) if may_read_treatment else ("outcome", "treatment"):
            own = getattr(stack.roles, role)
            for source in stack.catalog.written(text):
                if own and source.has(own) and set() < source.reads(own) <= source.reads(text):
                    raise SpecificationError(
                        f"`{text}` reads the {role}, `{own}`, and cannot be in `{option}`. Use "
                        "only what is known before treatment."
                    )


def specify(
    engine: Engine,
    inputs: list[Input],
    *,
    outcome: str | None,
    treatment: str | None,
    covariates: object,
    source: str | None,
    split: object,
    identifier: str | None,
    seed: object,
    treated: object,
    missing: str,
    selection: str | None,
    models: Mapping[str, object],
) -> Specification:
    catalog = Catalog(inputs)
    require_choice("missing", missing, MISSING_RULES)
    has_means = any(one.is_means for one in inputs)
    selection = selection or ("calibration" if has_means else "odds")
    require_choice("selection", selection, ["calibration"] if has_means else METHODS)
    if not isinstance(seed, Integral):
        raise SpecificationError(f"`seed` must be a whole number, and not {seed!r}.")
    terms = parse_terms(covariates, catalog.names, "covariates")
    texts = tuple(dict.fromkeys(part.text for term in terms for part in term.parts))
    roles = Roles(outcome, treatment, texts, source, _split(split, inputs), identifier, int(seed))
    _require_columns(catalog, roles)
    _refuse_unused(inputs, roles, models, treated, selection)

    def model(option: str, given: object) -> Model:
        return read_model(option, given, terms, catalog.names)

    specification = Specification(
        Stack(engine, catalog, roles),
        terms,
        model("outcome_model", models["outcome_model"]),
        model("selection_model", models["selection_model"]),
        {s: model("treatment_model", m) for s, m in _by_sample(models["treatment_model"]).items()},
        treated,
        missing,
        selection,
    )
    given = {
        "covariates": [term.text for term in terms],
        "treated": treated,
        "missing": missing,
        "selection": selection,
    }
    samples = {
        one.role: {"where": one.source.where, "columns": dict(one.source.columns), **one.design}
        for one in inputs
    }
    specification.arguments = {**asdict(roles), **given, **models, "samples": samples}
    for text in texts:
        specification.require_baseline(text, "covariates")
    for found in (
        specification.outcome_model,
        specification.selection_model,
        *specification.treatment_models.values(),
    ):
        pools_arms = found is specification.outcome_model and not found.known_values
        for text in found.texts:
            specification.require_baseline(text, found.option, may_read_treatment=pools_arms)
    return specification


def _by_sample(given: object) -> dict[int, object]:
    """One treatment model for all samples, or a dict with one for each."""
    if not isinstance(given, Mapping):
        return dict.fromkeys(_SAMPLE_NAMES.values(), given)
    for name in given:
        require_choice("treatment_model", name, _SAMPLE_NAMES)
    return {sample: given.get(name) for name, sample in _SAMPLE_NAMES.items()}


def _split(split: object, inputs: list[Input]) -> str | float | None:
    if split is None or isinstance(split, str):
        return split
    if not isinstance(split, Real) or not 0 < float(split) < 1:
        raise SpecificationError(
            f"`split` is a column, or the share of rows to test on, within (0, 1); not {split!r}."
        )
    if any("frequency" in one.design and "cluster" not in one.design for one in inputs):
        raise SpecificationError(
            "A `split` by share cannot divide rows that have a `frequency`. Give a `split` column."
        )
    return float(split)


def _require_columns(catalog: Catalog, roles: Roles) -> None:
    everywhere = [*roles.covariates, roles.source, roles.split]
    for source in catalog.inputs:
        has_outcomes = source.role != "target" or len(catalog.inputs) == 1
        for text in everywhere + [roles.outcome, roles.treatment] * has_outcomes:
            if text is not None and not isinstance(text, float):
                source.require(text)
    for text in filter(None, (roles.outcome, roles.id)):
        catalog.written(text)
    if roles.treatment is not None and roles.outcome is not None:
        own, other = (
            expressions.spelled(t, catalog.names) for t in (roles.outcome, roles.treatment)
        )
        if own == other:
            raise SpecificationError(f"`{roles.outcome}` is both the outcome and the treatment.")


def _refuse_unused(
    inputs: list[Input], roles: Roles, models: Mapping[str, object], treated: object, selection: str
) -> None:
    several = len(inputs) > 1 or roles.source is not None
    if roles.treatment is None:
        for option, value in (("treatment_model", models["treatment_model"]), ("treated", treated)):
            if value is not None:
                raise SpecificationError(f"`{option}` needs a study with a `treatment`.")
    if not several and not (selection == "calibration" and roles.treatment):
        for option, is_given in [
            ("selection_model", models["selection_model"] is not None),
            ("selection", selection != "odds"),
        ]:
            if is_given:
                raise SpecificationError(f"`{option}` needs a study with two samples or more.")
    if any("fpc" in one.design for one in inputs) and (several or roles.treatment is not None):
        raise SpecificationError(
            "`fpc` is for describing one sample. With a treatment or a second sample, it would "
            "shrink noise that does not come from sampling. Leave it out."
        )
