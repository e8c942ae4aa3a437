"""`ams bench`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ams_bench.commands.options import TableOut, words

Suites = Annotated[str, Option(help="Comma-separated: step, art, teachers, attacks, methods, advcl.")]


def command(
    suite: Suites = "step,art,teachers,attacks",
    model: str = "preactresnet18",
    batch_size: Annotated[int | None, Option(min=2, help="By default 128 on a GPU and 32 on a CPU.")] = None,
    image_size: Annotated[int, Option(min=8)] = 32,
    rounds: Annotated[int, Option(min=1, help="Timings of each contender, interleaved.")] = 5,
    run: Annotated[Path | None, Option(help="For `attacks`: a run to attack, instead of a model of digits.")] = None,
    images: Annotated[int | None, Option(min=1, help="For `attacks`: how many test images.")] = None,
    out: TableOut = None,
) -> None:
    """Time this package beside its peers, on this machine."""
    from ams_bench.devices import start_device
    from ams_bench.output.tables import check_table_path
    from ams_bench.speed.race import Workload
    from ams_bench.speed.suites import SIGNATURE, run_suites

    check_table_path(out, SIGNATURE)
    device = start_device()
    usual_batch = 128 if device.type == "cuda" else 32
    table = run_suites(
        words(suite), Workload(device, model, batch_size or usual_batch, image_size, rounds, run, images)
    )
    print(table.plain())
    if out:
        table.save(out)
