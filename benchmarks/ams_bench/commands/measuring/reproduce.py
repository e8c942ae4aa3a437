"""`ams reproduce`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ams_addon.contract.errors import UserError
from ams_bench.commands.options import Assignments, Images, Out, resumable


def command(
    name: Annotated[str | None, Argument(help="Such as table3 or figureA2. Without it, lists them.")] = None,
    out: Out = Path("runs/reproduce"),
    data: Annotated[list[str] | None, Option(help="NAME=PATH, such as cifar10=c10.npz. Repeatable.")] = None,
    generated: Annotated[list[str] | None, Option(help="NAME=PATH of a data set's generated images.")] = None,
    assignments: Assignments = None,
    images: Images = None,
    fast: Annotated[bool, Option("--fast", help='Use the "fast" attack where the table has AutoAttack.')] = False,
    only: Annotated[str, Option(help="Run only the rows whose label holds this text.")] = "",
    estimate: Annotated[bool, Option("--estimate", help="State the cost, and stop.")] = False,
) -> None:
    """Run a table or figure of either paper, and print our figures beside the paper's."""
    from ams_bench.reproduce.experiments import Experiment, Scale, listing

    if name is None:
        print(listing().plain())
        return
    experiment = Experiment.named(name).restricted_to(only)

    from ams_bench.reproduce.planning import Planner
    from ams_bench.reproduce.running import reproduce

    planner = Planner(out / "runs", Scale(assignments or [], images, fast), data or [], generated or [])
    with resumable():
        failures = reproduce(experiment, planner, out, only_estimate=estimate)
    if failures:
        raise UserError(f"{failures} row(s) could not run; see above.")
