"""What `balance` and `overlap` share: a question with no outcome, and rows of plain numbers."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

from cfsql.analyses import cautions
from cfsql.analyses.effects import read_arms
from cfsql.analyses.options import Choices
from cfsql.analyses.question import Question
from cfsql.analyses.reading import Reading
from cfsql.analyses.specification import Specification
from cfsql.builder.script import as_numbers
from cfsql.data.arms import Arm
from cfsql.data.terms import Term
from cfsql.errors import SpecificationError
from cfsql.results import Result

Kind = TypeVar("Kind", bound=Result)


class Diagnostic:
    needs_rows = False

    def __init__(
        self, specification: Specification, under: object, choices: Choices, terms: Sequence[Term]
    ) -> None:
        if "sample" in choices.by:
            raise SpecificationError("`by` cannot be `sample` here. Write `(sample)`.")
        reading = Reading(described=terms, is_diagnostic=True, needs_rows=self.needs_rows)
        self.question = question = Question(specification, choices, reading)
        question.prepare(None if under is None else read_arms(question, under))
        self.records: list[dict[str, Any]] = []

    @property
    def source_name(self) -> str:
        return " and ".join(map(self.question.stack.label, self.question.setting.sources))

    def add(self, metric: str, arm: Arm, group: int, estimate: float | None, **others: Any) -> None:
        question = self.question
        own = {"metric": metric, "under": question.arm_text(arm), "estimate": estimate, **others}
        own |= {"setting": question.setting.name, "population": question.setting.population}
        known = {n: v for n, v in own.items() if not isinstance(v, float) or math.isfinite(v)}
        self.records.append(known | question.cohort.levels(group))

    def result(self, kind: type[Kind], picture: str) -> Kind:
        question = self.question
        cautions.note_weights(question)
        write = partial(as_numbers, "These describe the data and the fitted weights")
        by = ["sample", *(factor.text for factor in question.cohort.by)]
        return kind(self.records, by, question.notes, write, question.stack.engine.dialect, picture)
