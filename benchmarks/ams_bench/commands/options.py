"""The arguments and options that several commands share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

RecipeName = Annotated[str, Argument(help="A name from `ams recipes`, or a YAML file.")]
Out = Annotated[Path, Option(help="The folder to write to. The same command resumes there.")]
TableOut = Annotated[Path | None, Option(help="Also save the table, as .csv, .md or .tex.")]
Assignments = Annotated[list[str] | None, Option("--set", help="KEY=VALUE, such as epochs=10. Repeatable.")]
Attacks = Annotated[str, Option(help="Comma-separated: pgdN, cwN, autoattack, fast, transfer-pgdN, transfer-cwN.")]
Images = Annotated[int | None, Option(min=1, help="Use only this many test images.")]

Data = Annotated[Path | None, Option(help="A data set's folder, a tree of class folders, or an .npz file.")]
DatasetName = Annotated[str | None, Option(help="A published data set, or imagenet. By default cifar10, or the run's.")]
Layout = Annotated[
    str | None, Option(help="Where that is unclear: the subfolders of --data are splits, or classes; or signals.")
]
PixelRange = Annotated[str | None, Option(help="Black and white in images of more than 8 bits, such as 0,4095.")]
ImageSize = Annotated[int | None, Option(min=4, help="For someone else's file: the side of the images that it takes.")]

Model = Annotated[str | None, Option(help="For someone else's file: its network, or mine.py:build.")]
Normalise = Annotated[str | None, Option(help="What that expects: none, half, cifar10, imagenet, ...")]
Mean = Annotated[str | None, Option(help="Or its mean, such as 0.49,0.48,0.45, with --std.")]
Std = Annotated[str | None, Option(help="Its standard deviation.")]
Key = Annotated[str | None, Option(help="Which set of weights, in a file that holds several.")]
Stem = Annotated[str | None, Option(help="For timm's models: stock, sized, or create_model's small.")]
Classes = Annotated[
    str | None, Option(help="The class of each logit: A,B,..., a file of names, a count, or alphabetical.")
]


def words(text: str) -> list[str]:
    """The items of a comma-separated list."""
    return [word.strip().lower() for word in text.split(",") if word.strip()]


@contextmanager
def resumable() -> Iterator[None]:
    """A block that Ctrl-C ends with one line."""
    try:
        yield
    except KeyboardInterrupt as stop:
        print(f"{str(stop) or 'Stopped.'} The same command resumes.", file=sys.stderr)
        raise typer.Exit(130) from None
