"""Reads a `Strategy`: what it assigns at each visit, and the terms of that visit's models."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sqlglot import exp

from cfsql.analyses.policies import Strategy
from cfsql.analyses.specification import Specification
from cfsql.builder.algebra import Tree
from cfsql.builder.literals import literal
from cfsql.data import expressions
from cfsql.data.arms import find_arm, treated_arm
from cfsql.data.cohort import Needs
from cfsql.data.expressions import fill
from cfsql.data.history import columns_in, written
from cfsql.data.terms import Part, Term, listed, parse_terms, parts_of, term_tree
from cfsql.data.variables import Factor
from cfsql.errors import SpecificationError, suggestion
from cfsql.inference.setting import Setting
from cfsql.inference.strategies import Visit
from cfsql.nuisance.basis import variable_of
from cfsql.nuisance.models import Cells, Known, Model

_ASSIGNED = "the level that is assigned"


def _factor(text: str, name: str | None = None) -> Term:
    return Term(name or text, (Part(text, "factor"),))


class Rule:
    """Opens its columns on the stack, and adds them to `needs`."""

    def __init__(
        self, specification: Specification, strategy: Strategy, needs: Needs, setting: Setting
    ) -> None:
        self._specification, self._strategy = specification, strategy
        self._needs, self._setting, self._stack = needs, setting, specification.stack
        stack, catalog = self._stack, self._stack.catalog
        if not stack.history:
            raise SpecificationError(
                "A `Strategy` needs a row for each visit. Give the study `id=` and `visit=`, or "
                "use `Uptake` for a rule that is applied once."
            )
        assert stack.roles.treatment
        self._history = history = stack.history
        every, is_text = range(history.decisions), self._is_sql()
        self._text = str(strategy.rule) if is_text else None
        read = sorted(columns_in(self._text, history.names)) if self._text else []
        for name in read:
            specification.require_baseline(name, "Strategy", may_read_treatment=True)
        history.compare(read)
        # A rule may mean something by NULL, and say so.
        read = self._unguarded(term_tree(self._text, history.names)) if self._text else []
        rules = [self._rule_at(at) for at in every] if is_text else []
        treatments = [history.text_at(stack.roles.treatment, at) for at in every]
        beyond = [
            n for n in read if specification.beyond_covariates(n) and n not in history.treating
        ]
        beyond = [n for n in beyond if history.text_at(n, 0) == n]  # and so not the visit itself
        models = [specification.outcome_model, specification.censoring_model]
        models += [specification.treatment_models[sample] for sample in setting.sources]
        texts = [t for model in models for t in self._texts(model)] + beyond
        columns = {c for t in texts for at in every for c in self._columns(history.at(t, at)[0])}
        catalog.open([*treatments, *map(written, rules), *sorted(columns), *beyond])
        self._beyond = [name for name in beyond if catalog.own_kind(name) != "other"]
        self._treatments = [catalog.factor(text) for text in treatments]
        stack.find_levels()
        levels = sorted({level for own in self._treatments for level in own.known_levels})
        self._all = replace(self._treatments[0], text=stack.roles.treatment, levels=levels)
        self._assignments = self._assign(rules)
        # The models of the first visit must know what the rule reads.
        self.terms = [Term(name, (Part(name),)) for name in self._beyond]
        if rules and any(map(specification.beyond_covariates, self._columns(rules[0]))):
            self.terms.append(_factor(written(self._assignments[0]), _ASSIGNED))
        self._is_dynamic = any(tree.find(exp.Column) for tree in rules)
        self.visits = [self._visit(at, rules[at] if rules else None) for at in every]
        stack.find_levels()
        for factor in (v.assignment for v in self.visits if isinstance(v.assignment, Factor)):
            for level in (level for level in factor.known_levels if level not in levels):
                raise SpecificationError(
                    f"The strategy `{strategy.rule}` gives {level!r}, which is no level of "
                    f"`{self._all.text}`. {suggestion(level, levels)}"
                )

    def _is_sql(self) -> bool:
        """Text that is no expression over the columns may be a level, such as "no drug"."""
        rule, names = self._strategy.rule, self._history.names
        try:
            found = self._columns(term_tree(rule, names)) if isinstance(rule, str) else None
        except SpecificationError:
            return False
        return found is not None and all(expressions.find_name(name, names) for name in found)

    @property
    def _level(self) -> object:
        rule = self._strategy.rule
        try:
            return self._all.level(find_arm(self._all, rule, "Strategy"))
        except SpecificationError:
            if isinstance(rule, str) and not rule.isidentifier():  # so it was meant as SQL
                self._stack.catalog.written(self._history.text_at(rule, 0))
            raise

    def _rule_at(self, at: int) -> Tree:
        assert self._text
        tree, _ = self._history.at(self._text, at)
        if self._history.reads_treatment_at(tree, at):
            raise SpecificationError(
                f"The strategy `{self._text}` reads the treatment that it is to decide. Use the "
                f"earlier ones, as in `lag({self._stack.roles.treatment})`, or `stay=True`."
            )
        return tree

    @staticmethod
    def _columns(tree: Tree) -> list[str]:
        return [found.name for found in tree.find_all(exp.Column)]

    def _unguarded(self, tree: Tree) -> list[str]:
        """The columns that it reads with no thought for NULL."""
        names = self._stack.catalog.names
        found = [
            c.name for c in tree.find_all(exp.Column) if not c.find_ancestor(exp.Coalesce, exp.Is)
        ]
        return sorted({expressions.find_name(name, names) or name for name in found})

    def _assign(self, rules: Sequence[Tree]) -> list[Tree]:
        """For each visit, the level as SQL. It holds for those who have followed so far."""
        strategy, every = self._strategy, self._all
        if not rules:
            return [literal(self._level)] * len(self._treatments)
        is_condition = self._stack.catalog.own_kind(written(rules[-1])) == "boolean"
        if every.kind == "boolean" and not is_condition:
            rules = [fill("CASE :x WHEN 1 THEN TRUE WHEN 0 THEN FALSE END", x=own) for own in rules]
        if (
            not is_condition
            and not self._history.at(str(strategy.rule), 0)[1]
            and not rules[0].find(exp.Case)
        ):
            raise SpecificationError(
                f"The strategy `{strategy.rule}` gives no level at {self._history.label(0)}. Give "
                "`lag` a default, as in `lag(x, 1, 0)`."
            )
        if not is_condition and not strategy.stay:
            return list(rules)
        treated = every.level(treated_arm(every, self._specification.treated))
        others = [level for level in every.known_levels if level != treated]
        if is_condition and len(others) != 1:
            raise SpecificationError(
                f"A condition chooses between two arms, and `{every.text}` has {len(others) + 1}. "
                "Write the strategy as `CASE WHEN … THEN level ELSE level END`."
            )
        template, found = "CASE WHEN :x THEN :treated ELSE :other END", []
        for at, tree in enumerate(rules):
            if is_condition:
                tree = fill(template, x=tree, treated=literal(treated), other=literal(others[0]))
            if strategy.stay and at:
                before = self._history.at(every.text, at - 1)[0]
                started = fill(":a = :treated", a=before, treated=literal(treated))
                tree = fill(template, x=started, treated=literal(treated), other=tree)
            found.append(tree)
        return found

    def _texts(self, model: Model) -> list[str]:
        if isinstance(model.given, Known):
            return model.texts
        given = self._specification.covariate_texts if model.is_default else model.given.terms
        return listed(given, model.option)

    def _visit(self, at: int, rule: Tree | None) -> Visit:
        specification, stack, sources = self._specification, self._stack, self._setting.sources
        assignment: Any = self._assignments[at]
        self._need([self._treatments[at]], at, sources, is_covariate=False)
        if rule is None:
            assignment = self._level
        else:
            read = [n for n in self._unguarded(rule) if stack.catalog.own_kind(n) != "other"]
            assignment = stack.catalog.factor(written(assignment))
            samples = sources if at else self._setting.samples
            self._need([variable_of(stack, Part(name)) for name in read], at, samples, True)
            self._need([assignment], at, samples, is_covariate=False)
        outcome_model = self._model(specification.outcome_model, at)
        now = parts_of(self._terms(self._texts(specification.outcome_model), [at]))
        factors = [variable_of(stack, part) for part in now if not outcome_model.known_values]
        return Visit(
            self._history.label(at),
            self._treatments[at],
            assignment,
            outcome_model,
            self._model(specification.censoring_model, at)
            if specification.censors
            else specification.censoring_model,
            {s: self._model(specification.treatment_models[s], at) for s in sources if at},
            [factor for factor in factors if isinstance(factor, Factor)],
        )

    def _need(
        self, variables: Iterable[Any], at: int, samples: Sequence[int], is_covariate: bool
    ) -> None:
        for variable in variables:
            if at and variable not in self._needs.samples:
                self._needs.later.add(variable)
            self._needs.add(variable, samples, is_covariate)

    def _terms(self, texts: Sequence[str], visits: Iterable[int]) -> list[Term]:
        """Less those that look back past the first visit, or that are the same for everyone."""
        found: list[Term] = []
        for at in visits:
            trees = [self._history.at(text, at) for text in texts]
            kept = [written(tree) for tree, is_seen in trees if is_seen and tree.find(exp.Column)]
            terms = parse_terms(kept, self._stack.catalog.names, "covariates")
            found += [Term(t.text, tuple(self._as_assigned(p, at) for p in t.parts)) for t in terms]
        return found

    def _as_assigned(self, part: Part, at: int) -> Part:
        """The visit's treatment is what the strategy assigns, as it is for all who are fitted."""
        history, names = self._history, self._stack.catalog.names
        tree = expressions.spelled(part.text, names)
        if not history.reads_treatment_at(tree, at):
            return part
        taken = expressions.spelled(self._treatments[at].text, names)
        tree = tree.transform(lambda n: exp.paren(self._assignments[at]) if n == taken else n)
        if history.reads_treatment_at(tree, at):
            raise SpecificationError(
                f"`{part.text}` reads the treatment's columns, and not as `{self._all.text}`. "
                "Write it there just as in `treatment=`."
            )
        return replace(part, text=written(tree))

    def _model(self, model: Model, at: int) -> Model:
        samples = (
            self._setting.sources
            if at or model.option != "outcome_model"
            else self._setting.samples
        )
        if isinstance(model.given, Known):
            return self._known(model, at, samples)
        texts = self._texts(model)
        terms = (
            self._terms(texts, [at])
            if not model.is_default
            else self._default_terms(model, [*texts, *self._beyond], at)
        )
        model = replace(model, terms=tuple(dict.fromkeys(terms)))
        is_cells = isinstance(model.given, Cells)
        self._need(
            [variable_of(self._stack, p, is_cells) for p in parts_of(terms)], at, samples, True
        )
        return model

    def _default_terms(self, model: Model, texts: list[str], at: int) -> list[Term]:
        """The covariates now, at the visit before and at the first, and their mean so far; and
        the treatments that the strategy has given. `Cells` has the whole history."""
        catalog, history = self._stack.catalog, self._history
        is_cells = isinstance(model.given, Cells)
        terms = self._terms(
            texts, range(at + 1) if is_cells else dict.fromkeys([at, max(at - 1, 0), 0])
        )
        names = [expressions.find_name(text, history.names) for text in texts]
        if at > 2 and not is_cells:
            changing = [
                n for n in names if n and n not in history.fixed and not catalog.is_categorical(n)
            ]
            means = [exp.Avg(this=expressions.column(name)).sql("duckdb") for name in changing]
            terms += self._terms(means, [at])
        if self._is_dynamic:
            terms += [_factor(own.text) for own in self._treatments[:at]]
            terms += [_factor(written(self._assignments[at]), _ASSIGNED)]
        return terms

    def _known(self, model: Model, at: int, samples: Sequence[int]) -> Model:
        assert isinstance(model.given, Known)
        value = model.given.value
        by_level = isinstance(value, Mapping) and model.option != "treatment_model"
        if by_level or (
            len(model.texts) < len(model.known_values) and model.option != "outcome_model"
        ):
            raise SpecificationError(
                f"Under a `Strategy`, `Known` as `{model.option}` takes a column, with its value "
                "at each visit."
            )

        def here(own: float | str) -> float | str:
            return self._history.text_at(own, at) if isinstance(own, str) else own

        given = Known(
            {k: here(v) for k, v in value.items()} if isinstance(value, Mapping) else here(value)
        )
        model = replace(model, given=given)
        self._need([self._stack.catalog.number(text) for text in model.texts], at, samples, False)
        return model
