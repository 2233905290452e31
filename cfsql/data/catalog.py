"""Turns users' texts into the variables of the stack."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from sqlglot import exp

from cfsql.builder.algebra import Tree
from cfsql.builder.literals import literal
from cfsql.data import arms, column_types, expressions, variables
from cfsql.data.delimited import Delimited
from cfsql.data.samples import Input
from cfsql.data.variables import Factor, Variable
from cfsql.engines.base import Kind
from cfsql.errors import DataError, EngineError, SpecificationError, listing

AnyVariable = TypeVar("AnyVariable", bound=Variable)


class Catalog:
    """The variables that a study has asked for. Asking twice gives the same variable."""

    def __init__(self, inputs: list[Input]) -> None:
        self.inputs = inputs
        self.names = list(dict.fromkeys(name for one in inputs for name in one.names))
        self.variables: dict[object, Variable] = {}
        self.notes: dict[str, str] = {}
        self._written: dict[str, dict[Input, Tree]] = {}
        self._common_kinds: dict[str, Kind] = {}
        self._kinds: dict[tuple[Input, Tree], Kind] = {}

    def written(self, text: str) -> dict[Input, Tree]:
        """The text over the own columns of each input that has them. One input at least must."""
        if not isinstance(text, str) or text not in self._written:
            found = {one: one.written(text) for one in self.inputs if one.has(text)}
            if not found:
                self.inputs[0].require(text)
            self._written[text] = found
        return self._written[text]

    def open(self, texts: Iterable[str], everything: bool = False) -> None:
        """Make the columns that some texts read ready, with one pass over each text file."""
        needed = {one: one.filter_reads() for one in self.inputs}
        for text in texts:
            for one, tree in self.written(text).items():
                needed[one].update(found.name for found in tree.find_all(exp.Column))
        ordered = {
            one.table: [
                name
                for name in one.table.names
                if name in names or (everything and name and one.table.names.count(name) == 1)
            ]
            for one, names in needed.items()
        }
        origins = {table.origin: table.origin_names(names) for table, names in ordered.items()}
        for table, names in origins.items():
            table.open(names)
        self.notes |= column_types.settle(origins)
        for file in (f for table in origins if isinstance(table, Delimited) for f in table.files):
            if file.encoding == "Windows-1252":
                self.notes[f"{file.path}"] = (
                    f"{file.name} is not UTF-8, and is read as Windows-1252. If its letters look "
                    "wrong, name its `encoding`."
                )
        for table, names in ordered.items():
            table.receive(names)

    def _own_kinds(self, text: str, written: Mapping[Input, Tree]) -> dict[Input, Kind]:
        for one, tree in written.items():
            if (one, tree) not in self._kinds:
                try:
                    self._kinds[one, tree] = one.kind(tree)
                except EngineError as error:
                    for found in tree.find_all(exp.Column):
                        one.table.require_clear(found.name)
                    raise SpecificationError(f"`{text}` cannot be computed. {error}") from None
        return {one: self._kinds[one, tree] for one, tree in written.items()}

    def require_clear(self, text: str) -> None:
        for one, tree in self.written(text).items():
            if isinstance(tree, exp.Column):
                one.table.require_clear(tree.name)

    def kind(self, text: str) -> Kind:
        """The kind of a text, where its values leave no doubt."""
        if text not in self._common_kinds:
            self.require_clear(text)
            own = self._own_kinds(text, self.written(text))
            self._common_kinds[text] = variables.common_kind(text, own)
        return self._common_kinds[text]

    def is_categorical(self, text: str) -> bool:
        """Whether the text is a factor by its type alone."""
        columns = [
            (one, t.name) for one, t in self.written(text).items() if isinstance(t, exp.Column)
        ]
        declared = any(one.table.is_categorical(name) for one, name in columns)
        return (
            (declared and bool(self._shared_labels(text))) or self.kind(text) == "text" or declared
        )

    def own_kind(self, text: str) -> Kind:
        """Its kind as it is stored, if that is the same in every input."""
        kinds = self._own_kinds(text, self.written(text))
        if len(set(kinds.values())) > 1 and self._shared_labels(text):
            return "text"
        if len(set(kinds.values())) > 1:
            having = {one: k for one, k in kinds.items() if one.has_values(self.written(text)[one])}
            return variables.common_kind(text, having or kinds)
        return next(iter(kinds.values()))

    def is_text(self, text: str) -> bool:
        return "text" in self._own_kinds(text, self.written(text)).values()

    def is_whole(self, text: str) -> bool:
        return {*self._own_kinds(text, self.written(text)).values()} == {"integer"}

    def keep(self, key: object, make: Callable[[], AnyVariable]) -> AnyVariable:
        if key not in self.variables:
            self.variables[key] = make()
        return self.variables[key]  # type: ignore[return-value]

    def _name(self, text: str) -> str:
        return variables.column_name(text, {found.name for found in self.variables.values()})

    def numbers(
        self, text: str, name: str, written: Mapping[Input, Tree], yes_or_no: bool = False
    ) -> Variable:
        trees, kinds = {}, self._own_kinds(text, written)
        is_yes_or_no = all(
            arms.yes_or_no(label) is not None
            for o, t in written.items()
            for label in o.labels(t).values() or [""]
        )
        if not (yes_or_no and is_yes_or_no):
            _require_one_coding(text, written)
        for one, kind in kinds.items():
            tree = written[one]
            if isinstance(tree, exp.Column):
                one.table.require_clear(tree.name)
            typed, labels = one.typed(tree), one.labels(tree)
            if yes_or_no and labels and one.table.is_categorical(tree.name):
                if all(arms.yes_or_no(label) is not None for label in labels.values()):
                    typed, kind = variables.labelled_tree(typed, labels), "text"
                elif not set(labels) <= {0, 1}:
                    raise DataError(
                        f"`{text}` has the labels {listing(labels.values())}. Say which is meant, "
                        f"as in `{text} = {literal([*labels.values()][-1]).sql()}`, or write "
                        f"`CAST({text} AS DOUBLE)` for its codes as numbers."
                    )
            trees[one] = variables.number_tree(text, typed, kind, yes_or_no)
        return Variable(text, name, "number", trees, set(kinds.values()) == {"single"})

    def labels(self, text: str, name: str, written: Mapping[Input, Tree], ids: bool) -> Variable:
        """Values to compare. `ids` are never compared across inputs, so their types may differ."""
        own = self._own_kinds(text, written)
        _require_one_coding(text, written)
        kind = "text" if ids and len(set(own.values())) > 1 else variables.common_kind(text, own)
        trees = {one: one.typed(written[one]) for one in own}
        if not (ids and kind == "integer"):  # a hashed id may be past the range of a BIGINT
            trees = {one: variables.label_tree(tree, own[one], kind) for one, tree in trees.items()}
        return Variable(text, name, kind, trees)

    def number(self, text: str) -> Variable:
        return self.keep(
            ("number", text), lambda: self.numbers(text, self._name(text), self.written(text))
        )

    def number_under(self, text: str, treatment: str, level: object) -> Variable:
        """A number that reads the treatment, as it would be at one level."""

        def make() -> Variable:
            given = expressions.with_treatment(text, treatment, level, self.names)
            written = dict(self.written(given))
            for one, tree in written.items():
                if one.has(treatment) and one.reads(treatment) <= one.reads(given):
                    written[one] = expressions.replaced(tree, one.written(treatment), level)
                    if one.reads(treatment) <= {c.name for c in written[one].find_all(exp.Column)}:
                        raise SpecificationError(
                            f"`{text}` reads the treatment's columns, and not as `{treatment}`, so "
                            "it cannot be set to an arm. Write it there just as in `treatment=`."
                        )
            return self.numbers(text, self._name(f"{text} at {level}"), written)

        return self.keep(("number", text, level), make)

    def _shared_labels(self, text: str) -> dict[Input, Mapping[float, str]]:
        """A column's value labels, unless another input has bare codes that they must match."""
        written = self.written(text)
        found = {one: own for one, tree in written.items() if (own := one.labels(tree))}
        kinds = self._own_kinds(text, written) if found else {}
        return found if all(one in found or kind == "text" for one, kind in kinds.items()) else {}

    def factor(self, text: str, name: str | None = None) -> Factor:
        def make() -> Factor:
            written = self.written(text)
            if labels := self._shared_labels(text):
                trees = {one: one.typed(tree) for one, tree in written.items()}
                trees |= {
                    one: variables.labelled_tree(trees[one], own) for one, own in labels.items()
                }
                codes = {label: code for own in labels.values() for code, label in own.items()}
                return Factor(text, name or self._name(text), "text", trees, codes=codes)
            if len(set(self._own_kinds(text, written).values())) > 1:
                written = {o: t for o, t in written.items() if o.has_values(t)} or written
            found = self.labels(text, name or self._name(text), written, ids=False)
            found.trees |= {one: found.tree(one) for one in self.written(text)}
            return Factor(found.text, found.name, found.kind, found.trees)

        return self.keep(("factor", text, name), make)


def _require_one_coding(text: str, written: Mapping[Input, Tree]) -> None:
    """Refuse to read codes that mean different things in two samples."""
    codes: dict[tuple[str, str], float] = {}
    for one, tree in written.items():
        for found in tree.find_all(exp.Column):
            test = found.find_ancestor(exp.Predicate, exp.Case)
            by_label = test and any(own.is_string for own in test.find_all(exp.Literal))
            for code, label in ({} if by_label else one.labels(found)).items():
                if codes.setdefault((found.name.casefold(), label.casefold()), code) != code:
                    raise DataError(
                        f"`{text}` reads the codes of `{found.name}`, and {label!r} has another "
                        f"code in {one.label}. Use the label, as in "
                        f"`{found.name} = {literal(label).sql()}`."
                    )
