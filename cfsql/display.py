"""Tables and the lines beneath them, as text and as HTML."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import polars as pl

MOST_ROWS_SHOWN = 60


class Shown(NamedTuple):
    """A table of text, and which of its columns are aligned to the right."""

    heading: str
    cells: pl.DataFrame
    numeric: Sequence[str] = ()

    def rows(self) -> list[list[str]]:
        rows = [self.cells.columns, *self.cells.cast(pl.String).fill_null("").rows()]
        return [[" ".join(cell.splitlines()) for cell in row] for row in rows]

    def text(self) -> str:
        rows = self.rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        pads = [str.rjust if name in self.numeric else str.ljust for name in self.cells.columns]
        lines = [
            "  ".join(pad(c, w) for c, w, pad in zip(row, widths, pads, strict=True)).rstrip()
            for row in rows
        ]
        return "\n".join([self.heading, *lines])

    def html(self) -> str:
        sides = ["right" if name in self.numeric else "left" for name in self.cells.columns]

        def line(tag: str, row: Sequence[str]) -> str:
            cells = (
                f'<{tag} style="text-align: {side}; padding: 0.2em 0.6em">{escape(cell)}</{tag}>'
                for cell, side in zip(row, sides, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        header, *rows = self.rows()
        return (
            f"<table><caption>{escape(self.heading)}</caption><thead>{line('th', header)}</thead>"
            f"<tbody>{''.join(line('td', row) for row in rows)}</tbody></table>"
        )


class Printable:
    """Prints in a terminal, in Jupyter and in marimo."""

    def _layout(self) -> tuple[list[Shown], list[str]]:
        raise NotImplementedError

    def tables(self) -> list[Shown]:
        return self._layout()[0]

    def __repr__(self) -> str:
        tables, below = self._layout()
        return "\n".join(["\n\n".join(table.text() for table in tables), *below])

    def _repr_html_(self) -> str:
        tables, below = self._layout()
        notes = "".join(f"<p>{escape(line)}</p>" for line in below)
        return f"<div>{''.join(table.html() for table in tables)}{notes}</div>"
