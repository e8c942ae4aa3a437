"""`ams predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ams_addon.contract.errors import UserError
from ams_bench.commands.options import TableOut


def command(
    model: Annotated[Path, Argument(help="A run, for its best checkpoint, or a weights file of ours.")],
    inputs: Annotated[list[Path], Argument(help="Images, folders of images, or .npy files of rows.")],
    top: Annotated[int, Option(min=1, help="How many classes to show for each.")] = 1,
    out: TableOut = None,
) -> None:
    """Classify files and folders. Probabilities are in percent."""
    from ams_bench.output.tables import check_table_path
    from ams_bench.runs.lineage import open_our_weights
    from ams_bench.shipping.prediction import SIGNATURE, predict

    check_table_path(out, SIGNATURE)
    weights, _ = open_our_weights(model)
    weights.check_classifies(model)
    predictions = predict(weights, inputs, top)
    if predictions.table.rows:
        print(predictions.table.plain())
        if out:
            predictions.table.save(out)
    if predictions.failures:
        raise UserError(
            f"{len(predictions.failures)} file(s) were not classified. {' '.join(predictions.failures[:5])}"
        )
