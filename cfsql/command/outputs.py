"""The folder that `cfsql run` writes. A failed run leaves the last good one whole."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cfsql.command.study_file import SAMPLES, StudyFile
from cfsql.data.files import is_file, paths_of
from cfsql.data.source import Source
from cfsql.engines.connect import is_uri
from cfsql.errors import OutputError
from cfsql.prediction import storage
from cfsql.prediction.model import Model
from cfsql.report import page, tables
from cfsql.report.findings import Findings
from cfsql.results import Result
from cfsql.saving import as_csv
from cfsql.version import __version__, versions

MANIFEST, REPORT = "manifest.json", "report.html"
FORMAT_VERSION = 1


def earlier_files(folder: Path) -> set[str]:
    """What the last run wrote there. Refuses a folder that is someone else's."""
    try:
        if not folder.exists() or not any(folder.iterdir()):
            return set()
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["producer"] == "cfsql":
            return {MANIFEST, *manifest["files"]}
    except (OSError, ValueError, LookupError, TypeError):
        pass
    raise OutputError(
        f"{str(folder)!r} exists, and is not a folder that `cfsql run` wrote. Name another, "
        "with --out."
    )


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """A new folder, which takes the place of the old if all goes well. A user's own files stay."""
    folder, ours = folder.resolve(), earlier_files(folder)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            yield new
            if folder.exists():
                _keep_others(folder, new, ours)
                folder.rename(old)
            try:
                new.rename(folder)
            except BaseException:
                if old.exists():
                    old.rename(folder)
                raise
    except OSError as error:
        raise OutputError(f"Cannot write {str(folder)!r}: {error.strerror or error}.") from None


def _keep_others(folder: Path, new: Path, ours: set[str]) -> None:
    def skipped(inside: str, names: list[str]) -> list[str]:
        paths = {name: Path(inside, name).relative_to(folder) for name in names}
        for path in paths.values():
            if path.as_posix() not in ours and (new / path).is_file():
                raise OutputError(f"{str(folder / path)!r} is not cfsql's to replace. Move it.")
        return [name for name, path in paths.items() if path.as_posix() in ours]

    shutil.copytree(folder, new, symlinks=True, ignore=skipped, dirs_exist_ok=True)


def sql_of(answer: Result | Model, dialect: str) -> str:
    """A model's is the expression for its prediction."""
    if isinstance(answer, Result):
        return f"{answer.to_sql(dialect)};\n"
    return f"SELECT *, {answer.to_sql(dialect)} AS prediction FROM patients;\n"


def _files(found: Findings, names: Mapping[int, str]) -> Iterator[tuple[str, str | bytes]]:
    yield "tables/flow.csv", as_csv(tables.flow(found).cells)
    for shown in tables.table_one(found):
        yield "tables/table-1.csv", as_csv(shown.cells)
    taken = {"flow", "table-1", *(name.lower() for name in names.values())}
    for own in found.each:
        name = names.get(id(own.answer))
        if name is None or name.lower() in ("flow", "table-1"):  # it was added for the report
            name = name or "-".join([own.verb, *filter(None, [own.choices.setting])])
            while name in taken:
                name += "_"
            taken.add(name)
        if own.shown:
            yield f"tables/{name}.csv", as_csv(own.table)
            if picture := page.drawn(own.shown, "png"):
                yield f"figures/{name}.png", picture[0]
        is_model, dialect = isinstance(own.answer, Model), found.specification.stack.engine.dialect
        if own.verb not in ("balance", "overlap") and (own.shown or not is_model):
            yield (
                f"sql/{name}.sql",
                sql_of(own.answer if is_model else own.shown or own.answer, dialect),
            )
        if isinstance(own.answer, Model) and own.answer.can_save:
            yield f"models/{name}.json", storage.as_json(own.answer.contents)


def write(
    folder: Path, file: StudyFile, found: Findings, names: Mapping[int, str], inputs: object
) -> None:
    """`names` are those of the file's questions, by the identity of their answers."""
    settings = file.settings["report"]
    report = page.html(found, settings.get("title"), settings.get("question"))
    written = {}
    for name, content in [(REPORT, report), *_files(found, names)]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        written[name] = _digest(folder / name)
    specification = dict(file.contents)
    if is_uri(specification.get("con")):  # any part of it may hold a password
        specification["con"] = "postgresql://"
    manifest = {
        "producer": "cfsql",
        "format_version": FORMAT_VERSION,
        "written_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "specification": specification,
        "seed": found.specification.stack.roles.seed,
        "versions": {"cfsql": __version__, **versions()},
        "inputs": inputs,
        "warnings": found.warnings,
        "files": written,
    }
    text = json.dumps(manifest, indent=2, ensure_ascii=False, default=str)
    (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprints(file: StudyFile, found: Findings) -> dict[str, Any]:
    """Of each file's bytes; and of sums over the columns that were read, which a table has too."""
    each: dict[str, Any] = {"sums_sha256": found.specification.stack.fingerprint()}
    for role in SAMPLES:
        source = file.arguments.get(role)
        if isinstance(source, Source) and isinstance(source.data, Path) and is_file(source.data):
            each[role] = [
                {"file": path.name, "bytes": path.stat().st_size, "sha256": _digest(path)}
                for path in paths_of(source.data)
            ]
    return each
