"""`ams bench`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ams_addon.contract.errors import UserError
from ams_bench.commands.options import Data, TableOut, words

Suites = Annotated[str, Option(help="Some of step,ams,loop,art,teachers,attacks,methods,advcl; or race.")]
Rounds = Annotated[int | None, Option(min=1, help="Timings of each contender. By default 24 seconds' worth.")]
Racers = Annotated[list[str] | None, Option(help='For `race`, repeatable: such as "cifar10-sprint epochs=4".')]

_USUAL_RACERS = ("cifar10-sprint epochs=1", "cifar10-sprint epochs=3", "cifar10-sprint", "torchattacks")


def command(
    suite: Suites = "step,ams,loop,art,teachers",
    model: str = "preactresnet18",
    batch_size: Annotated[
        int | None, Option(min=2, help="By default 128 on a GPU; else 32, or 16 without bf16.")
    ] = None,
    image_size: Annotated[int, Option(min=8)] = 32,
    rounds: Rounds = None,
    run: Annotated[Path | None, Option(help="For `attacks`: a run to attack, instead of a model of digits.")] = None,
    images: Annotated[int | None, Option(min=1, help="For `attacks` and `race`: how many test images.")] = None,
    racer: Racers = None,
    data: Data = None,
    judge: Annotated[str, Option(help="For `race`: the attack that measures robust accuracy.")] = "fast",
    plot: Annotated[Path | None, Option(help="For `race`: a new .svg file for robustness against time.")] = None,
    out: TableOut = None,
) -> None:
    """Time this package beside its peers, on this machine."""
    from ams_addon.evaluation.attacks import check_name
    from ams_bench.devices import start_device
    from ams_bench.output.tables import check_table_path
    from ams_bench.speed import recipes, suites
    from ams_bench.speed.race import Workload, usual_batch_size

    names = words(suite)
    suites.check_names(names)
    is_race = suites.RACE in names
    if is_race and len(names) > 1:
        raise UserError("The race has a table of its own. Name it alone: --suite race")
    if not is_race and (racer or data or plot):
        raise UserError("--racer, --data and --plot are for --suite race.")
    if plot and (plot.suffix.lower() != ".svg" or plot.exists()):
        raise UserError(f"--plot takes the name of an .svg file that does not exist yet, not {plot}.")
    check_name(judge)
    check_table_path(out, recipes.SIGNATURE if is_race else suites.SIGNATURE)

    device = start_device()
    suites.announce_hardware(device)
    if is_race:
        points = recipes.race_recipes(racer or _USUAL_RACERS, recipes.Course(device, data, judge, images or 1000))
        table = recipes.race_table(points, judge)
    else:
        workload = Workload(device, model, batch_size or usual_batch_size(device), image_size, rounds, run, images)
        table = suites.run_suites(names, workload)
    print(f"\n{table.plain()}")
    if out:
        table.save(out)
    if plot:
        recipes.save_plot(points, plot)
