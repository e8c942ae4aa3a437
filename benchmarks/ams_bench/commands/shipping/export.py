"""`ams export`."""

from pathlib import Path
from typing import Annotated

from typer import Option


def command(
    run: Path,
    name: Annotated[str, Option(help="<Author><Year><FirstWordOfTitle>, such as Doe2027Stage.")],
    out: Annotated[Path, Option(help="The folder to write to.")] = Path("submission"),
    checkpoint: Annotated[str, Option(help="best or final.")] = "best",
    title: str = "",
    authors: str = "",
    venue: str = "Unpublished",
    link: str = "",
) -> None:
    """Write a RobustBench submission from a run with a full, standard evaluation."""
    from ams_bench.runs.folder import Run
    from ams_bench.shipping.submission import export_submission

    citation = {"link": link, "name": title, "authors": authors, "venue": venue}
    info = export_submission(Run.open(run), out, name, checkpoint, citation)
    print(f"Wrote {info} and the package {out / name}")
