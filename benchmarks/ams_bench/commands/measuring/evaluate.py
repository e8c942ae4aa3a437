"""`ams eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ams_addon.contract.errors import UserError
from ams_bench.commands import options

if TYPE_CHECKING:
    from ams_bench.evaluating.foreign import ForeignOptions
    from ams_bench.evaluating.request import EvaluationRequest


def command(
    targets: Annotated[list[Path], Argument(help="Runs, sweeps' folders, weights files, or RobustBench zoo names.")],
    attacks: options.Attacks = "pgd20,cw20,autoattack",
    images: options.Images = None,
    data: options.Data = None,
    checkpoint: Annotated[
        str | None, Option(help="For a run: best, final or both. By default all that it has.")
    ] = None,
    norm: Annotated[str | None, Option(help="Linf or L2; by default the run's.")] = None,
    eps: Annotated[str | None, Option(help="The radius, such as 8/255; by default the run's.")] = None,
    surrogate: Annotated[Path | None, Option(help="A run or weights file to craft black-box attacks on.")] = None,
    curves: Annotated[bool, Option("--curves", help="Also measure accuracy against radius and steps.")] = False,
    corruptions: Annotated[Path | None, Option(help="Score on this CIFAR-C or ImageNet-C folder instead.")] = None,
    dataset: options.DatasetName = None,
    layout: options.Layout = None,
    pixel_range: options.PixelRange = None,
    image_size: options.ImageSize = None,
    model: options.Model = None,
    normalise: options.Normalise = None,
    mean: options.Mean = None,
    std: options.Std = None,
    key: options.Key = None,
    stem: options.Stem = None,
    classes: options.Classes = None,
    preprocessing: Annotated[str, Option(help="For ImageNet: RobustBench's name for it.")] = "Res256Crop224",
    seed: Annotated[int, Option(min=0)] = 0,
    batch_size: Annotated[int | None, Option(min=1)] = None,
    out: options.TableOut = None,
) -> None:
    """Measure clean and robust accuracy. An interrupted evaluation resumes."""
    from ams_bench.evaluating.foreign import ForeignOptions
    from ams_bench.evaluating.request import DataOptions, EvaluationRequest

    choices: dict[str, Any] = {"layout": layout, "stem": stem}  # their dataclasses check them
    request = EvaluationRequest(
        attacks=options.words(attacks),
        checkpoints=None if checkpoint is None else options.words(checkpoint.lower().replace("both", "best,final")),
        images=images,
        norm=norm,
        eps=eps,
        data=DataOptions(data, dataset, choices["layout"], pixel_range, image_size),
        surrogate=surrogate,
        curves=curves,
        seed=seed,
        batch_size=batch_size,
    )
    foreign = ForeignOptions(model, normalise, mean, std, key, choices["stem"], classes)
    with options.resumable():
        if corruptions is None:
            _attack(targets, request, foreign, preprocessing, out)
        else:
            _score_corruptions(targets, corruptions, request, foreign, out)


def _attack(
    targets: list[Path], request: "EvaluationRequest", foreign: "ForeignOptions", preprocessing: str, out: Path | None
) -> None:
    from ams_addon.runtime import ranks
    from ams_bench.evaluating.targets import evaluate_targets
    from ams_bench.output.progress import say
    from ams_bench.output.tables import check_table_path
    from ams_bench.report.accuracy import SIGNATURE, accuracy_table, curve_tables

    check_table_path(out, SIGNATURE)
    results = evaluate_targets(targets, request, foreign, preprocessing)
    table = accuracy_table(results)
    curves = [curve.plain() for each in results.values() for curve in curve_tables(each)]
    remarks = [f"{name}, {remark}" for name, each in results.items() for result in each for remark in result.remarks()]
    say("\n\n".join(filter(None, [table.plain(), *curves, "\n".join(remarks)])))
    if out and ranks.rank() == 0:
        table.save(out)


def _score_corruptions(
    targets: list[Path], folder: Path, request: "EvaluationRequest", foreign: "ForeignOptions", out: Path | None
) -> None:
    from ams_bench.evaluating.corruptions import SIGNATURE, corruption_table
    from ams_bench.output.tables import check_table_path

    if len(targets) > 1:
        raise UserError("--corruptions scores one model at a time.")
    check_table_path(out, SIGNATURE)
    table = corruption_table(targets[0], folder, request, foreign)
    print(table.plain())
    if out:
        table.save(out)
