"""A table, written for a terminal, a spreadsheet, Markdown or LaTeX. Text stays text in each."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ams_addon.contract.errors import UserError
from ams_addon.storage.files import write_file
from ams_bench.output.files import check_replaceable

Cell = str | int | float | None

SUFFIXES = (".csv", ".md", ".tex")
_LATEX = {
    **{char: "\\" + char for char in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"},
    **{"×": r"$\times$", "±": r"$\pm$", "λ": r"$\lambda$", "²": r"$^2$", "→": r"$\to$"},
}


def printable(text: str) -> str:
    """`text` with spaces in place of control characters."""
    return "".join(char if char.isprintable() else " " for char in text)


def check_table_path(path: Path | None, signature: Sequence[str]) -> None:
    """Refuse, before the work starts, a path where the table with these header cells could not be saved."""
    if path is None:
        return
    if path.suffix.lower() not in SUFFIXES:
        raise UserError(f"A table is saved as .csv, .md or .tex, not as {path.name}.")
    check_replaceable(path, signature)


@dataclass
class Table:
    """A header and rows. `signature` lists the header cells by which an earlier copy of it is recognised."""

    header: list[str]
    rows: list[list[Cell]]
    signature: Sequence[str] = ()

    def formatted(self, escape: Callable[[str], str] = str) -> list[list[str]]:
        """The header and the rows as text. Only what was text already is escaped."""

        def text(cell: Cell) -> str:
            if isinstance(cell, str):
                return escape(printable(cell))
            if isinstance(cell, float):
                return f"{cell:.2f}"
            return "" if cell is None else str(cell)

        return [list(map(text, self.header)), *(list(map(text, row)) for row in self.rows)]

    def plain(self) -> str:
        """In columns, for a terminal."""
        lines = self.formatted()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        layout = [("<" if left else ">") + str(width) for left, width in zip(self.left_aligned(), widths, strict=True)]
        return "\n".join("  ".join(map(format, line, layout)).rstrip() for line in lines)

    def csv(self) -> str:
        """For a spreadsheet, which would run a cell that starts like a formula."""
        output = io.StringIO()
        csv.writer(output).writerows(self.formatted(lambda text: re.sub(r"^(?=\s*[=+\-@])", "'", text)))
        return output.getvalue()

    def markdown(self) -> str:
        """As a pipe table."""
        header, *rows = self._markdown_lines()
        return "".join([header, "| " + "--- | " * (len(self.header) - 1) + "--- |\n", *rows])

    def markdown_rows(self) -> str:
        """Its rows alone, to go on with a table that is printed as they come."""
        return "".join(self._markdown_lines()[1:])

    def latex(self) -> str:
        """As a `tabular` that needs no package."""
        lines = self.formatted(lambda text: text.translate(str.maketrans(_LATEX)))
        header, *rows = (" & ".join(line) + r" \\" for line in lines)
        alignment = "".join("l" if left else "r" for left in self.left_aligned())
        return "\n".join(
            [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", ""]
        )

    def left_aligned(self) -> list[bool]:
        """Which columns hold text."""
        return [any(isinstance(row[column], str) for row in self.rows) for column in range(len(self.header))]

    def files(self) -> dict[str, str]:
        """The text of each file format, by suffix."""
        return {".csv": self.csv(), ".md": self.markdown(), ".tex": self.latex()}

    def save(self, path: Path) -> None:
        """Write it in the format of the path's suffix, atomically, and only over an earlier copy of itself."""
        check_table_path(path, self.signature or self.header)
        write_file(path, self.files()[path.suffix.lower()])

    def _markdown_lines(self) -> list[str]:
        lines = self.formatted(lambda text: re.sub(r"([\\`*_\[\]<>|&~$#!])", r"\\\1", text))
        return [f"| {' | '.join(line)} |\n" for line in lines]
