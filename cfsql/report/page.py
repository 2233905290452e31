"""Lays a study's findings out as one page that needs no network."""

import base64
import io
import warnings
from datetime import date
from functools import cache
from typing import Any, NamedTuple

from cfsql import progress
from cfsql.display import Shown
from cfsql.errors import SpecificationError
from cfsql.prediction.model import Model
from cfsql.report import methods, summary, tables, words
from cfsql.report.findings import Finding, Findings
from cfsql.results import Result
from cfsql.version import __version__

_TITLES = {
    "balance": "Balance",
    "overlap": "Overlap",
    "mean": "The outcome",
    "effect": "The effect",
    "hazard_ratio": "The hazard ratio",
    "fit": "A prediction model",
    "cross_validate": "Cross-validation",
    "evaluate": "Performance",
    "calibration": "Calibration",
    "roc": "Discrimination",
    "decision_curve": "Net benefit",
    "benchmark": "One source against another",
    "ignorability": "Whether the trial predicts the target",
}
_SECTIONS = {
    "diagnostics": ("balance", "overlap"),
    "estimates": ("mean", "effect", "hazard_ratio", "fit"),
    "performance": ("cross_validate", "evaluate", "calibration", "roc", "decision_curve"),
    "credibility": ("benchmark", "ignorability"),
}
_DOUBT = "The sources differ, as the first warning says, so what follows may not hold."
_PIXELS_PER_INCH = 80


class Picture(NamedTuple):
    source: str
    width: int
    height: int


class Block(NamedTuple):
    title: str
    lead: str
    tables: list[Shown]
    picture: Picture | None
    notes: list[str]


def drawn(result: Result, form: str) -> tuple[bytes, tuple[float, float]] | None:
    """A result's figure and its size in inches, unless it has no estimate to draw."""
    import matplotlib as mpl

    if result.to_polars()["estimate"].is_null().all():
        return None
    image, style = (
        io.BytesIO(),
        {"svg.fonttype": "none", "svg.hashsalt": "cfsql", "text.parse_math": False},
    )
    with mpl.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
        figure = result.plot()
        figure.savefig(
            image, format=form, dpi=150, metadata={"Date": None} if form == "svg" else {}
        )
    return image.getvalue(), (figure.get_figwidth(), figure.get_figheight())


def _picture(result: Result | None) -> Picture | None:
    if not (found := result and drawn(result, "svg")):
        return None
    source = f"data:image/svg+xml;base64,{base64.b64encode(found[0]).decode()}"
    return Picture(source, *(round(_PIXELS_PER_INCH * inches) for inches in found[1]))


def _block(found: Findings, own: Finding) -> Block:
    progress.step(f"drawing {own.verb}")
    title = _TITLES[own.verb] + ", under a tilt" * bool(own.choices.tilt)
    if len(settings := own.settings()) == 1 and len(found.specification.stack.samples) > 1:
        title += f", from {words.SOURCES[settings[0][0]]}"
    if own.choices.by:
        title += f", by {words.joined(f'`{text}`' for text in own.choices.by)}"
    lead = own.answer.heading().removeprefix("cfsql ") if isinstance(own.answer, Model) else ""
    notes = [found.mask.text(note) for note in own.answer.notes if note not in own.answer.warnings]
    notes = [note for note in notes if "`precision_gain`" not in note]  # which the table lacks
    shared = found.specification.stack.notes
    notes = [note for note in notes if note not in map(found.mask.text, shared)]
    return Block(
        title, lead and f"A {lead}.", tables.of_finding(found, own), _picture(own.shown), notes
    )


@cache
def _template() -> Any:
    import jinja2
    from markupsafe import Markup, escape

    def prose(text: str) -> Markup:
        """Users' names, which stand between backticks, as code."""
        pieces = text.split("`")
        if len(pieces) % 2 == 0:
            return escape(text)
        return Markup("").join(
            Markup("<code>{}</code>").format(own) if at % 2 else own
            for at, own in enumerate(pieces)
        )

    loader = jinja2.PackageLoader("cfsql.report", ".")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["prose"] = prose
    return environment.get_template("page.html")


def html(found: Findings, title: str | None, question: str | None) -> str:
    for option, text in [("title", title), ("question", question)]:
        if text is not None and not isinstance(text, str):
            raise SpecificationError(f"`{option}` must be text, and not {text!r}.")
    sections: dict[str, list[Block]] = {name: [] for name in _SECTIONS}
    for name, verbs in _SECTIONS.items():
        sections[name] = [_block(found, own) for own in found.of(*verbs) if not own.choices.tilt]
    sections["credibility"] += [_block(found, own) for own in found.each if own.choices.tilt]
    plain = [own for own in found.estimates if not own.choices.tilt] or found.estimates
    roles, stack = found.specification.stack.roles, found.specification.stack
    usual = (
        f"{roles.treatment} and {roles.outcome}"
        if roles.treatment and roles.outcome
        else roles.outcome
    )
    assumptions = [text for own in plain for text in own.answer.assumptions]
    filters = [
        f"In {one.label}, the filter is `{one.rows.source.where}`."
        for one in stack.inputs
        if one.rows.source.where
    ]
    failures = summary.failures(found)
    page: str = _template().render(
        title=title or usual or "A study's samples",
        today=date.today().isoformat(),
        version=__version__,
        warnings=[*failures, *found.warnings],
        question=question or summary.question(found),
        in_brief=[_DOUBT] * bool(failures) + summary.in_brief(found),
        data=[tables.flow(found), *tables.table_one(found)],
        filters=filters + [f"`{roles.source}` marks the trial's rows."] * bool(roles.source),
        estimands=summary.estimands(found),
        assumptions=sorted(dict.fromkeys(assumptions), key=lambda text: text.startswith("Models")),
        gaps=found.gaps,
        methods=methods.paragraph(found),
        least=found.mask.least,
        **sections,
    )
    return page
