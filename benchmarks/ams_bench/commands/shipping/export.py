"""`ams export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ams_addon.contract.errors import UserError, unknown

_PORTABLE_FORMATS = ("onnx", "pt2")


def command(
    run: Annotated[Path, Argument(help="A run's folder.")],
    file_format: Annotated[
        str | None, Option("--format", help="robustbench, onnx or pt2. By default that of --out.")
    ] = None,
    out: Annotated[Path | None, Option(help="The file; or for a submission, the folder.")] = None,
    checkpoint: Annotated[str, Option(help="best or final.")] = "best",
    name: Annotated[
        str | None, Option(help="A submission's <Author><Year><FirstWordOfTitle>, as Doe2027Stage.")
    ] = None,
    check: Annotated[
        bool, Option("--check", help="Only try the submission's package. It needs no evaluation.")
    ] = False,
    title: str = "",
    authors: str = "",
    venue: str = "Unpublished",
    link: str = "",
) -> None:
    """Write a RobustBench submission from a run with a full, standard evaluation; or the model as ONNX or .pt2."""
    suffix = out.suffix.lower().lstrip(".") if out else ""
    chosen = (file_format or (suffix if suffix in _PORTABLE_FORMATS else "robustbench")).lower()
    if chosen not in ("robustbench", *_PORTABLE_FORMATS):
        raise unknown("format", chosen, ("robustbench", *_PORTABLE_FORMATS))
    if suffix in _PORTABLE_FORMATS and suffix != chosen:
        raise UserError(f"--format is {chosen}, and --out ends in .{suffix}.")

    from ams_bench.runs.folder import Run
    from ams_bench.shipping.portable import export_portable
    from ams_bench.shipping.submission import check_submission, export_submission

    if chosen in _PORTABLE_FORMATS:
        weights = Run.open(run).weights(checkpoint)
        weights.check_classifies(run)
        out = out or Path(f"model.{chosen}")
        gap = export_portable(weights, out, chosen)
        print(f"Wrote {out}. At any batch size it takes {weights.sample_shape}; its logits were within {gap:.0e}.")
    elif check:
        print(check_submission(Run.open(run), name or "Doe2027Stage", checkpoint))
    elif name is None:
        raise UserError("A submission needs --name, such as Doe2027Stage. For a portable file: --format onnx")
    else:
        out = out or Path("submission")
        citation = {"link": link, "name": title, "authors": authors, "venue": venue}
        print(f"Wrote {export_submission(Run.open(run), out, name, checkpoint, citation)} and the package {out / name}")
        print(f"The answers for RobustBench's issue form are in {out / name}.md")
