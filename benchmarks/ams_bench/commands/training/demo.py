"""`ams demo`."""

from pathlib import Path

from ams_bench.commands.options import Out, resumable

_RUNS = {"undefended": "digits-standard", "without-ams": "digits-pgd", "with-ams": "digits-pgd-ams"}
_SHORTCUTS = ["attack.steps=5", "validate_every=2"]  # to end within two minutes on a slow CPU


def command(out: Out = Path("runs/demo")) -> None:
    """Train on digits undefended, adversarially, and with AMS too. Attack all three, and report. Works offline."""
    from ams_bench.evaluating.request import EvaluationRequest
    from ams_bench.evaluating.targets import evaluate_run
    from ams_bench.recipes.pieces import read_recipe
    from ams_bench.report.page import check_report_path, show_report
    from ams_bench.training.configuring import configure
    from ams_bench.training.job import train

    check_report_path(out / "report.html")
    with resumable():
        for name, recipe in _RUNS.items():
            run = train(configure(read_recipe(recipe, _SHORTCUTS), out / name), out / name)
            evaluate_run(run, EvaluationRequest(attacks=("pgd20", "fast")))
    show_report([out / name for name in _RUNS], out / "report.html", against=out / "undefended")
