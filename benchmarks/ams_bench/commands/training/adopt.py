"""`ams import`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ams_bench.commands import options


def command(
    checkpoint: Annotated[Path, Argument(help="Someone else's checkpoint, or the folder of a Trainer.")],
    out: Annotated[Path, Option(help="The folder of the new run.")],
    model: options.Model = None,
    normalise: options.Normalise = None,
    mean: options.Mean = None,
    std: options.Std = None,
    key: options.Key = None,
    stem: options.Stem = None,
    classes: options.Classes = None,
    data: options.Data = None,
    dataset: options.DatasetName = None,
    layout: options.Layout = None,
    pixel_range: options.PixelRange = None,
    image_size: options.ImageSize = None,
    norm: Annotated[str | None, Option(help="The norm under which to evaluate it: Linf or L2.")] = None,
    eps: Annotated[str | None, Option(help="The radius; by default a Trainer's, else 8/255 or 0.5.")] = None,
) -> None:
    """Make a run of a checkpoint, for eval, report, export, init and --surrogate. Prints its clean accuracy."""
    from ams_bench.evaluating.foreign import ForeignOptions
    from ams_bench.evaluating.importing import import_run
    from ams_bench.evaluating.request import DataOptions, EvaluationRequest
    from ams_bench.recipes.schema import Config
    from ams_bench.runs.sources import DataSource

    choices: dict[str, Any] = {"layout": layout, "stem": stem}  # their dataclasses check them
    foreign = ForeignOptions(model, normalise, mean, std, key, choices["stem"], classes)
    source = DataOptions(data, dataset, choices["layout"], pixel_range, image_size).applied_to(DataSource.of(Config()))
    import_run(checkpoint, out, source, EvaluationRequest(norm=norm, eps=eps), foreign)
