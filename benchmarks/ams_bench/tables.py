"""A table, written for a terminal, a spreadsheet, Markdown or LaTeX. Text stays text in each."""

import csv
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

Cell = str | int | float | None
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "×": r"$\times$", "±": r"$\pm$", "λ": r"$\lambda$"}
_LATEX |= {"²": r"$^2$", "→": r"$\to$", "[": "{[}", "]": "{]}", "*": "{*}"} | {char: "\\" + char for char in "&%$#_{}"}


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)


def check_table_path(path: Path | None) -> None:
    if path is not None and path.suffix.lower() not in (".csv", ".md", ".tex"):
        raise ValueError(f"A table is saved as .csv, .md or .tex, not as {path.name}.")


@dataclass
class Table:
    header: list[str]
    rows: list[list[Cell]]

    def formatted(self, escape: Callable[[str], str] = str) -> list[list[str]]:
        """The header and the rows as text. Only what was text already is escaped."""

        def text(cell: Cell) -> str:
            if isinstance(cell, str):
                return escape(printable(cell))
            return "" if cell is None else f"{cell:.2f}" if isinstance(cell, float) else str(cell)

        return [[text(cell) for cell in self.header], *([text(cell) for cell in row] for row in self.rows)]

    def plain(self) -> str:
        lines = self.formatted()
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        textual = [any(isinstance(row[i], str) for row in self.rows) for i in range(len(widths))]
        layout = [("<" if left else ">") + str(width) for left, width in zip(textual, widths, strict=True)]
        return "\n".join("  ".join(map(format, line, layout)).rstrip() for line in lines)

    def csv(self) -> str:
        output = io.StringIO()
        # A spreadsheet would run a cell that starts like a formula.
        csv.writer(output).writerows(self.formatted(lambda text: re.sub(r"^(?=\s*[=+\-@])", "'", text)))
        return output.getvalue()

    def markdown(self) -> str:
        header, *rows = self.formatted(lambda text: re.sub(r"([\\`*_\[\]<>|&~$#!])", r"\\\1", text))
        return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *rows))

    def latex(self) -> str:
        header, *rows = (
            " & ".join(line) + r" \\" for line in self.formatted(lambda t: t.translate(str.maketrans(_LATEX)))
        )
        opening = r"\begin{tabular}{" + "l" * len(self.header) + "}"
        return "\n".join([opening, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])

    def files(self) -> dict[str, str]:
        """The text of each file format, by suffix."""
        return {".csv": self.csv(), ".md": self.markdown(), ".tex": self.latex()}

    def save(self, path: Path) -> None:
        check_table_path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.files()[path.suffix.lower()].encode())
