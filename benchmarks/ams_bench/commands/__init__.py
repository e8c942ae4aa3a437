"""The commands, a file each. Each imports what it needs when it runs, so that `--help` is instant."""

import typer

from ams_bench.commands import doctor
from ams_bench.commands.measuring import bench, evaluate, report, reproduce
from ams_bench.commands.shipping import export, predict, trust
from ams_bench.commands.training import adopt, demo, recipes, sweep, train

app = typer.Typer(
    help="Adversarial training with and without AMS, and whether it helped.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.command("demo")(demo.command)
app.command("train")(train.command)
app.command("import")(adopt.command)
app.command("eval")(evaluate.command)
app.command("report")(report.command)
app.command("sweep")(sweep.command)
app.command("recipes")(recipes.command)
app.command("reproduce")(reproduce.command)
app.command("predict")(predict.command)
app.command("export")(export.command)
app.command("trust")(trust.command)
app.command("bench")(bench.command)
app.command("doctor")(doctor.command)
