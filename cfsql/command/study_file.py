"""Reads a study file: a study's arguments, and the questions to put to it."""

import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from inspect import signature
from pathlib import Path
from typing import Any, NamedTuple

from cfsql.analyses.options import Options
from cfsql.command.objects import decoded, made, require_given, require_keys
from cfsql.data.events import Event
from cfsql.data.files import is_file
from cfsql.data.source import Source
from cfsql.data.text_file import encoding_of
from cfsql.engines.connect import is_uri
from cfsql.errors import Error, SpecificationError
from cfsql.prediction.model import Model, load_model
from cfsql.results import Result
from cfsql.study import Study

FORMAT_VERSION = 1
MOST_BYTES = 2**20
SAMPLES = ("data", "trial", "observational", "target")
# In the order in which they are asked, so that a model is fitted before it is evaluated.
VERBS = (
    *("balance", "overlap", "mean", "effect", "hazard_ratio", "fit", "cross_validate"),
    *("evaluate", "calibration", "roc", "decision_curve", "benchmark", "ignorability", "publish"),
)
_OF_CLASSES = ("under", "versus", "predictors", "learner")
_SETTINGS: dict[str, Callable[..., object]] = {"check": Study.check, "report": Study.report}


class Ask(NamedTuple):
    verb: str
    name: str
    arguments: dict[str, Any]


def _keys(verb: Callable[..., object]) -> list[str]:
    names = [name for name in signature(verb).parameters if name not in ("self", "path")]
    return [
        own for name in names for own in (Options.__annotations__ if name == "options" else [name])
    ]


def _parsed(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        hint = " Write one with `cfsql init`." * (not path.exists())
        raise SpecificationError(f"Cannot read {str(path)!r}: {error.strerror}.{hint}") from None
    if len(content) > MOST_BYTES or is_file(path):
        raise SpecificationError(f"{path.name} is no study file. Write one with `cfsql init`.")
    try:
        return tomllib.loads(content.decode(encoding_of(content)))
    except (ValueError, RecursionError) as error:
        raise SpecificationError(
            f"{path.name} is not valid TOML: {error}. Text goes in straight quotes, and a path "
            "with backslashes in single ones. Write true and false in lower case. A verb that is "
            "asked twice has double brackets, as in [[effect]]."
        ) from None


@dataclass
class StudyFile:
    path: Path
    contents: dict[str, Any]
    arguments: dict[str, Any]
    questions: list[Ask]
    # The arguments of `check` and of `report`.
    settings: dict[str, dict[str, Any]]

    @classmethod
    def read(cls, path: Path) -> "StudyFile":
        """Every key is checked before any data are read."""
        contents, own = _parsed(path), _keys(Study.__init__)
        version = contents.get("format_version", FORMAT_VERSION)
        if version != FORMAT_VERSION:
            raise SpecificationError(
                f"{path.name} has the `format_version` {version!r}, and this cfsql reads "
                f"{FORMAT_VERSION}. Upgrade cfsql."
            )
        require_keys(contents, ["format_version", *own, *VERBS, *_SETTINGS], path.name)
        file = cls(path, contents, {}, [], {})
        file.arguments = {key: file._argument(key, contents[key]) for key in own if key in contents}
        for name, verb in _SETTINGS.items():
            file.settings[name] = file._table(name, contents.get(name, {}), _keys(verb))
        for name in (name for name in VERBS if name in contents):
            file._add_questions(
                name, contents[name] if isinstance(contents[name], list) else [contents[name]]
            )
        return file

    def _table(self, name: str, table: object, known: list[str]) -> dict[str, Any]:
        where = f"[{name}] of {self.path.name}"
        if not isinstance(table, dict):
            raise SpecificationError(f"`{name}` is a table, which starts with the line [{name}].")
        for key in table.keys() & set(_keys(Study.__init__)) - set(known):
            raise SpecificationError(
                f"`{key}` is the study's, and stands in {where}. Move it above the first line "
                "in brackets."
            )
        require_keys(table, known, where)
        return {key: decoded(value, key in _OF_CLASSES) for key, value in table.items()}

    def _add_questions(self, verb: str, tables: list[object]) -> None:
        for at, table in enumerate(tables, start=1):
            arguments = self._table(verb, table, [*_keys(getattr(Study, verb)), "name"])
            name = arguments.pop("name", f"{verb}-{at}" if tables[1:] else verb)
            require_given(arguments, getattr(Study, verb), f"[{verb}] of {self.path.name}")
            is_plain = (
                isinstance(name, str)
                and name.replace("-", "").replace("_", "").replace(" ", "").isalnum()
            )
            if (
                not is_plain
                or len(name) > 60
                or any(name.lower() == own.name.lower() for own in self.questions)
            ):
                raise SpecificationError(
                    f"The `name` {name!r} also names files, so it must be unique, short, and of "
                    "letters, digits, spaces, - and _."
                )
            self.questions.append(Ask(verb, name, arguments))

    def _beside(self, name: object) -> Any:
        """A file's path is from the study file's folder."""
        return self.path.parent / Path(name).expanduser() if isinstance(name, str) else name

    def _argument(self, key: str, value: object) -> object:
        if key == "con":
            return value if is_uri(value) else self._beside(value)
        if key in SAMPLES:
            is_source = not isinstance(value, dict) or not value.keys() & {"Means", "Source"}
            found = made(Source, value, key) if is_source else decoded(value)
            is_local = (
                isinstance(found, Source) and is_file(found.data) and "://" not in str(found.data)
            )
            return replace(found, data=self._beside(found.data)) if is_local else found
        if key == "outcome" and isinstance(value, dict) and "Event" not in value:
            return made(Event, value, key)
        by_sample = (
            key == "treatment_model" and isinstance(value, dict) and value.keys() & set(SAMPLES)
        )
        if by_sample and isinstance(value, dict):
            return {sample: decoded(own, is_class=True) for sample, own in value.items()}
        return decoded(value, key.endswith("_model"))

    @contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise type(error)(f"In [{name}] of {self.path.name}: {error}") from None

    def answers(
        self, study: Study, say: Callable[[str], None], publishes: bool = False
    ) -> Iterator[tuple[Ask, Result | Model]]:
        """To the questions that publish, or else to all the others."""
        models: dict[str, Model] = {}
        for ask in (own for own in self.questions if (own.verb == "publish") == publishes):
            say(ask.name)
            with self._naming(ask.name):
                arguments = dict(ask.arguments)
                if "predictions" in arguments:
                    arguments["predictions"] = self._predictions(
                        arguments["predictions"], models, study
                    )
                answer = getattr(study, ask.verb)(**arguments)
            if isinstance(answer, Model):
                models[ask.name] = answer
            yield ask, answer

    def _predictions(self, given: object, models: dict[str, Model], study: Study) -> object:
        """Text is the name of a [fit], or a saved model's file, or else a column."""

        def read(own: object) -> object:
            if not isinstance(own, str):
                return own
            if own in models and own in study.columns:
                raise SpecificationError(f"`{own}` is both a column and a fit. Rename the fit.")
            return load_model(self._beside(own)) if own.endswith(".json") else models.get(own, own)

        if isinstance(given, dict):
            return {name: read(own) for name, own in given.items()}
        return {str(own): read(own) for own in (given if isinstance(given, list) else [given])}
