"""`ams sweep`."""

from typing import Annotated

from typer import Option

from ams_addon.contract.errors import UserError
from ams_bench.commands.options import Assignments, Attacks, Data, Images, Out, RecipeName, resumable, words


def command(
    recipe: RecipeName,
    grid: Annotated[list[str], Option(help="KEY=VALUE,VALUE. Models take wildcards: timm/resnet1*. Repeatable.")],
    out: Out,
    data: Data = None,
    assignments: Assignments = None,
    attacks: Attacks = "fast",
    images: Images = None,
    cluster: Annotated[str | None, Option(help="Submit the cells through submitit: slurm or local.")] = None,
    resource: Annotated[list[str] | None, Option(help="For submitit, such as slurm_partition=gpu. Repeatable.")] = None,
) -> None:
    """Train and evaluate every combination, and end in one report."""
    from ams_bench.recipes.pieces import read_recipe

    chosen = read_recipe(recipe, assignments or []).with_values({"data": data.absolute()} if data else {})

    from ams_bench.evaluating.request import EvaluationRequest
    from ams_bench.report.page import check_report_path, show_report
    from ams_bench.sweeps import plan, run_jobs

    jobs = plan(chosen, grid, out.absolute(), EvaluationRequest(words(attacks), images=images))
    check_report_path(out / "report.html")
    with resumable():
        failures = run_jobs(jobs, out, cluster, resource or [])
    folders = [job.folder for job in jobs if job.folder.name not in failures]
    show_report(folders, out / "report.html", failures=failures, over_seeds=True)
    if failures:
        raise UserError(f"{len(failures)} of {len(jobs)} cell(s) failed: {', '.join(failures)}")
