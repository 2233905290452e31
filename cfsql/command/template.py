"""`cfsql init`: a commented study file, from a look at the data."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from sqlglot import exp

from cfsql.builder import text as sql_text
from cfsql.command.study_file import FORMAT_VERSION
from cfsql.data.arms import arm_text
from cfsql.data.catalog import Catalog
from cfsql.data.expressions import find_name
from cfsql.data.files import is_file
from cfsql.data.samples import Input, open_inputs
from cfsql.data.source import Source
from cfsql.data.terms import parse_terms
from cfsql.engines.connect import Connections, is_uri
from cfsql.engines.rows import MOST_OUTPUTS
from cfsql.errors import Error
from cfsql.report.masking import MIN_COUNT, Mask

ROWS_READ = 100_000
_MOST_LEVELS_SHOWN, _MANY_LEVELS = 8, 100
_MASK = Mask(MIN_COUNT)
_ROLES = {
    "outcome": "Binary (0/1 or yes/no), a number, or a condition such as \"status = 'dead'\".\n"
    'With censoring: { time = "days", status = "died", horizon = 365 }.',
    "treatment": "Leave it out to carry a mean or a model to the target as it is.",
    "source": "If the table has a trial too: a column or a condition that marks the trial's rows.",
}
_OPTIONS = """\
# missing = "drop"        # or "indicator". By default, a missing value is an error.
# weights = "weight"      # Survey weights. There are also strata and cluster.
# split = 0.3             # The share of rows on which a fitted model is evaluated.
seed = 0
"""
_QUESTIONS = """\
# The questions. Each is a verb in double brackets, with its arguments below. Any may be repeated.
# The report adds Table 1, balance and overlap; and a benchmark, if two samples have outcomes.

{effect}

# [[benchmark]]           # The trial, carried to the target, against the target's own outcomes.
# under = {under}
# versus = {versus}
# margin = 0.02           # The largest difference that would not matter.

# [[fit]]                 # A model of the outcome, had everyone taken one arm.
# name = "new"
# predictors = {predictors}
# under = {versus}

# [[evaluate]]            # A fit's name, which needs `split` above; or a column of predictions.
# predictions = ["new"]
# under = {versus}
# metrics = ["mse", "auc"]

[report]
# title = "What the committee will call it"
min_count = 5             # Smaller counts are masked.
"""


class Profile(NamedTuple):
    words: str
    levels: list[Any]


def _toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")


def _comment(text: str) -> str:
    return "\n".join(f"# {line}" for line in text.split("\n"))


def _profiles(catalog: Catalog, one: Input, texts: Sequence[str]) -> dict[str, Profile]:
    """From aggregates of the first rows."""
    engine, found = one.table.engine, {}
    factors = [catalog.factor(text) for text in texts]
    columns = [exp.alias_(own.tree(one), f"c{at}") for at, own in enumerate(factors)]
    first = exp.select(*columns).from_(one.table.relation()).limit(ROWS_READ)
    table = sql_text.rows_of(engine.materialise("sample", first.sql(engine.dialect)))
    for at, text in enumerate(texts):
        counts = [f"COUNT(*) - COUNT(c{at})", f"COUNT(DISTINCT c{at})"]
        ((missing, values),) = engine.query(sql_text.aggregate(table, counts))
        is_factor, levels = factors[at].kind != "number" and factors[at].kind != "integer", []
        words = (
            f"{values:,} levels" + ": an id or a date?" * (values > _MANY_LEVELS)
            if is_factor
            else "a number"
        )
        if values <= _MOST_LEVELS_SHOWN:
            rows = engine.query(sql_text.aggregate(table, ["COUNT(*)"], [f"c{at}"]))
            levels = sorted(
                level for level, size in rows if level is not None and not _MASK.hides(size)
            )
            rare = ["rare levels"] * (len(levels) < values)
            words = ", ".join([*(arm_text(level)[:20] for level in levels), *rare]) or "empty"
            words += f'; as a factor, "factor({text})"' * (not is_factor and values > 2)
        try:
            catalog.require_clear(text)
        except Error:
            words = "numbers mixed with other values, which `cfsql check` will show"
        words += f"; {_MASK.count(missing)} missing" * bool(missing and values)
        found[text] = Profile(re.sub(r"[\x00-\x1f\x7f]", " ", words), levels)
    return found


def _samples(given: Mapping[str, Source], con: str | None, folder: Path) -> Iterator[str]:
    def beside(name: object) -> str:
        path = Path(str(name)).expanduser().resolve()
        is_near = folder.resolve() in path.parents or not Path(str(name)).is_absolute()
        return Path(os.path.relpath(path, folder.resolve())).as_posix() if is_near else str(path)

    yield _comment('To filter a sample, write it as { data = "file.csv", where = "age >= 18" }.')
    for role, source in given.items():
        data = _toml(beside(source.data) if is_file(source.data) else source.data)
        yield f"{role} = " + (
            f"{{ data = {data}, sheet = {_toml(source.sheet)} }}" if source.sheet else data
        )
    if con and is_uri(con):
        yield _comment("The password is left out. Put it in PGPASSWORD, or in ~/.pgpass.")
        bare = re.sub(
            r"^(\w+://[^:/@]*):.*@", r"\1@", re.sub(r"(?<=[?&])\w*password=[^&]*&?", "", con)
        )
        yield f"con = {_toml(bare.rstrip('?&'))}"
    elif con:
        yield f"con = {_toml(beside(con))}"


def _questions(roles: Mapping[str, Any], levels: Sequence[Any], names: Sequence[str]) -> str:
    versus, under = map(_toml, (levels[0], levels[-1]) if levels[1:] else (0, 1))
    effect = f"[[effect]]\nunder = {under}\nversus = {versus}"
    effect = f'{effect}\n# by = "sex"' if levels[1:] and roles["outcome"] else _comment(effect)
    return _QUESTIONS.format(effect=effect, under=under, versus=versus, predictors=_toml(names[:2]))


def template(
    given: Mapping[str, Source], con: str | None, roles: Mapping[str, Any], folder: Path
) -> str:
    """`roles` are the outcome, the treatment, the source and the covariates, where known."""
    with closing(Connections(con, None, False)) as engines:
        inputs = open_inputs(engines, given, stacked=roles["source"] is not None)
        catalog, first, chosen = Catalog(inputs), inputs[0], list(roles["covariates"] or ())
        names = [name for name in first.names if name and first.names.count(name) == 1]
        treatment = [roles["treatment"]] * bool(roles["treatment"])
        texts = list(dict.fromkeys([*names[: 5 * MOST_OUTPUTS], *treatment]))
        for text in filter(None, [roles["outcome"], roles["source"], *treatment]):
            first.require(text)
        own = Catalog([first])
        own.open(texts)
        profiles = _profiles(own, first, texts)
        shared = [name for name in names if all(find_name(name, one.names) for one in inputs)]
        parse_terms(chosen, catalog.names, "covariates")
    lines = [
        _comment("A cfsql study. The keys are the arguments of cfsql.Study and of its verbs."),
        _comment("Edit it, and then run `cfsql check` and `cfsql run`."),
        f"format_version = {FORMAT_VERSION}\n",
        *_samples(given, con, folder),
    ]
    for role, words in _ROLES.items():
        if role != "source" or "data" in given:
            lines += [
                "",
                _comment(words),
                f"{role} = {_toml(roles[role])}" if roles[role] else f'# {role} = ""',
            ]
    lines += [
        "",
        _comment("Only what is known before treatment. Take the # from each one that you want."),
    ]
    lines += [
        _comment('A term may be SQL, or "spline(age, 4)", or "factor(site)".'),
        "covariates = [",
    ]
    taken = {find_name(roles[role] or "", names) for role in _ROLES}
    terms = [
        *chosen,
        *(name for name in shared if name not in taken and not find_name(name, chosen)),
    ]
    for term in terms:
        line = f"    {'' if term in chosen else '# '}{_toml(term)},"
        profile = profiles.get(find_name(term, names) or "")
        lines.append(f"{line:<24}  # {profile.words}" if profile else line)
    lines.append("]")
    if others := [name for name in names if name in profiles and name not in terms]:
        lines.append(_comment(f"The other columns of {first.label}:"))
        lines += [f"#   {_toml(name):<20}  {profiles[name].words}" for name in others]
    levels = profiles[treatment[0]].levels if treatment else []
    return "\n".join([*lines, "", _OPTIONS, _questions(roles, levels, terms or ["age"])])
