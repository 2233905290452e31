"""`check`: every problem in the data at once, and the flow of rows. It fits nothing."""

from dataclasses import replace

import polars as pl

from cfsql.analyses import rehearsal
from cfsql.analyses.inspection import Inspection, noting
from cfsql.analyses.options import Choices
from cfsql.analyses.reading import Columns, Reading
from cfsql.analyses.specification import Specification
from cfsql.builder.compose import both, either, is_in, negation
from cfsql.builder.nodes import Node
from cfsql.data import slips
from cfsql.data.arms import arm_text
from cfsql.data.catalog import Catalog
from cfsql.data.cohort import Cohort, absences
from cfsql.data.design import Design, count_rows
from cfsql.data.samples import OBSERVATIONAL
from cfsql.data.stack import Side, Stack
from cfsql.data.terms import Part, Term, parts_of
from cfsql.data.variables import Factor, Variable
from cfsql.display import Printable, Shown
from cfsql.engines.rows import Rows
from cfsql.errors import Problem, count
from cfsql.inference.setting import Setting, choose_setting
from cfsql.notes import Notes
from cfsql.nuisance.basis import variable_of
from cfsql.nuisance.models import Model

_SEVERITIES = ("error", "warning", "note")
_TEXT, _WHOLE = pl.String, pl.Int64


class Check(Printable):
    """What `check` gives.

    Attributes:
        problems: A row for each, with its `severity`. An "error" stops an estimate.
        flow: For each sample, the rows that each step removes and those that remain.
    """

    def __init__(
        self,
        problems: list[Problem],
        flow: list[tuple[str, str, int | None, int]],
        settings: list[str],
        is_binary: bool,
    ) -> None:
        self.is_binary = is_binary
        self._heading = f"The flow of rows, for the {' and the '.join(settings)} setting"
        problems = sorted(dict.fromkeys(problems), key=lambda own: _SEVERITIES.index(own.severity))
        kinds = dict(zip(Problem._fields, (_TEXT, _TEXT, _TEXT, _WHOLE, _TEXT), strict=True))
        table = pl.DataFrame(problems, kinds, orient="row")
        self.problems = table.select("severity", "sample", "column", "rows", "message")
        self.flow = pl.DataFrame(
            flow, {"sample": _TEXT, "step": _TEXT, "removed": _WHOLE, "rows": _WHOLE}, orient="row"
        )
        self.notes = list(dict.fromkeys(problem.message for problem in problems))
        self.warnings: list[str] = []

    @property
    def ok(self) -> bool:
        """Whether there is no error."""
        return "error" not in self.problems["severity"]

    def to_polars(self) -> pl.DataFrame:
        return self.problems.clone()

    def to_pandas(self) -> object:
        return self.problems.to_pandas()

    def _layout(self) -> tuple[list[Shown], list[str]]:
        lines = [
            f"{s.capitalize()}: {m}"
            for s, m in dict.fromkeys(self.problems["severity", "message"].rows())
        ]
        counts = {
            n: pl.Series([None if v is None else f"{v:,}" for v in self.flow[n]], dtype=_TEXT)
            for n in ("removed", "rows")
        }
        return [Shown(self._heading, self.flow.with_columns(**counts), list(counts))], lines or [
            "No problems."
        ]


class _Checker:
    """Works on a stack of its own, from which it leaves out the columns that cannot be read."""

    def __init__(self, specification: Specification, choices: Choices) -> None:
        self.original, self.choices = specification, choices
        self.setting: Setting = choose_setting(
            specification.stack, choices.setting, choices.population
        )
        self.problems: list[Problem] = []
        # Whether to compute each expression alone, to find one that fails on some row.
        self._tries_each = self.is_binary = False
        self.flow: list[tuple[str, str, int | None, int]] = []

    def _stack(self, **roles: object) -> Stack:
        old = self.original.stack
        return Stack(old.engine, Catalog(old.inputs), replace(old.roles, **roles))  # type: ignore[arg-type]

    def _can_read(self, part: Part, role: str | None = None) -> bool:
        before = len(self.problems)
        with noting(self.problems, part.text):
            roles = {"outcome": None, "treatment": None} | ({role: part.text} if role else {})
            stack = self._stack(covariates=(), **roles)
            stack.begin([part.text], None)
            variable = stack.treatment or (None if role else variable_of(stack, part))
            stack.find_levels()
            if self._tries_each:
                stack.snapshot()
                stack.engine.drop(stack.table)
            if isinstance(variable, Factor) and part.form == "plain":
                slips.require_distinct_levels(stack.catalog, variable)
                if not role:
                    slips.require_no_number(stack.catalog, variable)
        return len(self.problems) == before

    def _readable(self) -> Specification:
        old, roles = self.original, self.original.stack.roles
        models = [old.outcome_model, old.selection_model, *old.treatment_models.values()]
        parts = parts_of([*old.covariates, *(term for model in models for term in model.terms)])
        bad = {part for part in dict.fromkeys(parts) if not self._can_read(part)}
        lost = {
            role: None
            for role in ("outcome", "treatment")
            if (text := getattr(roles, role)) and not self._can_read(Part(text), role)
        }

        def good(terms: tuple[Term, ...]) -> tuple[Term, ...]:
            return tuple(term for term in terms if not bad & set(term.parts))

        def model(own: Model) -> Model:
            return replace(own, terms=good(own.terms))

        return replace(
            old,
            stack=self._stack(
                covariates=tuple(p.text for p in parts_of(good(old.covariates))), **lost
            ),
            covariates=good(old.covariates),
            outcome_model=model(old.outcome_model),
            selection_model=model(old.selection_model),
            treatment_models={sample: model(own) for sample, own in old.treatment_models.items()},
        )

    def run(self) -> None:
        self._read()
        if not self.flow:
            self.problems, self._tries_each = [], True
            self._read()
        if not any(problem.severity == "error" for problem in self.problems):
            with noting(self.problems):
                for guard in rehearsal.guards(self.original, self.choices):
                    with noting(self.problems):
                        guard()

    def _read(self) -> None:
        with noting(self.problems):
            specification = self._readable()
            self.stack = stack = specification.stack
            side: Side = "test" if isinstance(stack.roles.split, str) else None
            self.columns = Columns(
                specification, self.setting, self.choices, Reading(side=side, needs_numbers=True)
            )
            stack.side = None
            try:
                stack.snapshot()
                self.problems += [Problem(n, severity="note") for n in stack.catalog.notes.values()]
                self._check_rows()
            finally:
                if stack.table:
                    stack.engine.drop(stack.table)

    def _check_rows(self) -> None:
        stack, needs, rule = self.stack, self.columns.needs, self.original.missing
        design = Design(stack, self.setting.samples, self.problems)
        for sample in design.samples:
            with noting(self.problems, sample=stack.label(sample)):
                design.degrees_of_freedom(sample)
        absent = {v: own for v, own in absences(design, needs).items() if v not in needs.optional}
        lost = [own for v, own in absent.items() if rule != "indicator" or v in needs.indispensable]
        self._count(design, absent, negation(either(*lost)))
        has_room = rule == "indicator" and not any(p.severity == "error" for p in self.problems)
        cohort = Cohort(design, needs, [], "indicator" if has_room else "drop", Notes(), {})
        inspection = Inspection(self.original, self.setting, self.columns, cohort, self.problems)
        inspection.check_values()
        self.is_binary = inspection.is_binary
        inspection.check_arms()

    def _count(self, design: Design, absent: dict[Variable, Node], complete: Node) -> None:
        stack, needs, rule = self.stack, self.columns.needs, self.original.missing
        analysed = both(design.domain, complete)
        arms = stack.treatment.known_levels if stack.treatment else []
        in_arms = (
            [both(analysed, is_in(stack.treatment.node, [at])) for at in range(len(arms[:20]))]
            if stack.treatment
            else []
        )
        steps = [design.kept, design.domain, analysed]
        gaps = [both(design.kept, own) for own in absent.values()]
        counts = count_rows(Rows(stack.engine, stack.table), [*steps, *in_arms, *gaps])
        for sample, read in sorted(
            stack.rows_read().items(), key=lambda own: own[0] not in self.setting.sources
        ):
            if sample not in stack.samples:
                self.flow += [("none", "input", None, read), ("none", "source", read, 0)]
            if sample not in design.samples:
                continue
            name, (_, *found) = (
                stack.label(sample),
                counts.get(sample, [0] * (4 + len(in_arms) + len(gaps))),
            )
            self.flow.append((name, "input", None, read))
            for step, before, after in zip(
                ("where", "weights", "missing"), [read, *found], found, strict=False
            ):
                self.flow.append((name, step, before - after, after))
            self.flow.append((name, "analysed", None, found[2]))
            for level, rows in zip(arms, found[3 : 3 + len(in_arms)], strict=False):
                self.flow += [
                    (name, f"{stack.roles.treatment} = {arm_text(level)}", None, rows)
                ] * bool(rows)
            for variable, rows in zip(absent, found[3 + len(in_arms) :], strict=True):
                if rows:
                    severity, remedy = (
                        "error",
                        "Pass `missing='drop'` to leave them out, or fill the values in.",
                    )
                    if rule == "drop":
                        severity, remedy = "warning", "They are left out."
                    elif rule == "indicator" and variable not in needs.indispensable:
                        severity, remedy = "note", "An indicator stands in for it."
                    place = count(rows, f"{name} row")
                    message = f"`{variable.text}` is missing, NaN or infinite in {place}. {remedy}"
                    self.problems.append(Problem(message, name, variable.text, rows, severity))


def check(specification: Specification, *each: Choices) -> Check:
    """In the setting of each of the choices. With none named, every sample is checked."""
    checkers = [_Checker(specification, choices) for choices in each]
    is_unread = OBSERVATIONAL in {*specification.stack.samples} - {*checkers[0].setting.samples}
    if each[0].setting is None and is_unread:
        checkers.append(_Checker(specification, replace(each[0], setting="observational")))
    problems: list[Problem] = []
    flow: list[tuple[str, str, int | None, int]] = []
    for checker in checkers:
        checker.run()
        problems += checker.problems
        flow += [step for step in checker.flow if step[0] not in {own[0] for own in flow}]
    settings = list(dict.fromkeys(checker.setting.name for checker in checkers))
    return Check(problems, flow, settings, checkers[0].is_binary)
