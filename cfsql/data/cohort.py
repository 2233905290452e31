"""The rows that one question analyses, once their missing values are dealt with."""

from collections import Counter
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field

from cfsql.builder.compose import add, both, combine, either, is_finite, is_in, negation
from cfsql.builder.nodes import EVERYONE, FALSE, TRUE, Key, Keyword, Node
from cfsql.data.design import Design, count_rows
from cfsql.data.stack import CHANGED, Stack
from cfsql.data.variables import UNKNOWN, Factor, Variable
from cfsql.engines.local import open_rows
from cfsql.engines.rows import COUNT_IF, SUM, Rows
from cfsql.errors import DataError, SpecificationError, count
from cfsql.notes import Notes

MISSING_RULES = ("error", "drop", "indicator")
MOST_GROUPS = 1_000


@dataclass
class Needs:
    """The samples in which each variable must have a value."""

    samples: dict[Variable, set[int]] = field(default_factory=dict)
    # An indicator can stand in for a missing covariate, and not for these.
    indispensable: set[Variable] = field(default_factory=set)
    # These are only described, on the rows that have them.
    optional: set[Variable] = field(default_factory=set)
    # These come after the first visit. To drop those who lack one would favour early leavers.
    later: set[Variable] = field(default_factory=set)

    def add(self, variable: Variable, samples: Iterable[int], covariate: bool = False) -> None:
        self.samples.setdefault(variable, set()).update(samples)
        if not covariate:
            self.indispensable.add(variable)


def is_present(variable: Variable) -> Node:
    if isinstance(variable, Factor):
        missing = Keyword(str(variable.missing_code))
        return combine("code >= 0 AND code < missing", code=variable.node, missing=missing)
    return is_finite(variable.node)


def absences(design: Design, needs: Needs) -> dict[Variable, Node]:
    """Where each variable is needed, and has no value."""
    return {
        variable: both(design.among(samples), negation(is_present(variable)))
        for variable, samples in needs.samples.items()
    }


def key_of(factors: Sequence[Factor], parts: Iterable[tuple[int, ...]]) -> Key:
    """The partition by some factors, which occur in these combinations."""
    if not factors:
        return EVERYONE
    if len(factors) == 1:  # the code is then the position
        parts = [(code,) for code in range(factors[0].missing_code + 1)]
    key: Key = Key(tuple(factor.node for factor in factors), tuple(sorted(set(parts))))
    return key


def describe_part(factors: Sequence[Factor], part: Sequence[int]) -> str:
    levels = [factor.level(code) for factor, code in zip(factors, part, strict=True)]
    return " with ".join(
        f"a missing `{factor.text}`" if level is None else f"`{factor.text}` = {level!r}"
        for factor, level in zip(factors, levels, strict=True)
    )


class Cohort:
    def __init__(
        self,
        design: Design,
        needs: Needs,
        by: Sequence[Factor],
        missing: str,
        notes: Notes,
        known_rows: dict[Node, Rows],
    ) -> None:
        """`known_rows` is the study's store, so that questions on the same rows share work."""
        self.design = design
        self.stack: Stack = design.stack
        self.by = list(by)
        self.gaps: set[Variable] = set()
        self._needs, self._known_rows = needs, known_rows
        self.drops_rows = False
        self._require_columns()
        where = design.domain
        if not self._is_complete(open_rows(self.stack.engine, self.stack.table, where)):
            where = both(where, self._handle_missing(missing, notes))
        self.rows = known_rows.setdefault(where, open_rows(self.stack.engine, "", where))
        self.rows.table = self.stack.table
        self._census = self._take_census()
        self.groups = key_of(by, [part for _, _, part in self._census])
        self._require_rows()

    def within(self, condition: Node, by: Sequence[Factor], table: str | None = None) -> "Cohort":
        """Some of the rows, which have been checked already. `table` is one that has folds."""
        part = copy(self)
        where = both(self.rows.where, condition)
        part.rows = open_rows(self.stack.engine, table or self.rows.table, where)
        if table is None:  # the folds of another table would mean other rows
            part.rows = self._known_rows.setdefault(where, part.rows)
            part.rows.table = self.rows.table
        part.by = list(by)
        part._census = part._take_census()
        part.groups = key_of(by, [codes for _, _, codes in part._census])
        part._require_rows()
        return part

    def _require_columns(self) -> None:
        for variable, samples in self._needs.samples.items():
            for source in (self.stack.samples[sample] for sample in samples):
                if source not in variable.trees:
                    source.require(variable.text)

    def _is_complete(self, rows: Rows) -> bool:
        """One cheap test for all variables: a sum is finite only if each of its terms is."""
        conditions = []
        numbers: dict[Node, list[Node]] = {}
        for variable, samples in self._needs.samples.items():
            needed = self.design.among(samples)
            if isinstance(variable, Factor):
                conditions.append((needed, is_present(variable)))
            else:
                numbers.setdefault(needed, []).append(variable.node)
        conditions += [(needed, is_finite(add(nodes))) for needed, nodes in numbers.items()]
        faults = [(COUNT_IF, both(needed, negation(present))) for needed, present in conditions]
        return not faults or not any(rows.aggregate(faults)[0])

    def _take_census(self) -> dict[tuple[int, int | None, tuple[int, ...]], float]:
        """The number of people by sample, arm and group."""
        arm = [self.stack.treatment] if self.stack.treatment else []
        codes = [self.design.sample, *(factor.node for factor in [*arm, *self.by])]
        most = (
            (MOST_GROUPS + 1) * len(self.design.samples) * (arm[0].missing_code + 1 if arm else 1)
        )
        found = self.rows.aggregate([(SUM, self.design.f)], codes, limit=most)
        census = {(r[0], r[1] if arm else None, r[1 + len(arm) : -1]): r[-1] for r in found}
        if len({part for _, _, part in census}) > MOST_GROUPS:
            raise SpecificationError(f"`by` makes over {MOST_GROUPS:,} groups. Use fewer columns.")
        return census

    def _handle_missing(self, rule: str, notes: Notes) -> Node:
        """Raise, or note what is missing. Gives the condition that the analysed rows meet."""
        design, stack = self.design, self.stack
        absent = absences(design, self._needs)
        factors = [variable for variable in absent if isinstance(variable, Factor)]
        unknown = either(*[is_in(factor.node, [UNKNOWN]) for factor in factors])
        rows = Rows(stack.engine, stack.table, design.domain)
        counts = count_rows(rows, [unknown, *absent.values()])
        if any(found[1] for found in counts.values()):
            raise DataError(CHANGED)
        faults = {}
        for at, variable in enumerate(absent, start=2):
            places = [
                count(n[at], f"{stack.label(s)} row") for s, n in sorted(counts.items()) if n[at]
            ]
            if places:
                what = "missing" if isinstance(variable, Factor) else "missing, NaN or infinite"
                faults[variable] = f"`{variable.text}` is {what} in {' and '.join(places)}."
        self.gaps = self._needs.optional & set(faults)
        notes.add(*[faults.pop(variable) for variable in absent if variable in self.gaps])
        lost = [v for v in faults if rule != "indicator" or v in self._needs.indispensable]
        if later := [variable for variable in lost if variable in self._needs.later]:
            remedy = "Fill the values in, as by carrying the last one forward"
            if not self._needs.indispensable & set(later):
                remedy += ", or pass `missing='indicator'`"
            raise DataError(
                f"{' '.join(faults[v] for v in later[:3])} {remedy}. Dropping those people would "
                "favour the ones who leave early."
            )
        if lost and rule != "drop":
            remedy = "Pass `missing='drop'` to leave those rows out"
            if not self._needs.indispensable & set(lost):
                remedy += " or `missing='indicator'` to keep them"
            elif stack.has_outcome and stack.outcome in lost and not stack.time:
                remedy += " or `missing_outcome='weight'` to make up for them"
            raise DataError(f"{' '.join(faults[v] for v in lost)} {remedy}, or fill the values in.")
        if rule != "drop" or not faults:
            self.gaps |= set(faults)
            notes.add(*[f"{fault} An indicator stands in for it." for fault in faults.values()])
            return TRUE
        incomplete = either(*[absent[variable] for variable in faults])
        notes.add(*faults.values())
        for sample, (total, dropped) in sorted(count_rows(rows, [incomplete]).items()):
            if dropped:
                notes.add(f"Dropped {dropped:,} of {count(total, f'{stack.label(sample)} row')}.")
        self.drops_rows = True
        return negation(incomplete)

    def _require_rows(self) -> None:
        for sample in self.design.samples:
            if not self.people([sample]):
                part = f"{self.stack.side or ''} rows".strip()
                raise DataError(
                    f"The {self.stack.label(sample)} sample has 0 {part} to analyse. Check its "
                    "data, and any `where`, `source`, `split`, `missing` or weights of 0."
                )

    def people(self, samples: Iterable[int], arm: int | None = None) -> Counter[int]:
        """The number of people in each group, by its position in `groups`."""
        position = {part: index for index, part in enumerate(self.groups.parts)}
        wanted = set(samples)
        found: Counter[int] = Counter()
        for (sample, own_arm, part), people in self._census.items():
            if sample in wanted and arm in (None, own_arm):
                found[position[part]] += round(people)
        return found

    def levels(self, group: int) -> dict[str, object]:
        """A group's value of each `by` column."""
        codes = zip(self.by, self.groups.parts[group], strict=True)
        return {factor.text: factor.level(code) for factor, code in codes}

    def arms(self, sample: int) -> list[int]:
        return sorted({arm for s, arm, _ in self._census if s == sample and arm is not None})

    def having(self, samples: Iterable[int], arm: int | None = None) -> Node:
        """Whether a row is of one of these samples and, if one is given, of this arm."""
        samples = list(samples)
        everyone = arm is None or all(self.arms(sample) == [arm] for sample in samples)
        in_arm = TRUE if everyone else is_in(self.treatment.node, [arm or 0])
        return both(self.design.among(samples), in_arm)

    @property
    def treatment(self) -> Factor:
        assert self.stack.treatment
        return self.stack.treatment

    def is_usable(self, variable: Variable) -> Node:
        """Where a variable has a value. For most, that is every analysed row."""
        samples = self._needs.samples.get(variable, set())
        present = is_present(variable) if variable in self.gaps else TRUE
        return both(self.design.among(samples) if samples else FALSE, present)
