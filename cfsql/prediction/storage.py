"""A model as JSON. It holds coefficients, levels, knots and sums: no code, and no patient's row."""

import hashlib
import json
import math
import os
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from cfsql.data.terms import Part, Term
from cfsql.errors import DataError
from cfsql.nuisance.expansion import Coding
from cfsql.prediction.encoding import Encoding
from cfsql.prediction.provenance import Provenance
from cfsql.prediction.surfaces import Grid, Linear, Surface, Table
from cfsql.saving import as_path
from cfsql.version import __version__

FORMAT, FORMAT_VERSION = "cfsql model", 1
_FORMS: dict[str, type[Surface]] = {"regression": Linear, "cells": Table, "grid": Grid}
_ARRAYS = ("coefficients", "covariance", "estimates", "std_errors", "criticals")


@dataclass
class Contents:
    """All that a fitted model is."""

    # What it predicts: the labels of a result's row, and the outcome and treatment.
    labels: dict[str, Any]
    outcome: str
    treatment: str | None
    is_binary: bool
    encoding: Encoding
    surface: Surface
    coefficients: list[dict[str, Any]]
    notes: list[str]
    warnings: list[str]
    assumptions: list[str]
    provenance: Provenance


def _plain(value: Any) -> Any:
    """JSON has no NaN, so that becomes null."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: _plain(own) for name, own in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(own) for own in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _checksum(model: object) -> str:
    """Of the values, so that a file may be reformatted by a tool that writes 1.0 as 1."""
    same = json.loads(json.dumps(model), parse_int=float, parse_float=lambda text: float(text) + 0)
    return hashlib.sha256(json.dumps(same, sort_keys=True).encode()).hexdigest()


def as_json(contents: Contents) -> str:
    encoding, surface = contents.encoding, contents.surface
    (form,) = [name for name, kind in _FORMS.items() if isinstance(surface, kind)]
    parts = [asdict(part) | asdict(coding) for part, coding in encoding.codings.items()]
    terms = [
        {"text": term.text, "parts": [list(encoding.codings).index(part) for part in term.parts]}
        for term in encoding.terms
    ]
    own = {"terms": terms, "parts": parts} | {
        name: getattr(encoding, name) for name in ("columns", "kinds", "usual")
    }
    model = _plain(vars(contents) | {"encoding": own, "surface": {"form": form} | vars(surface)})
    head = {"format": FORMAT, "format_version": FORMAT_VERSION, "cfsql_version": __version__}
    return json.dumps(head | {"checksum": _checksum(model), "model": model}, indent=1) + "\n"


def load(path: str | os.PathLike[str]) -> Contents:
    source, name = as_path(path), repr(os.fspath(path))
    try:
        found = json.loads(source.read_bytes())
    except OSError as error:
        raise DataError(f"Cannot read {name}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        raise DataError(f"{name} is damaged, or is not a model: it is not whole JSON.") from None
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        raise DataError(f"{name} is not a model that cfsql saved.")
    version = found.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise DataError(
            f"{name} has format version {version}, which is newer than this cfsql reads "
            f"({FORMAT_VERSION}). Upgrade cfsql."
        )
    damaged = DataError(
        f"{name} is damaged, or was edited after it was saved. Save the model again."
    )
    if version != FORMAT_VERSION or found.get("checksum") != _checksum(found.get("model")):
        raise damaged
    try:
        model = found["model"]
        own = {"encoding": _encoding(**model["encoding"]), "surface": _surface(**model["surface"])}
        return Contents(**model | own)
    except (LookupError, TypeError, ValueError):
        raise damaged from None


def _encoding(terms: list[Any], parts: list[Any], columns: list[str], **rest: Any) -> Encoding:
    codings = {
        Part(own["text"], own["form"], own["df"]): Coding(
            None if own["levels"] is None else tuple(own["levels"]),
            tuple(own["knots"]),
            own["has_gaps"],
        )
        for own in parts
    }
    found = [Term(t["text"], tuple(list(codings)[at] for at in t["parts"])) for t in terms]
    return Encoding(tuple(found), codings, tuple(columns), **rest)


def _surface(form: str, **own: Any) -> Surface:
    own |= {name: np.array(own[name], float) for name in _ARRAYS if own.get(name) is not None}
    if "axes" in own:
        own["axes"] = [np.array(axis, float) for axis in own["axes"]]
    return _FORMS[form](**own)
