"""What a study was told, checked once; and what it keeps from one question to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from numbers import Integral, Real
from typing import NamedTuple

from cfsql.builder.nodes import Node
from cfsql.data import expressions
from cfsql.data.catalog import Catalog
from cfsql.data.cohort import MISSING_RULES, Cohort
from cfsql.data.events import Event
from cfsql.data.files import is_file
from cfsql.data.history import columns_in, first_terms
from cfsql.data.samples import OBSERVATIONAL, TRIAL, Input
from cfsql.data.stack import Roles, Stack
from cfsql.data.terms import Term, listed
from cfsql.data.units import Units
from cfsql.data.variables import Variable
from cfsql.data.visits import widen
from cfsql.engines.base import Engine
from cfsql.engines.rows import Rows
from cfsql.errors import SpecificationError, require_choice
from cfsql.inference.selection import METHODS
from cfsql.nuisance.fitter import Memory
from cfsql.nuisance.models import Model, given_terms, read_model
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
    censoring_model: Model
    treated: object
    missing: str
    selection: str
    # As they were given: some may look back over visits, which `covariates` cannot.
    covariate_texts: list[str]
    # What the study was given, less its data and connection; and what it has been asked.
    arguments: dict[str, object] = field(default_factory=dict)
    history: list[Asked] = field(default_factory=list)
    rows: dict[Node, Rows] = field(default_factory=dict)
    memories: dict[Rows, Memory] = field(default_factory=dict)
    _units: dict[object, Units] = field(default_factory=dict)

    @property
    def models(self) -> list[Model]:
        own = [self.outcome_model, self.selection_model, self.censoring_model]
        return own + list(self.treatment_models.values())

    @property
    def censors(self) -> bool:
        """Whether some outcomes may be unknown, and made up for by weights."""
        return bool(self.stack.roles.event or self.stack.roles.missing_outcome)

    def beyond_covariates(self, text: str) -> bool:
        """Whether a text reads a column that no covariate does."""
        names = self.stack.catalog.names
        known = set().union(*(columns_in(own, names) for own in self.covariate_texts))
        return not columns_in(text, names) <= known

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
        roles = [("outcome", own) for own in stack.roles.outcome_texts]
        for role, own in roles + [("treatment", stack.roles.treatment or "")] * (
            not may_read_treatment
        ):
            for source in stack.catalog.written(text):
                if not own or not source.has(own):
                    continue
                # A time may be counted in visits, which tell nothing of the outcome by themselves.
                visit = stack.roles.visit
                is_visit = visit and source.has(visit) and source.reads(own) == source.reads(visit)
                if set() < source.reads(own) <= source.reads(text) and not is_visit:
                    raise SpecificationError(
                        f"`{text}` reads the {role}, `{own}`, and cannot be in `{option}`. Use "
                        "only what is known before treatment."
                    )


def specify(
    engine: Engine,
    inputs: list[Input],
    *,
    outcome: str | Event | None,
    treatment: str | None,
    covariates: object,
    source: str | None,
    split: object,
    identifier: str | None,
    visit: str | None,
    seed: object,
    treated: object,
    missing: str,
    missing_outcome: str | None,
    selection: str | None,
    models: Mapping[str, object],
) -> Specification:
    require_choice("missing", missing, MISSING_RULES)
    if missing_outcome is not None:
        require_choice("missing_outcome", missing_outcome, ["weight"])
    has_means = any(one.is_means for one in inputs)
    selection = selection or ("calibration" if has_means else "odds")
    require_choice("selection", selection, ["calibration"] if has_means else METHODS)
    if not isinstance(seed, Integral):
        raise SpecificationError(f"`seed` must be a whole number, and not {seed!r}.")
    event, outcome = (outcome, outcome.status) if isinstance(outcome, Event) else (None, outcome)
    own = (outcome, treatment, (), source, _split(split, inputs), identifier, int(seed))
    roles, covariate_texts = (
        Roles(*own, event, visit, missing_outcome),
        listed(covariates, "covariates"),
    )
    treatment_models = _by_sample(models["treatment_model"])
    given_models = [
        *(m for o, m in models.items() if o != "treatment_model"),
        *treatment_models.values(),
    ]
    over_time = [*covariate_texts, *(text for own in given_models for text in given_terms(own))]
    if visit is not None:
        inputs = widen(inputs, roles, over_time)
    catalog, history = Catalog(inputs), next(filter(None, (one.history for one in inputs)), None)
    terms = first_terms(covariate_texts, catalog.names, "covariates", history)
    texts = tuple(dict.fromkeys(part.text for term in terms for part in term.parts))
    roles = replace(roles, covariates=texts)
    _require_columns(catalog, roles)
    _refuse_unused(inputs, roles, models, treated, selection)

    def model(option: str, given: object) -> Model:
        return read_model(option, given, terms, catalog.names, history)

    specification = Specification(
        Stack(engine, catalog, roles),
        terms,
        model("outcome_model", models["outcome_model"]),
        model("selection_model", models["selection_model"]),
        {s: model("treatment_model", m) for s, m in treatment_models.items()},
        model("censoring_model", models["censoring_model"]),
        treated,
        missing,
        selection,
        covariate_texts,
    )
    given = {
        "covariates": covariate_texts,
        "treated": treated,
        "missing": missing,
        "selection": selection,
    }
    samples = {
        one.role: {
            "where": one.rows.source.where,
            "columns": dict(one.rows.source.columns),
            **one.design,
        }
        for one in inputs
    }
    specification.arguments = {**asdict(roles), **given, **models, "samples": samples}
    for text in texts:
        specification.require_baseline(text, "covariates")
    for name in (n for text in over_time if history for n in columns_in(text, history.names)):
        specification.require_baseline(name, "covariates", may_read_treatment=True)
    for found in specification.models:
        pools_arms = found.option in ("outcome_model", "censoring_model") and not found.known_values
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
        for text in everywhere + [*roles.outcome_texts, roles.treatment] * has_outcomes:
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
    if roles.missing_outcome and (roles.event or roles.outcome is None):
        raise SpecificationError(
            "`missing_outcome` is for an outcome that is a column. With an `Event`, censor people "
            "at the last time that they were seen."
        )
    if models["censoring_model"] is not None and not (roles.event or roles.missing_outcome):
        raise SpecificationError(
            "`censoring_model` needs an `Event`, or `missing_outcome='weight'`."
        )
    sources = [one.rows.source for one in inputs if one.role in _SAMPLE_NAMES]
    files = {(str(own.data), own.sheet, own.where) for own in sources if is_file(own.data)}
    if len(files) == 1 < sum(is_file(own.data) for own in sources):
        raise SpecificationError(
            "The trial and the observational sample are the same rows of one file. Give each its "
            "own `where`, or give the file once, with `source`."
        )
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
