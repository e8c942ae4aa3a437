"""`ams report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def command(
    runs: Annotated[list[Path], Argument(help="Runs, or sweeps' folders.")],
    out: Annotated[Path, Option(help="An .html page, or the table alone as .csv, .md or .tex.")] = Path("report.html"),
    against: Annotated[Path | None, Option(help="Give a verdict on each run against this one.")] = None,
    per_run: Annotated[bool, Option("--per-run", help="Keep a row for each run, not for each setting.")] = False,
) -> None:
    """Write one self-contained page with the verdict, tables and curves."""
    from ams_bench.report.page import show_report

    show_report(runs, out, against=against, over_seeds=False if per_run else None)
